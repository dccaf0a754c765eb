//! A tolerant pass over JSON, in constant memory, for messages that are too large, deep or broken to parse.
//! It finds whose reply the message is, so that only that call fails.

use memchr::memchr2;

/// Longer than any key of an envelope, and any id of ours.
const TOKEN_BYTES: usize = 24;

#[derive(Debug, Default)]
pub struct Skim {
    depth: usize,
    deepest: usize,
    in_string: bool,
    escaped: bool,
    /// The top-level key or scalar being read, without its quotes.
    token: Vec<u8>,
    reading_id: bool,
    id: Option<u64>,
    has_outcome: bool,
    has_method: bool,
    /// Set at text outside the first object; nothing after it is read.
    finished: bool,
}

impl Skim {
    pub fn of(json: &[u8]) -> Self {
        let mut skim = Self::default();
        skim.feed(json);
        skim
    }

    pub fn feed(&mut self, mut chunk: &[u8]) {
        while let (Some((&byte, rest)), false) = (chunk.split_first(), self.finished) {
            chunk = rest;
            if !self.in_string {
                self.structure(byte);
            } else if self.escaped || byte == b'\\' {
                self.escaped = !self.escaped;
                self.keep(byte);
            } else if byte == b'"' {
                self.in_string = false;
            } else if !self.keep(byte) {
                chunk = &chunk[memchr2(b'"', b'\\', chunk).unwrap_or(chunk.len())..];
            }
        }
    }

    /// The request that this message answers, once that is certain.
    pub fn reply_to(&self) -> Option<u64> {
        self.id.filter(|_| self.has_outcome && !self.has_method)
    }

    pub fn deepest(&self) -> usize {
        self.deepest
    }

    fn structure(&mut self, byte: u8) {
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => {}
            b'{' | b'[' => {
                self.depth += 1;
                self.deepest = self.deepest.max(self.depth);
            }
            _ if self.depth == 0 => self.finished = true,
            b'"' => self.in_string = true,
            b':' if self.depth == 1 => self.end_key(),
            b',' if self.depth == 1 => self.end_value(),
            b'}' | b']' => {
                if self.depth == 1 {
                    self.end_value();
                    self.finished = true;
                }
                self.depth -= 1;
            }
            _ => _ = self.keep(byte),
        }
    }

    fn keep(&mut self, byte: u8) -> bool {
        let wanted = self.depth == 1 && self.token.len() < TOKEN_BYTES;
        if wanted {
            self.token.push(byte);
        }
        wanted
    }

    fn end_key(&mut self) {
        self.reading_id = self.token == b"id";
        self.has_outcome |= self.token == b"result" || self.token == b"error";
        self.has_method |= self.token == b"method";
        self.token.clear();
    }

    fn end_value(&mut self) {
        if std::mem::take(&mut self.reading_id) {
            self.id = request_id(&self.token);
        }
        self.token.clear();
    }
}

/// Reads one of our integer ids, which some servers return as `"1"` or `1.0`.
pub fn request_id(json: &[u8]) -> Option<u64> {
    let text = str::from_utf8(json).ok()?.trim_matches('"');
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_reply_has_an_owner() {
        assert_eq!(Skim::of(br#"{"id":"7","result":{"text":"cut sho"#).reply_to(), Some(7));
        assert_eq!(Skim::of(br#"{"id":7,"method":"ping","result":1}"#).reply_to(), None);
        assert_eq!(Skim::of(br#"{"result":{"id":7}}"#).reply_to(), None);
        assert_eq!(Skim::of(br#"sent {"id":7,"result":{}}"#).reply_to(), None);
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        #[test]
        fn the_id_is_found_however_the_bytes_arrive(id: u64, text in r#"[\\"{}\[\]:,id7 é]{0,40}"#, size in 1..9_usize) {
            let result = json!({"id": 1, &format!("k{text}"): [text]});
            let message = format!(r#"{{"note":{}, "result":{result}, "id": {id} }}"#, json!(text));
            let mut skim = Skim::default();
            message.as_bytes().chunks(size).for_each(|chunk| skim.feed(chunk));
            prop_assert_eq!((skim.reply_to(), skim.deepest()), (Some(id), 3));
        }
    }
}
