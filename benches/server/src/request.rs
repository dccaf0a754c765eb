//! One validating pass over a request, which keeps slices of the members that the server uses.

use jiter::{Jiter, JiterError};

/// Names are the text between their quotes; the other members are JSON.
#[derive(Default)]
pub struct Request<'a> {
    pub id: Option<&'a str>,
    pub method: &'a str,
    pub name: &'a str,
    pub protocol_version: &'a str,
    pub meta_version: Option<&'a str>,
    pub arguments: Option<&'a str>,
    pub text: Option<&'a str>,
    pub bytes: Option<&'a str>,
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (json, mut jiter) = (str::from_utf8(message).ok()?, Jiter::new(message));
        let mut request = Self::default();
        request.object(json, &mut jiter, "").and_then(|()| jiter.finish()).ok()?;
        (!request.method.is_empty()).then_some(request)
    }

    fn object(&mut self, json: &'a str, jiter: &mut Jiter, parent: &str) -> Result<(), JiterError> {
        let mut next = jiter.next_object()?.map(known);
        while let Some(key) = next {
            let peek = jiter.peek()?;
            let start = jiter.current_index();
            match (parent, key) {
                ("", "params") | ("params", "arguments" | "_meta") => self.object(json, jiter, key)?,
                _ => jiter.known_skip(peek)?,
            }
            let value = &json[start..jiter.current_index()];
            match (parent, key) {
                ("", "id") => self.id = Some(value),
                ("", "method") => self.method = value.trim_matches('"'),
                ("params", "name") => self.name = value.trim_matches('"'),
                ("params", "protocolVersion") => self.protocol_version = value.trim_matches('"'),
                ("params", "arguments") => self.arguments = Some(value),
                ("_meta", META_VERSION) => self.meta_version = Some(value.trim_matches('"')),
                ("arguments", "text") => self.text = Some(value),
                ("arguments", "bytes") => self.bytes = Some(value),
                _ => {}
            }
            next = jiter.next_key()?.map(known);
        }
        Ok(())
    }
}

const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const KEYS: [&str; 10] =
    ["id", "method", "params", "name", "protocolVersion", "arguments", "_meta", "text", "bytes", META_VERSION];

/// The key, no longer borrowed from the parser; empty if it is of no interest.
fn known(key: &str) -> &'static str {
    KEYS.into_iter().find(|known| *known == key).unwrap_or("")
}
