//! Where each thing that a server sends ends up.

use super::*;

impl Pair {
    fn listen(&self) -> Receiver<Option<Value>> {
        let (sender, event) = mpsc::channel();
        let parse = |event: Bytes| serde_json::from_slice(&event).unwrap();
        self.connection.on_next_event(Box::new(move |event| _ = sender.send(event.map(parse))));
        event
    }

    /// Leaves a listener behind, which takes the next event.
    fn drain_events(&self) -> Vec<Value> {
        std::iter::from_fn(|| self.listen().try_recv().ok()?).collect()
    }

    fn progress(&self, token: Value, progress: u64) {
        let params = json!({"progressToken": token, "progress": progress});
        self.receive(json!({"method": "notifications/progress", "params": params}));
    }

    fn error_without_id(&self) {
        self.receive(json!({"id": null, "error": {"code": -32700, "message": "Parse error"}}));
    }
}

fn amount(params: Bytes) -> u64 {
    serde_json::from_slice::<Value>(&params).unwrap()["progress"].as_u64().unwrap()
}

#[test]
fn replies_are_matched_by_id_in_any_order_or_in_a_batch() {
    let pair = Pair::new();
    let calls = [(); 3].map(|()| pair.call());
    pair.reply(99);
    pair.reply(3);
    let batch = json!([2, 1].map(|id| json!({"jsonrpc": "2.0", "id": id.to_string(), "result": {"for": id}})));
    pair.connection.receive(&batch.to_string().into());
    calls.iter().for_each(Pending::assert_answered);
}

