//! The unchanging bytes of a request, serialised once.

use super::{Frame, Headers};

#[derive(Debug)]
pub struct Template {
    /// `,"method":…,"params":{` and the fixed members.
    head: Vec<u8>,
    /// The members of `_meta`.
    meta: Vec<u8>,
    headers: Option<Headers>,
}

impl Template {
    /// `params` and `meta` are compact JSON objects.
    pub fn new(method: &str, params: &[u8], meta: &[u8], headers: Option<Headers>) -> Self {
        let members = |object: &[u8]| object[1..object.len() - 1].to_vec();
        let mut head = format!(r#","method":{},"params":{{"#, serde_json::Value::from(method)).into_bytes();
        head.extend(members(params));
        Self { head, meta: members(meta), headers }
    }

    /// A tool call: `write_arguments` appends their JSON. Its id doubles as its progress token.
    pub fn call<E>(&self, id: u64, write_arguments: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<Frame, E> {
        let mut body = self.open(id);
        member(&mut body, br#""arguments":"#);
        write_arguments(&mut body)?;
        body.extend_from_slice(br#","_meta":{"#);
        body.extend_from_slice(&self.meta);
        member(&mut body, br#""progressToken":"#);
        body.extend_from_slice(itoa::Buffer::new().format(id).as_bytes());
        body.extend_from_slice(b"}}}");
        Ok(Frame { id: Some(id), body, headers: self.headers.clone() })
    }

    /// Any other request.
    pub fn request(&self, id: u64) -> Frame {
        let mut body = self.open(id);
        if !self.meta.is_empty() {
            member(&mut body, br#""_meta":{"#);
            body.extend_from_slice(&self.meta);
            body.push(b'}');
        }
        body.extend_from_slice(b"}}");
        Frame { id: Some(id), body, headers: self.headers.clone() }
    }

    fn open(&self, id: u64) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.head.len() + self.meta.len() + 384);
        body.extend_from_slice(br#"{"jsonrpc":"2.0","id":"#);
        body.extend_from_slice(itoa::Buffer::new().format(id).as_bytes());
        body.extend_from_slice(&self.head);
        body
    }
}

fn member(body: &mut Vec<u8>, key: &[u8]) {
    if body.last() != Some(&b'{') {
        body.push(b',');
    }
    body.extend_from_slice(key);
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use serde_json::{Value, json};

    use super::*;

    fn params(frame: Frame) -> Value {
        serde_json::from_slice::<Value>(&frame.body).unwrap()["params"].take()
    }

    #[test]
    fn empty_and_full_parts_make_valid_json() {
        let bare = Template::new("m", b"{}", b"{}", None);
        let full = Template::new("m", br#"{"name":"t"}"#, br#"{"v":1}"#, None);
        let call = |template: &Template| params(template.call(7, |body| body.write_all(b"{}")).unwrap());
        assert_eq!(params(bare.request(7)), json!({}));
        assert_eq!(params(full.request(7)), json!({"name": "t", "_meta": {"v": 1}}));
        assert_eq!(call(&bare), json!({"arguments": {}, "_meta": {"progressToken": 7}}));
        assert_eq!(call(&full), json!({"name": "t", "arguments": {}, "_meta": {"v": 1, "progressToken": 7}}));
    }
}
