//! Cancellation, deadlines and closing.

use super::*;

/// Long enough that a request which nothing held back would have left.
const BRIEF: Deadline = Deadline::FromNow(Duration::from_millis(30));

#[tokio::test]
async fn a_cancelled_modern_call_only_closes_its_stream() {
    let mut pair = Pair::new();
    let call = pair.modern_call();
    let stream = pair.expect("tools/call").await.stream();
    pair.connection.cancel(call.id);
    stream.closed_by_client().await;
    pair.assert_next_call_works().await;
}

#[tokio::test]
async fn a_cancelled_legacy_call_is_announced_and_its_stream_is_heard_out() {
    let mut pair = Pair::in_session().await;
    let call = pair.call();
    let stream = pair.expect("tools/call").await.stream();
    pair.connection.cancel(call.id);
    assert_eq!(pair.expect("notifications/cancelled").await.body["params"]["requestId"], call.id);
    stream.event(r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"q"}}"#);
    assert_eq!(pair.next_event().await["params"]["requestId"], "q");
    stream.closed_by_client().await;
}

#[tokio::test]
async fn a_cancelled_call_is_not_sent_again_in_the_next_session() {
    let mut pair = Pair::in_session().await;
    let (call, post) = (pair.call(), pair.expect("tools/call").await);
    pair.connection.cancel(call.id);
    pair.expect("notifications/cancelled").await.status(202);
    post.status(404);
    pair.renew("two").await;
    pair.assert_next_call_works().await;
    assert!(pair.requests.is_empty());
}

#[tokio::test]
async fn a_call_that_times_out_during_a_renewal_never_leaves() {
    let mut pair = Pair::in_session().await;
    let first = pair.call();
    pair.expect("tools/call").await.status(404);
    pair.open_session("two").await;
    let initialized = pair.expect("notifications/initialized").await;
    assert_eq!(pair.send("tools/call", None, BRIEF).failure().await, "timed out, unsent");
    initialized.status(202);
    pair.expect("GET").await.status(405);
    pair.expect("tools/call").await.reply();
    first.assert_answered().await;
    pair.assert_next_call_works().await;
}

#[tokio::test]
async fn a_429_holds_back_other_calls_even_if_its_own_is_not_sent_again() {
    let mut pair = Pair::new();
    let call = pair.call();
    pair.expect("tools/call").await.respond(429, &[("retry-after", "30")], &error(Some(call.id), "quota"));
    assert_eq!(call.failure().await, "http 429");
    assert_eq!(pair.send("tools/call", None, BRIEF).failure().await, "timed out, unsent");
}

#[tokio::test]
async fn closing_fails_open_calls_closes_every_stream_and_deletes_the_session() {
    let mut pair = Pair::new();
    pair.initialize().await;
    let listener = pair.accept_initialized().await.stream();
    let call = pair.call();
    let stream = pair.expect("tools/call").await.stream();
    pair.connection.close();
    assert_eq!(call.failure().await, "lost, sent");
    assert_eq!(pair.call().failure().await, "lost, unsent");
    // It is never answered, and must not hold up the release.
    let delete = pair.expect("DELETE").await;
    assert_eq!(delete.header("mcp-session-id"), Some("one"));
    soon(pair.connection.released()).await;
    listener.closed_by_client().await;
    stream.closed_by_client().await;
}

#[tokio::test]
async fn closing_lets_a_cancellation_out_before_the_session_is_deleted() {
    let mut pair = Pair::in_session().await;
    let (call, _post) = (pair.call(), pair.expect("tools/call").await);
    pair.connection.cancel(call.id);
    pair.connection.close();
    pair.expect("notifications/cancelled").await.status(202);
    pair.expect("DELETE").await.status(200);
}

#[tokio::test]
async fn closing_without_a_session_sends_nothing_and_frees_the_pool() {
    let mut pair = Pair::new();
    pair.assert_next_call_works().await;
    pair.connection.close();
    // The channel closes once the dialer and every connection are gone.
    assert!(soon(pair.requests.recv()).await.is_none());
}
