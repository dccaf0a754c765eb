//! Text to header and back.

use std::borrow::Cow;
use std::cell::LazyCell;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

/// An error names the header and never quotes its value.
pub fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let parsed = name.parse().map_err(|_| "a header's name may hold only letters, digits and dashes".to_owned())?;
    let mut value: HeaderValue = value
        .trim()
        .parse()
        .map_err(|_| format!("the header {name} holds a line break, a control character or a non-ASCII one"))?;
    value.set_sensitive(parsed == http::header::AUTHORIZATION);
    Ok((parsed, value))
}

/// Adds a message's own headers. The text of an `Mcp-Param-*` is a JSON pointer into the call's arguments, so one
/// template serves every call.
pub fn mirror(wanted: &[(String, String)], body: &[u8], headers: &mut HeaderMap) {
    let message = LazyCell::new(|| serde_json::from_slice::<Value>(body).unwrap_or_default());
    for (name, text) in wanted {
        let value = if name.starts_with("Mcp-Param-") {
            match message["params"]["arguments"].pointer(text) {
                Some(Value::String(text)) => mirrored(text),
                Some(Value::Bool(flag)) => mirrored(&flag.to_string()),
                Some(Value::Number(number)) => mirrored(number.to_string().trim_end_matches(".0")),
                _ => continue,
            }
        } else {
            mirrored(text)
        };
        if let Ok(name) = name.parse::<HeaderName>() {
            headers.insert(name, value);
        }
    }
}

/// MCP's form for a value that a header mirrors from the body: as it is where that is safe, else wrapped Base64.
fn mirrored(text: &str) -> HeaderValue {
    let plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && text.trim() == text
        && !(text.starts_with("=?base64?") && text.ends_with("?="));
    let value = if plain { text.parse() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)).parse() };
    value.expect("both forms are printable ASCII")
}

/// Every value of one header, as a list.
pub fn joined<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Cow<'a, str> {
    let values = headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    values.reduce(|list, value| format!("{list}, {value}").into()).unwrap_or_default()
}
