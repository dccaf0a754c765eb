//! Legacy sessions, their listener, and HTTP+SSE.

use super::*;
use crate::rpc::TOOLS_CHANGED;

#[tokio::test]
async fn the_session_and_its_version_go_with_everything_after_the_handshake() {
    let mut pair = Pair::new();
    pair.initialize().await;
    // Made at once, yet it may overtake neither of the two before it.
    let _call = pair.call();
    for method in ["notifications/initialized", "GET", "tools/call"] {
        let received = pair.expect(method).await;
        assert_eq!(received.header("mcp-session-id"), Some("one"), "{method}");
        assert_eq!(received.header("mcp-protocol-version"), Some(VERSION), "{method}");
        received.status(202);
    }
}

#[tokio::test]
async fn calls_that_find_the_session_forgotten_share_one_renewal() {
    let mut pair = Pair::in_session().await;
    let calls = [pair.call(), pair.call(), pair.call()];
    let first = pair.expect("tools/call").await;
    let second = pair.expect("tools/call").await;
    let late = pair.expect("tools/call").await;
    first.status(404);
    second.status(404);
    pair.renew("two").await;
    assert_eq!(pair.next_event().await["method"], "ferrule/session_renewed");
    assert_eq!(pair.next_event().await["method"], TOOLS_CHANGED);
    late.status(404);
    for _ in &calls {
        let again = pair.expect("tools/call").await;
        assert_eq!(again.header("mcp-session-id"), Some("two"));
        again.reply();
    }
    for call in calls {
        call.assert_answered().await;
    }
    assert_eq!(pair.wire.renewals(), 1);
}

#[tokio::test]
async fn one_call_renews_the_session_once() {
    let mut pair = Pair::in_session().await;
    let call = pair.call();
    pair.expect("tools/call").await.status(404);
    pair.renew("two").await;
    pair.expect("tools/call").await.status(404);
    assert_eq!(call.failure().await, "http 404");
    pair.assert_next_call_works().await;
}

#[tokio::test]
async fn a_400_about_something_else_keeps_the_session() {
    let mut pair = Pair::in_session().await;
    let call = pair.call();
    pair.expect("tools/call").await.respond(400, &[], "Checkout session not found");
    assert_eq!(call.failure().await, "http 400");
    pair.assert_next_call_works().await;
}

#[tokio::test]
async fn a_failed_renewal_ends_the_connection_unless_signing_in_could_mend_it() {
    for (status, failure, ends) in [(500, "lost, unsent", true), (401, "http 401", false)] {
        let mut pair = Pair::in_session().await;
        let call = pair.call();
        pair.expect("tools/call").await.status(404);
        pair.expect("initialize").await.status(status);
        assert_eq!(call.failure().await, failure);
        assert_eq!(pair.connection.ending().is_some(), ends);
    }
}

#[tokio::test]
async fn the_listener_is_reopened_from_its_last_event() {
    let mut pair = Pair::new();
    pair.initialize().await;
    let listener = pair.accept_initialized().await.stream();
    listener.write("id: 7\n");
    listener.event(r#"{"jsonrpc":"2.0","id":"q","method":"roots/list"}"#);
    assert_eq!(pair.next_event().await["id"], "q");
    drop(listener);
    assert_eq!(pair.expect("GET").await.header("last-event-id"), Some("7"));
}

#[tokio::test]
async fn a_listener_reopened_without_ids_has_the_tools_listed_again() {
    let mut pair = Pair::new();
    pair.initialize().await;
    pair.accept_initialized().await.stream();
    let _listener = pair.expect("GET").await.stream();
    assert_eq!(pair.next_event().await["method"], TOOLS_CHANGED);
}

#[tokio::test]
async fn a_refused_handshake_falls_back_to_http_sse_which_lasts_as_long_as_its_stream() {
    let mut pair = Pair::new();
    let greeting = pair.request("initialize");
    pair.expect("initialize").await.status(405);
    let stream = pair.expect("GET").await.stream();
    stream.write("event: endpoint\ndata: /messages?s=1\n\n");
    let post = pair.expect("initialize").await;
    assert_eq!(post.head.uri, "/messages?s=1");
    post.status(202);
    stream.event(&result(greeting.id));
    greeting.assert_answered().await;

    let call = pair.call();
    let post = pair.expect("tools/call").await;
    assert_eq!(post.head.uri, "/messages?s=1");
    post.status(202);
    drop(stream);
    assert_eq!(call.failure().await, "lost, sent");
    soon(pair.connection.released()).await;
}

#[tokio::test]
async fn a_failed_fallback_reports_the_first_refusal_unless_it_asks_to_sign_in() {
    for (status, failure) in [(405, "http 404"), (401, "http 401")] {
        let mut pair = Pair::new();
        let greeting = pair.request("initialize");
        pair.expect("initialize").await.status(404);
        pair.expect("GET").await.status(status);
        assert_eq!(greeting.failure().await, failure);
    }
}

#[tokio::test]
async fn an_endpoint_on_another_origin_is_refused() {
    let mut pair = Pair::with(Options { sse: true, ..Options::default() });
    let greeting = pair.request("initialize");
    pair.expect("GET").await.stream().write("event: endpoint\ndata: http://other.test/messages\n\n");
    assert_eq!(greeting.failure().await, "refused");
}
