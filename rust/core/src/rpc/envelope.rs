//! Validates an incoming message and says what it is, without building its values.

use bytes::Bytes;
use jiter::{Jiter, JiterError, Peek};
use memchr::memchr2_iter;

use super::repair::repair;
use super::skim::{Skim, request_id};
use super::{Failure, Outcome, Reply};

/// ferrule sends no batches, so a longer array is not an answer to one.
const LARGEST_BATCH: usize = 1024;
/// Validating text takes as long as decoding it, so in a reply this large one pass does both.
const DECODED_AT_ONCE: usize = 64 << 10;

#[derive(Debug)]
pub enum Message {
    /// `id` is missing when the server sent null, or something that we never used.
    Response {
        id: Option<u64>,
        outcome: Outcome,
    },
    /// A request, or a notification if it has no `id`. `method` and `id` are JSON.
    Incoming {
        method: Bytes,
        id: Option<Bytes>,
        params: Option<Bytes>,
        whole: Bytes,
    },
    Batch(Vec<Bytes>),
    /// Not JSON-RPC: a banner, or a log line.
    Noise,
}

pub fn scan(json: &Bytes, max_depth: usize) -> Message {
    if !matches!(json.trim_ascii_start().first(), Some(b'{' | b'[')) {
        return Message::Noise;
    }
    // Only a message with that many brackets can be that deep.
    if memchr2_iter(b'{', b'[', json).nth(max_depth).is_some() && Skim::of(json).deepest() > max_depth {
        return unreadable(json, format!("the reply nests deeper than {max_depth} levels (limits.max_json_depth)"));
    }
    if simdutf8::basic::from_utf8(json).is_ok()
        && let Ok(message) = parse(json)
    {
        return message;
    }
    parse(&repair(json).into())
        .unwrap_or_else(|error| unreadable(json, format!("the reply is not valid JSON: {error}")))
}

fn unreadable(json: &[u8], why: String) -> Message {
    match Skim::of(json).reply_to() {
        None => Message::Noise,
        id => Message::Response { id, outcome: Err(Failure::Invalid(why)) },
    }
}

fn parse(json: &Bytes) -> Result<Message, JiterError> {
    // Python servers write NaN.
    let mut reader = Reader { json, jiter: Jiter::new(json).with_allow_inf_nan() };
    let message = if reader.jiter.peek()? == Peek::Array { reader.batch()? } else { reader.message()? };
    reader.jiter.finish()?;
    Ok(message)
}

struct Reader<'j> {
    json: &'j Bytes,
    jiter: Jiter<'j>,
}

impl Reader<'_> {
    fn batch(&mut self) -> Result<Message, JiterError> {
        let mut messages = Vec::new();
        let mut next = self.jiter.known_array()?;
        while next == Some(Peek::Object) && messages.len() < LARGEST_BATCH {
            messages.push(self.value()?);
            next = self.jiter.array_step()?;
        }
        Ok(Message::Batch(messages))
    }

    fn message(&mut self) -> Result<Message, JiterError> {
        let (mut versioned, mut id, mut method, mut params, mut result, mut error) =
            (false, None, None, None, None, None);
        let mut key = self.jiter.next_object_bytes()?;
        while let Some(name) = key {
            match name {
                b"jsonrpc" => versioned = self.jiter.next_skip().map(|()| true)?,
                b"id" => id = self.present()?,
                b"method" => method = self.present()?,
                b"params" => params = self.present()?,
                b"error" => error = self.present()?,
                b"result" => result = Some(self.result()?),
                _ => self.jiter.next_skip()?,
            }
            key = self.jiter.next_key_bytes()?;
        }
        // A JSON log line can have an `id` and an `error` too.
        if !versioned {
            return Ok(Message::Noise);
        }
        let outcome = match (method, error, result) {
            (Some(method), ..) => return Ok(Message::Incoming { method, id, params, whole: self.json.clone() }),
            (None, Some(error), _) => Err(Failure::Rpc(error)),
            (None, None, Some(result)) => result,
            (None, None, None) => Err(Failure::Invalid("the reply has neither a result nor an error".into())),
        };
        Ok(Message::Response { id: id.as_deref().and_then(request_id), outcome })
    }

    fn result(&mut self) -> Result<Outcome, JiterError> {
        if self.jiter.peek()? != Peek::Object {
            self.jiter.next_skip()?;
            return Ok(Err(Failure::Invalid("the reply's result is not a JSON object".into())));
        }
        let start = self.jiter.current_index();
        let (mut is_error, mut complete, mut ttl_ms, mut text) = (false, true, f64::NAN, None);
        let mut key = self.jiter.next_object_bytes()?;
        while let Some(name) = key {
            match name {
                b"isError" => is_error = matches!(&self.value()?[..], b"true" | b"\"true\"" | b"1"),
                b"content" if self.json.len() >= DECODED_AT_ONCE => text = self.large_content()?,
                b"ttlMs" => ttl_ms = String::from_utf8_lossy(&self.value()?).parse().unwrap_or(f64::NAN),
                b"resultType" => complete = matches!(&self.value()?[..], b"\"complete\"" | b"null"),
                _ => self.jiter.next_skip()?,
            }
            key = self.jiter.next_key_bytes()?;
        }
        Ok(Ok(Reply { json: self.json.slice(start..self.jiter.current_index()), is_error, complete, ttl_ms, text }))
    }

    fn large_content(&mut self) -> Result<Option<String>, JiterError> {
        let mut ahead = self.jiter.clone();
        let text = lone_text(&mut ahead, str::to_owned);
        match text {
            Some(_) => self.jiter = ahead,
            None => self.jiter.next_skip()?,
        }
        Ok(text)
    }

    fn value(&mut self) -> Result<Bytes, JiterError> {
        let peek = self.jiter.peek()?;
        let start = self.jiter.current_index();
        self.jiter.known_skip(peek)?;
        Ok(self.json.slice(start..self.jiter.current_index()))
    }

    /// Null means absent.
    fn present(&mut self) -> Result<Option<Bytes>, JiterError> {
        Ok(Some(self.value()?).filter(|value| &value[..] != b"null"))
    }
}

