//! A connection on a wire that only records what it is given.

mod endings;
mod routing;

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Instant;

use serde_json::{Value, json};

use super::*;
use crate::lock::Lock;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(5);
const BRIEF: Duration = Duration::from_millis(20);
const LONG: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Log {
    /// What has left, in order.
    sent: Vec<Value>,
    /// While set, requests queue here, as behind a full pipe.
    backlog: Option<Vec<Value>>,
    /// Taking a request back tells the server, as closing its HTTP stream does.
    aborts: bool,
    closed: bool,
}

impl Wire for Lock<Log> {
    fn send(&self, frame: Frame) {
        let log = &mut *self.lock();
        let queue = log.backlog.as_mut().filter(|_| frame.id.is_some()).unwrap_or(&mut log.sent);
        queue.push(serde_json::from_slice(&frame.body).unwrap());
    }

    fn withdraw(&self, id: u64) -> Withdrawn {
        let mut log = self.lock();
        match log.backlog.as_mut().and_then(|backlog| backlog.extract_if(.., |frame| frame["id"] == id).next()) {
            Some(_) => Withdrawn::NeverSent,
            None if log.aborts => Withdrawn::Aborted,
            None => Withdrawn::Sent,
        }
    }

    fn close(&self) {
        self.lock().closed = true;
    }
}

/// Both ends of a connection.
struct Pair {
    connection: Arc<Connection>,
    wire: Arc<Lock<Log>>,
}

impl Pair {
    fn new() -> Self {
        let wire = Arc::new(Lock::default());
        Self { connection: Connection::new(wire.clone(), Limits { message_bytes: 1 << 20, json_depth: 16 }), wire }
    }

    fn call(&self) -> Pending {
        self.request(Deadline::Never, false)
    }

    fn in_turn(&self, deadline: Deadline) -> Pending {
        self.request(deadline, true)
    }

    fn request(&self, deadline: Deadline, in_turn: bool) -> Pending {
        let id = self.connection.next_id();
        let ((finished, outcome), (progressed, progress)) = (mpsc::channel(), mpsc::channel());
        let frame = Template::new("tools/call", b"{}", b"{}", None).request(id);
        self.connection.request(frame, deadline, in_turn, Box::new(Waiter { finished, progressed }));
        Pending { id, outcome, progress }
    }

    fn receive(&self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        assert!(self.connection.receive(&message.to_string().into()));
    }

    fn reply(&self, id: u64) {
        self.receive(json!({"id": id, "result": {"for": id}}));
    }

    fn stall(&self) {
        self.wire.lock().backlog.get_or_insert_default();
    }

    fn flush(&self) {
        let log = &mut *self.wire.lock();
        log.sent.extend(log.backlog.take().unwrap_or_default());
    }

    /// The ids of the requests that have left.
    fn requests(&self) -> Vec<u64> {
        self.ids("tools/call", "/id")
    }

    /// The ids that the server was told to stop working on.
    fn cancellations(&self) -> Vec<u64> {
        self.ids("notifications/cancelled", "/params/requestId")
    }

    fn ids(&self, method: &str, pointer: &str) -> Vec<u64> {
        let log = self.wire.lock();
        let frames = log.sent.iter().filter(|frame| frame["method"] == method);
        frames.map(|frame| frame.pointer(pointer).unwrap().as_u64().unwrap()).collect()
    }

    fn last_sent(&self) -> Value {
        self.wire.lock().sent.last().cloned().unwrap_or_default()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.connection.close();
    }
}

struct Waiter {
    finished: Sender<Outcome>,
    progressed: Sender<Bytes>,
}

impl Caller for Waiter {
    fn finish(self: Box<Self>, outcome: Outcome) {
        _ = self.finished.send(outcome);
    }

    fn progress(&self, params: &Bytes) {
        _ = self.progressed.send(params.clone());
    }
}

struct Pending {
    id: u64,
    outcome: Receiver<Outcome>,
    progress: Receiver<Bytes>,
}

