//! The scan, the skim and the repair agree with serde_json, and whatever the scan passes on can be converted.
#![no_main]

use bytes::Bytes;
use ferrule_core::rpc::envelope::{Message, scan};
use ferrule_core::rpc::skim::Skim;
use ferrule_core::rpc::{Failure, Reply, repair};
use ferrule_fuzz::{reply_to, split_input, unambiguous};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((limit, read, json)) = split_input(input) else { return };
    let max_depth = limit % 16 + 1;

    let mended = repair(json);
    assert!(str::from_utf8(&mended).is_ok());
    if serde_json::from_slice::<Value>(json).is_ok() {
        assert_eq!(mended, json);
    }

    let (whole, mut pieces) = (Skim::of(json), Skim::default());
    json.chunks(read).for_each(|chunk| pieces.feed(chunk));
    assert_eq!((pieces.reply_to(), pieces.deepest()), (whole.reply_to(), whole.deepest()));

    let message = scan(&Bytes::copy_from_slice(json), max_depth);
    assert_convertible(&message);
    if let Some(value) = unambiguous(&mended).filter(Value::is_object) {
        // A repeated key can hide a deeper value from serde_json.
        assert!(whole.deepest() >= depth(&value));
        assert_eq!(Skim::of(value.to_string().as_bytes()).deepest(), depth(&value));
        if let Some(id) = reply_to(&value) {
            assert_eq!(whole.reply_to(), Some(id));
        }
        assert_agrees(message, &value, whole.deepest() > max_depth);
    }
});

/// The bindings convert with jiter, long after the scan, and have no caller to give a failure to.
fn assert_convertible(message: &Message) {
    if let Message::Response { outcome: Ok(Reply { json, .. }) | Err(Failure::Rpc(json)), .. }
    | Message::Incoming { whole: json, .. } = message
    {
        jiter::JsonValue::parse(json, true).expect("the scan passed it");
    }
}

fn assert_agrees(message: Message, value: &Value, too_deep: bool) {
    let is_versioned = value.get("jsonrpc").is_some();
    let read = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap();
    match message {
        Message::Batch(_) => panic!("an object is no batch"),
        Message::Noise => assert!(if too_deep { reply_to(value).is_none() } else { !is_versioned }),
        Message::Incoming { method, id, .. } => {
            assert!(is_versioned && !too_deep);
            assert_eq!((&read(&method), &id.map_or(Value::Null, |id| read(&id))), (&value["method"], &value["id"]));
        }
        Message::Response { id, outcome } => {
            assert!(value["method"].is_null());
            if value["id"].is_u64() || value["id"].is_null() {
                assert_eq!(id, value["id"].as_u64());
            }
            match outcome {
                Ok(reply) => {
                    assert!(is_versioned && !too_deep && value["error"].is_null());
                    assert_eq!(read(&reply.json), value["result"]);
                    assert_reads(&reply, &value["result"]);
                }
                Err(Failure::Rpc(error)) => assert_eq!(read(&error), value["error"]),
                Err(_) => assert!(too_deep || (value["error"].is_null() && !value["result"].is_object())),
            }
        }
    }
}

fn assert_reads(reply: &Reply, result: &Value) {
    if result["isError"].is_boolean() || result["isError"].is_null() {
        assert_eq!(reply.is_error, result["isError"] == true);
    }
    assert_eq!(reply.complete, result["resultType"].is_null() || result["resultType"] == "complete");
    if let Some(text) = reply.with_lone_text(str::to_owned) {
        assert_eq!(result["content"].as_array().map(Vec::len), Some(1));
        assert_eq!(result["content"][0]["text"], text);
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
