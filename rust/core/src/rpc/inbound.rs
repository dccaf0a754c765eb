//! Routes what a server sends: replies to their callers, its own requests to the host.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use jiter::Jiter;

use super::envelope::{Message, enter_member, scan};
use super::events::Events;
use super::skim::request_id;
use super::{Connection, Failure, Outcome};
use crate::budget::excess;
use crate::secrets::excerpt;

const EXCERPT_BYTES: usize = 200;
pub(crate) const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
/// The notifications that the host acts on without reading their params. It has no use for unknown ones.
const CHANGES: [&str; 5] = [
    TOOLS_CHANGED,
    "notifications/prompts/list_changed",
    "notifications/resources/list_changed",
    "notifications/resources/updated",
    "notifications/subscriptions/acknowledged",
];

impl Connection {
    /// Takes one whole message. Returns false if it was not JSON-RPC.
    pub fn receive(&self, json: &Bytes) -> bool {
        if json.len() >= 128 << 10 {
            expect_large_messages();
        }
        match scan(json, self.limits.json_depth) {
            Message::Response { id: Some(id), outcome } => self.answer(id, outcome),
            Message::Response { id: None, outcome } => self.unmatched(json, outcome),
            Message::Incoming { method, id: Some(id), whole, .. } => self.asked(&method, &id, whole),
            Message::Incoming { method, id: None, params, whole } => self.told(&method, params, whole),
            Message::Batch(messages) => messages.iter().for_each(|message| _ = self.receive(message)),
            Message::Noise => return self.noise(json),
        }
        true
    }

    /// Fails the call whose reply is past the size limit.
    pub fn oversized(&self, id: Option<u64>) {
        let limit = self.limits.message_bytes;
        let why = format!("a message is larger than {limit} bytes (limits.max_message_bytes), or {}", excess(limit));
        match id {
            Some(id) => self.answer(id, Err(Failure::Invalid(why))),
            None => self.state.lock().stray = Some(why),
        }
    }

    /// Ends a request with what the server said.
    pub fn answer(&self, id: u64, outcome: Outcome) {
        let mut state = self.state.lock();
        if state.calls.is_waiting(id) {
            state.stray = Some(format!("it answered request {id}, which had not been sent"));
            return;
        }
        state.highest_answered = state.highest_answered.max(id);
        drop(state);
        self.finish(id, outcome);
    }

    /// An error without an id goes to a call only when nothing else that we sent could have caused it.
    fn unmatched(&self, json: &[u8], outcome: Outcome) {
        let mut state = self.state.lock();
        state.stray = Some(format!("a reply matched no request: {}", excerpt(json, EXCERPT_BYTES)));
        let owner = state.calls.only().filter(|_| state.highest_answered >= state.first_id_after_notice);
        drop(state);
        if let (Some(id), Err(Failure::Rpc(_))) = (owner, &outcome) {
            self.answer(id, outcome);
        }
    }

    fn noise(&self, line: &Bytes) -> bool {
        let mut state = self.state.lock();
        state.stray = Some(format!("it sent text that is not JSON-RPC: {}", excerpt(line, EXCERPT_BYTES)));
        let opening = state.highest_answered == 0;
        drop(state);
        // A banner with no newline runs into the first reply. Later, JSON inside a line is more likely a log of
        // someone else's reply, and must reach no caller.
        if opening
            && let Some(start) = memchr::memmem::find(line, b"{\"")
            && let Message::Response { id: Some(id), outcome } = scan(&line.slice(start..), self.limits.json_depth)
        {
            self.answer(id, outcome);
        }
        false
    }

    fn asked(&self, method: &[u8], id: &[u8], whole: Bytes) {
        let answer: &[u8] = if method == br#""ping""# {
            br#","result":{}}"#
        } else if self.queue_event(whole, Events::push) {
            return;
        } else {
            br#","error":{"code":-32603,"message":"too many requests"}}"#
        };
        self.notify([br#"{"jsonrpc":"2.0","id":"#, id, answer].concat());
    }

    fn told(&self, method: &[u8], params: Option<Bytes>, whole: Bytes) {
        match (Jiter::new(method).next_str(), params) {
            (Ok("notifications/progress"), Some(params)) => {
                let mut state = self.state.lock();
                if let Some(call) = progress_token(&params).and_then(|id| state.calls.get_mut(id)) {
                    call.caller.progress(&params);
                    call.progress = Some(params);
                }
            }
            (Ok("notifications/cancelled"), _) => _ = self.queue_event(whole, Events::push),
            (Ok(method), _) if CHANGES.contains(&method) => self.announce(method),
            _ => {}
        }
    }

    /// Tells the host of a change, however much else is waiting.
    pub(crate) fn announce(&self, method: &str) {
        self.queue_event(format!(r#"{{"method":"{method}"}}"#).into(), Events::insist);
    }

    fn queue_event(&self, message: Bytes, queue: fn(&mut Events, Bytes) -> bool) -> bool {
        let mut state = self.state.lock();
        let Some(listener) = state.listener.take() else { return queue(&mut state.events, message) };
        drop(state);
        listener(Some(message));
        true
    }
}

/// glibc gives freed memory back once there is twice as much as the largest block that it has seen freed. A large
/// message frees a few such blocks, so the next would fault every page in again: a quarter of a 1 MiB round trip.
fn expect_large_messages() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        drop(black_box(Vec::<u8>::with_capacity(16 << 20)));
    }
}

fn progress_token(params: &[u8]) -> Option<u64> {
    let mut jiter = Jiter::new(params).with_allow_inf_nan();
    enter_member(&mut jiter, b"progressToken")?;
    let start = jiter.current_index();
    jiter.next_skip().ok()?;
    request_id(jiter.slice_to_current(start).trim_ascii())
}
