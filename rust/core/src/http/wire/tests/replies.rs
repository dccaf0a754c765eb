//! What a response becomes: JSON, event streams and their resumption, and refusals.

use super::*;

#[tokio::test]
async fn json_replies_reach_their_own_callers_in_any_order() {
    let mut pair = Pair::new();
    let (first, first_post) = (pair.call(), pair.expect("tools/call").await);
    let (second, second_post) = (pair.call(), pair.expect("tools/call").await);
    assert_eq!(first_post.header("accept"), Some("application/json, text/event-stream"));
    assert_eq!(first_post.header("content-type"), Some("application/json"));
    second_post.reply();
    second.assert_answered().await;
    first_post.respond(200, &[JSON], &format!("\u{feff}{}", result(first.id)));
    first.assert_answered().await;
}

#[tokio::test]
async fn a_streamed_reply_may_follow_other_messages() {
    let mut pair = Pair::new();
    let call = pair.call();
    let stream = pair.expect("tools/call").await.stream();
    stream.write(&format!(": comment\n\nevent: other\ndata: {}\n\n", error(Some(call.id), "not a message")));
    stream.event(r#"{"jsonrpc":"2.0","id":"q","method":"roots/list"}"#);
    assert_eq!(pair.next_event().await["id"], "q");
    stream.event(&result(call.id));
    call.assert_answered().await;
}

#[tokio::test]
async fn a_response_that_is_no_result_fails_its_own_call_only() {
    let cases = [
        (200, error(None, "it belongs to this POST"), "rpc"),
        (200, result(99), "invalid"),
        (200, "<html>".into(), "invalid"),
        (200, " ".repeat(LIMITS.message_bytes) + &result(2), "invalid"),
        (202, String::new(), "invalid"),
        (400, error(None, "bad params"), "rpc"),
        (400, String::new(), "http 400"),
        (401, error(None, "sign in"), "http 401"),
        (403, error(None, "forbidden"), "http 403"),
        (404, String::new(), "http 404"),
        (500, error(Some(2), "crashed"), "rpc"),
        (500, String::new(), "http 500"),
        (503, "<html>".into(), "http 503"),
    ];
    for (status, body, expected) in cases {
        let mut pair = Pair::new();
        let (bystander, held) = (pair.call(), pair.expect("tools/call").await);
        let call = pair.call();
        pair.expect("tools/call").await.respond(status, &[JSON, AT_ONCE], &body);
        assert_eq!(call.failure().await, expected, "{status} {body}");
        held.reply();
        bystander.assert_answered().await;
    }
}

#[tokio::test]
async fn a_401_or_403_carries_its_challenge_and_the_token_that_it_turned_down() {
    for status in [401, 403] {
        let mut pair = Pair::new();
        pair.wire.authorize(HeaderValue::from_static("Bearer old"));
        let (call, post) = (pair.call(), pair.expect("tools/call").await);
        pair.wire.authorize(HeaderValue::from_static("Bearer new"));
        post.respond(status, &[("www-authenticate", "Basic"), ("www-authenticate", "Bearer")], "");
        let Err(Failure::Http { challenge, authorization, .. }) = call.outcome().await else { panic!("{status}") };
        assert_eq!(challenge, "Basic, Bearer");
        assert_eq!(authorization.unwrap(), "Bearer old");
        let _next = pair.call();
        assert_eq!(pair.expect("tools/call").await.header("authorization"), Some("Bearer new"));
    }
}

#[tokio::test]
async fn a_broken_stream_is_resumed_from_its_last_whole_event() {
    let mut pair = Pair::in_session().await;
    let call = pair.call();
    pair.expect("tools/call").await.stream().write("retry: 0\nid: 0\ndata:\n\nid: cut\ndata: {");
    // More times than a stream that brings nothing is given.
    for last in 0..5 {
        let get = pair.expect("GET").await;
        assert_eq!(get.header("last-event-id"), Some(&*last.to_string()));
        assert_eq!(get.header("mcp-session-id"), Some("one"));
        get.stream().write(&format!("id: {}\ndata:\n\n", last + 1));
    }
    pair.expect("GET").await.stream().event(&result(call.id));
    call.assert_answered().await;
}

#[tokio::test]
async fn a_resumption_that_fails_leaves_a_call_that_may_have_run() {
    // Were the 401 or 404 reported as such, the caller would sign in or reconnect, and call again.
    for statuses in [&[503, 409, 500][..], &[401], &[404], &[405]] {
        let mut pair = Pair::in_session().await;
        let call = pair.call();
        pair.expect("tools/call").await.stream().write("retry: 0\nid: 1\ndata:\n\n");
        for status in statuses {
            pair.expect("GET").await.status(*status);
        }
        assert_eq!(call.failure().await, "lost, sent", "{statuses:?}");
    }
}

#[tokio::test]
async fn a_stream_without_ids_or_of_a_modern_call_is_not_resumed() {
    let mut pair = Pair::new();
    let call = pair.call();
    pair.expect("tools/call").await.stream().write("retry: 0\ndata:\n\n");
    assert_eq!(call.failure().await, "lost, sent");
    let call = pair.modern_call();
    pair.expect("tools/call").await.stream().write("retry: 0\nid: 1\ndata:\n\n");
    assert_eq!(call.failure().await, "lost, sent");
}