#[test]
fn a_bad_reply_costs_one_call() {
    let pair = Pair::new();
    let [broken, oversized, bystander] = [(); 3].map(|()| pair.call());
    pair.connection.receive(&r#"{"jsonrpc":"2.0","id":1,"result":{"cut"#.into());
    pair.connection.oversized(Some(oversized.id));
    assert!(matches!((broken.failure(), oversized.failure()), (Failure::Invalid(_), Failure::Invalid(_))));
    assert!(bystander.is_open());
}

#[test]
fn only_the_first_reply_may_follow_other_text_on_its_line() {
    let pair = Pair::new();
    let [first, second] = [(); 2].map(|()| pair.call());
    for id in [first.id, second.id] {
        let line = format!("ready {}", json!({"jsonrpc": "2.0", "id": id, "result": {"for": id}}));
        assert!(!pair.connection.receive(&line.into()));
    }
    first.assert_answered();
    assert!(second.is_open());
}

#[test]
fn progress_goes_to_the_open_call_that_its_token_names() {
    let pair = Pair::new();
    let [first, second] = [(); 2].map(|()| pair.call());
    pair.progress(json!(second.id), 10);
    pair.progress(json!(first.id.to_string()), 20);
    pair.progress(json!("unknown"), 30);
    pair.reply(first.id);
    pair.progress(json!(first.id), 40);
    pair.progress(json!(second.id), 50);
    assert_eq!(first.progress.try_iter().map(amount).collect::<Vec<_>>(), [20]);
    assert_eq!(second.progress.try_iter().map(amount).collect::<Vec<_>>(), [10, 50]);
    assert!(pair.drain_events().is_empty());
}

#[test]
fn a_timeout_carries_the_last_progress_and_what_nobody_could_use() {
    let pair = Pair::new();
    // Its clock starts only when the first call ends, so nothing here races it.
    let (first, call) = (pair.in_turn(Deadline::Never), pair.in_turn(Deadline::FromSending(BRIEF)));
    pair.progress(json!(call.id), 1);
    pair.progress(json!(call.id), 2);
    pair.connection.receive(&"Enter your password:".into());
    pair.reply(first.id);
    let Failure::TimedOut { progress, stray, .. } = call.failure() else { panic!("not a timeout") };
    assert_eq!(progress.map(amount), Some(2));
    assert!(stray.unwrap().contains("Enter your password:"));
}

#[test]
fn an_error_without_an_id_goes_to_a_lone_call() {
    let pair = Pair::new();
    let [first, second] = [(); 2].map(|()| pair.call());
    pair.error_without_id();
    assert!(first.is_open() && second.is_open());
    assert!(pair.connection.stray().unwrap().contains("Parse error"));
    pair.reply(first.id);
    pair.receive(json!({"id": null, "result": {}}));
    assert!(second.is_open());
    pair.error_without_id();
    assert!(matches!(second.failure(), Failure::Rpc(_)));
}

#[test]
fn an_error_without_an_id_goes_to_no_call_while_a_notification_may_have_caused_it() {
    let pair = Pair::new();
    pair.connection.notify(br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#.into());
    let call = pair.call();
    pair.error_without_id();
    pair.reply(call.id);
    call.assert_answered();
    // That reply showed that the server is past the notification.
    let call = pair.call();
    pair.error_without_id();
    assert!(matches!(call.failure(), Failure::Rpc(_)));
}

#[test]
fn a_ping_is_answered_without_the_host_even_if_it_bears_the_id_of_a_call() {
    let pair = Pair::new();
    let call = pair.call();
    for id in [json!(call.id), json!("p")] {
        pair.receive(json!({"id": id, "method": "ping"}));
        assert_eq!(pair.last_sent(), json!({"jsonrpc": "2.0", "id": id, "result": {}}));
    }
    assert!(call.is_open() && pair.drain_events().is_empty());
}

#[test]
fn events_reach_the_host_in_order_without_unknown_notifications_or_repeated_changes() {
    let pair = Pair::new();
    let waiting = pair.listen();
    pair.receive(json!({"id": 1, "method": "roots/list"}));
    assert_eq!(waiting.try_recv().unwrap().unwrap()["id"], 1);
    for method in [TOOLS_CHANGED, "notifications/unknown", "notifications/cancelled", TOOLS_CHANGED] {
        pair.receive(json!({"method": method}));
    }
    let methods: Vec<_> = pair.drain_events().iter().map(|event| event["method"].clone()).collect();
    assert_eq!(methods, [TOOLS_CHANGED, "notifications/cancelled"]);
}

#[test]
fn a_full_queue_refuses_requests_but_loses_no_change() {
    // Full by count, and full by size.
    for (room, padding) in [(1024, 0), (16, 512 << 10)] {
        let pair = Pair::new();
        let ask = |id| pair.receive(json!({"id": id, "method": "roots/list", "params": "x".repeat(padding)}));
        (0..=room).for_each(ask);
        assert_eq!(pair.wire.lock().sent.len(), 1);
        assert_eq!((&pair.last_sent()["id"], &pair.last_sent()["error"]["code"]), (&json!(room), &json!(-32603)));

        assert_eq!(pair.listen().try_recv().unwrap().unwrap()["id"], 0);
        ask(room + 1);
        pair.receive(json!({"method": TOOLS_CHANGED}));
        let events = pair.drain_events();
        assert_eq!(events.len(), room + 1);
        assert_eq!((&events[room - 1]["id"], &events[room]["method"]), (&json!(room + 1), &json!(TOOLS_CHANGED)));
    }
}

#[test]
fn the_end_wakes_a_listener_and_hides_what_was_queued() {
    let pair = Pair::new();
    let waiting = pair.listen();
    pair.connection.end(Ending::default());
    assert_eq!(waiting.try_recv(), Ok(None));
    pair.receive(json!({"id": 1, "method": "roots/list"}));
    assert_eq!(pair.listen().try_recv(), Ok(None));
}

#[test]
fn a_call_that_waits_its_turn_cannot_be_answered() {
    let pair = Pair::new();
    let (_first, waiting) = (pair.in_turn(Deadline::Never), pair.in_turn(Deadline::Never));
    pair.reply(waiting.id);
    pair.connection.close();
    assert!(matches!(waiting.failure(), Failure::Lost { sent: false, .. }));
}

#[test]
fn only_a_call_with_a_deadline_keeps_it_from_being_idle() {
    let (pair, long) = (Pair::new(), std::time::Duration::from_secs(1000));
    let (subscription, call) = (pair.call(), pair.in_turn(Deadline::FromNow(long)));
    assert_eq!(pair.connection.close_if_idle(BRIEF), BRIEF);
    pair.reply(call.id);
    assert!(!pair.connection.close_if_idle(long).is_zero());
    while !pair.connection.close_if_idle(BRIEF).is_zero() {}
    assert!(matches!(subscription.failure(), Failure::Lost { .. }));
    assert!(matches!(pair.call().failure(), Failure::Lost { sent: false, .. }));
}