impl Pending {
    /// None if the caller was dropped unanswered.
    #[track_caller]
    fn wait(&self) -> Option<Outcome> {
        let outcome = self.outcome.recv_timeout(PATIENCE);
        assert!(!matches!(outcome, Err(mpsc::RecvTimeoutError::Timeout)), "request {} never ended", self.id);
        outcome.ok()
    }

    #[track_caller]
    fn failure(&self) -> Failure {
        self.wait().unwrap().unwrap_err()
    }

    #[track_caller]
    fn assert_answered(&self) {
        assert_eq!(self.wait().unwrap().unwrap().json, json!({"for": self.id}).to_string());
    }

    fn is_open(&self) -> bool {
        matches!(self.outcome.try_recv(), Err(TryRecvError::Empty))
    }
}

#[test]
fn calls_in_turn_go_one_at_a_time_oldest_first_while_others_pass() {
    let pair = Pair::new();
    let _queued = [(); 4].map(|()| pair.in_turn(Deadline::Never));
    let free = pair.call();
    pair.reply(free.id);
    assert_eq!(pair.requests(), [1, 5]);
    pair.connection.cancel(3);
    assert_eq!(pair.requests(), [1, 5]);
    pair.reply(1);
    assert_eq!(pair.requests(), [1, 5, 2]);
    pair.connection.cancel(2);
    assert_eq!(pair.requests(), [1, 5, 2, 4]);
    // The server hears that 2 is off before it gets 4, and never hears of 3.
    assert_eq!((pair.cancellations(), &pair.last_sent()["id"]), (vec![2], &json!(4)));
}

#[test]
fn a_timeout_from_sending_starts_with_the_turn_and_one_from_now_covers_the_wait() {
    let pair = Pair::new();
    let first = pair.in_turn(Deadline::Never);
    let from_sending = pair.in_turn(Deadline::FromSending(BRIEF));
    let from_now = pair.in_turn(Deadline::FromNow(BRIEF * 2));
    let last = pair.in_turn(Deadline::Never);
    assert!(matches!(from_now.failure(), Failure::TimedOut { sent: false, .. }));
    assert!(from_sending.is_open());

    let turn_began = Instant::now();
    pair.reply(first.id);
    assert!(matches!(from_sending.failure(), Failure::TimedOut { sent: true, .. }));
    assert!(turn_began.elapsed() >= BRIEF);
    assert_eq!(pair.requests(), [first.id, from_sending.id, last.id]);
}

#[test]
fn an_earlier_deadline_is_met_while_the_timer_waits_for_a_later_one() {
    let pair = Pair::new();
    let patient = [LONG, Duration::MAX].map(|timeout| pair.request(Deadline::FromNow(timeout), false));
    for _ in 0..2 {
        assert!(matches!(pair.request(Deadline::FromNow(BRIEF), false).failure(), Failure::TimedOut { .. }));
    }
    assert!(patient.iter().all(Pending::is_open));
}

#[test]
fn the_server_is_told_once_of_a_cancellation_or_a_timeout() {
    let pair = Pair::new();
    let cancelled = pair.call();
    pair.connection.cancel(cancelled.id);
    pair.connection.cancel(cancelled.id);
    assert!(cancelled.wait().is_none());
    let params = json!({"requestId": 1, "reason": "cancelled by the caller"});
    assert_eq!(pair.last_sent(), json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}));

    pair.request(Deadline::FromNow(BRIEF), false).failure();
    assert_eq!(pair.last_sent()["params"]["reason"], "timed out");
    assert_eq!(pair.cancellations(), [1, 2]);
}

#[test]
fn the_server_is_not_told_of_a_call_that_it_answered_never_got_or_saw_aborted() {
    let pair = Pair::new();
    let answered = pair.call();
    pair.reply(answered.id);
    pair.connection.cancel(answered.id);

    pair.stall();
    assert!(matches!(pair.request(Deadline::FromNow(BRIEF), false).failure(), Failure::TimedOut { sent: false, .. }));
    pair.flush();

    pair.wire.lock().aborts = true;
    assert!(matches!(pair.request(Deadline::FromNow(BRIEF), false).failure(), Failure::TimedOut { sent: true, .. }));
    assert_eq!((pair.requests(), pair.cancellations()), (vec![1, 3], vec![]));
}