impl Reply {
    /// Nearly every tool result is one block of text. This reads that text, and nothing else.
    pub fn with_lone_text<T>(&self, read: impl FnOnce(&str) -> T) -> Option<T> {
        if let Some(text) = &self.text {
            return Some(read(text));
        }
        let mut jiter = Jiter::new(&self.json).with_allow_inf_nan();
        enter_member(&mut jiter, b"content")?;
        lone_text(&mut jiter, read)
    }
}

/// Reads a whole `content` array, if it is one block of text.
fn lone_text<T>(jiter: &mut Jiter, read: impl FnOnce(&str) -> T) -> Option<T> {
    jiter.next_array().ok()??;
    enter_member(jiter, b"text")?;
    let text = jiter.next_str().ok().filter(|text| !text.is_empty()).map(read)?;
    while jiter.next_key_bytes().ok()?.is_some() {
        jiter.next_skip().ok()?;
    }
    jiter.array_step().ok()?.is_none().then_some(text)
}

/// Reads into an object, up to the value of `name`.
pub(super) fn enter_member(jiter: &mut Jiter, name: &[u8]) -> Option<()> {
    let mut key = jiter.next_object_bytes().ok()??;
    while key != name {
        jiter.next_skip().ok()?;
        key = jiter.next_key_bytes().ok()??;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn scanned(json: &str) -> Message {
        scan(&Bytes::copy_from_slice(json.as_bytes()), 5)
    }

    #[test]
    fn a_bad_reply_fails_its_own_call() {
        for json in [
            r#"{"jsonrpc":"2.0","id":3,"result":{"a":tru}}"#,
            r#"{"jsonrpc":"2.0","result":{"a":[[[[]]]]},"id":3}"#,
            r#"{"jsonrpc":"2.0","id":3,"result":[]}"#,
            r#"{"jsonrpc":"2.0","id":3}"#,
        ] {
            let message = scanned(json);
            assert!(matches!(message, Message::Response { id: Some(3), outcome: Err(Failure::Invalid(_)) }), "{json}");
        }
    }

    #[test]
    fn logging_is_noise() {
        for line in ["Server started", "[INFO] ready", "[1, 2]", "42", r#"{"level":"warn","id":3,"error":"x"}"#] {
            assert!(matches!(scanned(line), Message::Noise), "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        #[test]
        fn a_reply_agrees_with_serde(id: u64, text: String, is_error: bool, pretty: bool) {
            let result = json!({"content": [{"id": 1, "text": text}], "isError": is_error});
            let whole = json!({"jsonrpc": "2.0", "id": id, "result": result, "error": null});
            let message = scanned(&if pretty { format!("{whole:#}") } else { whole.to_string() });
            let Message::Response { id: found, outcome: Ok(reply) } = message else { panic!("{message:?}") };
            prop_assert_eq!((found, reply.is_error, reply.complete), (Some(id), is_error, true));
            prop_assert_eq!(serde_json::from_slice::<Value>(&reply.json).unwrap(), result);
        }

        #[test]
        fn a_damaged_reply_is_never_passed_on_as_invalid_json(at in 0..60_usize, byte: u8) {
            let mut json = br#"{"jsonrpc":"2.0","id":3,"result":{"a":["b\ud83d\ude00",1.5]}}"#.to_vec();
            json[at] = byte;
            if let Message::Response { outcome: Ok(reply), .. } = scan(&json.into(), 5) {
                prop_assert!(serde_json::from_slice::<Value>(&reply.json).is_ok());
            }
        }
    }
}
