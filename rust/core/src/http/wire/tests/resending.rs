//! What is and is not sent again: the rule itself, and then that the client and the wire follow it.

use super::*;
use crate::http::resend::Setback::{self, NoAnswer, SessionExpired, Throttled};
use crate::http::resend::may_resend;

const LOST: Setback = NoAnswer(ErrorKind::Lost);
const TURNED_AWAY: Setback = NoAnswer(ErrorKind::TurnedAway);
const EXPIRED: Setback = SessionExpired { unread: true };

fn throttled(seconds: u64, unread: bool) -> Setback {
    Throttled { pause: Duration::from_secs(seconds), unread }
}

#[test]
fn the_rule() {
    // What happens each time, and how often a call and a harmless request are then sent again.
    let table = [
        (NoAnswer(ErrorKind::Refused), 0, 0),
        (NoAnswer(ErrorKind::Unsent), 0, 0),
        (NoAnswer(ErrorKind::Malformed), 0, 0),
        (LOST, 0, 1),
        (TURNED_AWAY, 20, 20),
        (throttled(30, true), 5, 5),
        (throttled(30, false), 0, 5),
        (throttled(31, true), 0, 0),
        (EXPIRED, 1, 1),
        (SessionExpired { unread: false }, 0, 1),
    ];
    for (setback, call, harmless) in table {
        let resends = |harmless| (0..100).take_while(|&n| may_resend(setback, &vec![setback; n], harmless)).count();
        assert_eq!((resends(false), resends(true)), (call, harmless), "{setback:?}");
    }
}

#[test]
fn the_rule_after_setbacks_of_another_kind() {
    assert!(may_resend(LOST, &[TURNED_AWAY], true));
    assert!(!may_resend(LOST, &[TURNED_AWAY], false));
    assert!(may_resend(TURNED_AWAY, &[LOST], true));
    assert!(may_resend(EXPIRED, &[throttled(0, true); 5], false));
    assert!(!may_resend(EXPIRED, &[SessionExpired { unread: false }, throttled(0, true)], true));
    assert!(may_resend(throttled(0, true), &[EXPIRED], false));
}

#[tokio::test]
async fn after_a_broken_connection_only_a_handshake_or_a_listing_is_sent_again_and_only_once() {
    let cases = [
        ("tools/call", 1),
        ("resources/read", 1),
        ("prompts/get", 1),
        ("tools/list", 2),
        ("initialize", 2),
        ("server/discover", 2),
    ];
    for http2 in [false, true] {
        for (method, attempts) in cases {
            let mut pair = Pair::with(Options { http2, ..Options::default() });
            let request = pair.request(method);
            for _ in 0..attempts {
                pair.expect(method).await.hang_up();
            }
            assert_eq!(request.failure().await, "lost, sent", "{method}");
            pair.assert_next_call_works().await;
        }
    }
}

#[tokio::test]
async fn a_call_that_found_no_connection_is_reported_unsent() {
    let mut pair = Pair::new();
    pair.refuses_connections.store(true, Relaxed);
    assert_eq!(pair.call().failure().await, "lost, unsent");
    pair.refuses_connections.store(false, Relaxed);
    pair.assert_next_call_works().await;
}

#[tokio::test]
async fn a_call_that_http2_turns_away_is_sent_again_but_not_for_ever() {
    let mut pair = Pair::with(Options { http2: true, ..Options::default() });
    let call = pair.call();
    pair.expect("tools/call").await.reset(h2::Reason::REFUSED_STREAM);
    pair.expect("tools/call").await.reply();
    call.assert_answered().await;

    let call = pair.call();
    for _ in 0..=20 {
        pair.expect("tools/call").await.reset(h2::Reason::REFUSED_STREAM);
    }
    assert_eq!(call.failure().await, "lost, unsent");
}

#[tokio::test]
async fn a_429_is_waited_out_five_times() {
    // The handshake has a loop of its own.
    for method in ["tools/call", "initialize"] {
        let mut pair = Pair::new();
        let request = pair.request(method);
        for _ in 0..=5 {
            pair.expect(method).await.respond(429, &[AT_ONCE], "slow down");
        }
        assert_eq!(request.failure().await, "http 429");
    }
}

#[tokio::test]
async fn a_429_that_asks_too_much_or_may_be_the_tools_own_is_reported() {
    let mut pair = Pair::new();
    let call = pair.call();
    pair.expect("tools/call").await.respond(429, &[("retry-after", "31")], "");
    assert_eq!(call.failure().await, "http 429");

    let call = pair.call();
    pair.expect("tools/call").await.respond(429, &[AT_ONCE], &error(Some(call.id), "quota"));
    assert_eq!(call.failure().await, "http 429");

    // A stream is not read, so it might hold the call's answer.
    let call = pair.call();
    pair.expect("tools/call").await.respond(429, &[AT_ONCE, ("content-type", "text/event-stream")], "");
    assert_eq!(call.failure().await, "http 429");

    let listing = pair.request("tools/list");
    pair.expect("tools/list").await.respond(429, &[AT_ONCE], &error(Some(listing.id), "quota"));
    pair.expect("tools/list").await.reply();
    listing.assert_answered().await;
}

#[tokio::test]
async fn a_call_is_sent_again_in_a_new_session_only_if_the_refusal_proves_it_unread() {
    // The call's id is 2. None means that it is sent again.
    let cases = [
        (404, String::new(), None),
        (404, error(None, "Session not found"), None),
        (400, error(None, "Bad Request: No valid session ID provided"), None),
        (404, error(Some(2), "Session not found"), Some("rpc")),
        (404, format!("\u{feff}{}", error(Some(2), "Session not found")), Some("http 404")),
        (404, "Checkout session not found".into(), Some("http 404")),
    ];
    for (status, body, failure) in cases {
        let mut pair = Pair::in_session().await;
        let call = pair.call();
        pair.expect("tools/call").await.respond(status, &[], &body);
        pair.renew("two").await;
        if let Some(failure) = failure {
            assert_eq!(call.failure().await, failure, "{body}");
        } else {
            pair.expect("tools/call").await.reply();
            call.assert_answered().await;
        }
        pair.assert_next_call_works().await;
    }
}
