//! What the targets share: a way to cut a stream into reads, and serde_json's view of a message.

use serde_json::Value;

const ENVELOPE_KEYS: [&str; 9] =
    ["jsonrpc", "id", "method", "result", "error", "isError", "resultType", "content", "text"];

/// An input's first two bytes choose a limit and the size of a read. The rest is what the server sent.
pub fn split_input(input: &[u8]) -> Option<(usize, usize, &[u8])> {
    let ([limit, read], sent) = input.split_first_chunk()?;
    Some((usize::from(*limit), usize::from(*read) + 1, sent))
}

/// The value, unless an envelope's key may be repeated or spelled with escapes. Parsers differ on those.
pub fn unambiguous(json: &[u8]) -> Option<Value> {
    let text = str::from_utf8(json).ok()?;
    let value: Value = serde_json::from_str(text).ok()?;
    let rewritten = value.to_string();
    let escapes_letters = ["\\u003", "\\u004", "\\u005", "\\u006", "\\u007"].iter().any(|start| text.contains(start));
    let same_keys = ENVELOPE_KEYS.iter().all(|key| text.matches(key).count() == rewritten.matches(key).count());
    (same_keys && !escapes_letters).then_some(value)
}

/// The id that a reply answers, where it is written as ferrule wrote it.
pub fn reply_to(message: &Value) -> Option<u64> {
    let has = |key| message.get(key).is_some();
    message["id"].as_u64().filter(|_| (has("result") || has("error")) && !has("method"))
}
