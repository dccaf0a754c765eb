//! One JSON-RPC peer. Every request ends exactly once: whoever removes it from `calls` finishes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Notify, SetOnce};

use super::calls::{Call, Calls};
use super::events::Events;
use super::{Caller, Deadline, Ending, Failure, Frame, Limits, Outcome, Wire, Withdrawn};
use crate::lock::Lock;
use crate::runtime;

pub type Listener = Box<dyn FnOnce(Option<Bytes>) + Send>;

pub struct Connection {
    pub limits: Limits,
    wire: Arc<dyn Wire>,
    next_id: AtomicU64,
    pub(super) state: Lock<State>,
    deadline_moved: Notify,
    released: SetOnce<()>,
    /// A moving average of round trips, in nanoseconds.
    latency: AtomicU64,
}

#[derive(Default)]
pub(super) struct State {
    pub calls: Calls,
    pub events: Events,
    /// Set only while there are no events.
    pub listener: Option<Listener>,
    /// The latest thing that the server sent and nobody could use. It often explains a timeout.
    pub stray: Option<String>,
    pub highest_answered: u64,
    /// The first id issued after our latest notification or response.
    pub first_id_after_notice: u64,
    /// When the timer will next look. It is woken only for an earlier deadline, so most calls never touch it.
    timer_at: Option<Instant>,
    ending: Option<Arc<Ending>>,
}

impl Connection {
    pub fn new(wire: Arc<dyn Wire>, limits: Limits) -> Arc<Self> {
        let connection = Arc::new(Self {
            limits,
            wire,
            next_id: AtomicU64::new(1),
            state: Lock::default(),
            deadline_moved: Notify::new(),
            released: SetOnce::new(),
            latency: AtomicU64::new(SLOW.as_nanos() as u64),
        });
        runtime::get().spawn(connection.clone().enforce_deadlines());
        connection
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Sends a request. Those made `in_turn` go one at a time.
    pub fn request(&self, frame: Frame, deadline: Deadline, in_turn: bool, caller: Box<dyn Caller>) {
        let mut state = self.state.lock();
        if let Some(ending) = state.ending.clone() {
            drop(state);
            return caller.finish(Err(Failure::Lost { sent: false, ending }));
        }
        let ready = state.calls.insert(frame, deadline, in_turn, caller);
        self.rearm(&mut state);
        drop(state);
        if let Some(frame) = ready {
            self.wire.send(frame);
        }
    }

    /// Sends a notification or a response.
    pub fn notify(&self, body: Vec<u8>) {
        self.state.lock().first_id_after_notice = self.next_id.load(Relaxed);
        self.wire.send(Frame { id: None, body, headers: None });
    }

    /// Ends a request, unless it has already ended.
    pub fn finish(&self, id: u64, outcome: Outcome) {
        let now = Instant::now();
        let Some((call, next)) = self.remove(id, now) else { return };
        if let Some(sent_at) = call.sent_at {
            let sample = now.duration_since(sent_at).min(SLOW).as_nanos() as u64;
            self.latency.store((self.latency.load(Relaxed) * 3 + sample) / 4, Relaxed);
        }
        if let Some(frame) = next {
            self.wire.send(frame);
        }
        call.caller.finish(outcome);
    }

    /// Drops a request's caller unanswered, and tells the server.
    pub fn cancel(&self, id: u64) {
        self.take_back(id, "cancelled by the caller");
    }

    /// Whether replies have lately taken less than [`QUICK`].
    pub fn is_quick(&self) -> bool {
        Duration::from_nanos(self.latency.load(Relaxed)) < QUICK
    }

    pub fn stray(&self) -> Option<String> {
        self.state.lock().stray.clone()
    }

    pub fn ending(&self) -> Option<Arc<Ending>> {
        self.state.lock().ending.clone()
    }

    /// Gives `listener` the server's next request or notification; `None` once the connection has ended.
    pub fn on_next_event(&self, listener: Listener) {
        let mut state = self.state.lock();
        let event = if state.ending.is_some() { None } else { state.events.pop() };
        if event.is_none() && state.ending.is_none() {
            state.listener = Some(listener);
            return;
        }
        drop(state);
        listener(event);
    }

    /// Fails every open request, and all later ones. The first ending stands.
    pub fn end(&self, ending: Ending) {
        let (calls, ending) = {
            let mut state = self.state.lock();
            (std::mem::take(&mut state.calls), state.ending.get_or_insert_with(|| Arc::new(ending)).clone())
        };
        for (id, call) in calls.into_open() {
            let sent = call.sent_at.is_some() && self.wire.withdraw(id) != Withdrawn::NeverSent;
            call.caller.finish(Err(Failure::Lost { sent, ending: ending.clone() }));
        }
        let listener = self.state.lock().listener.take();
        if let Some(listener) = listener {
            listener(None);
        }
        self.deadline_moved.notify_one();
    }

    /// Ends the connection and starts to shut its transport down.
    pub fn close(&self) {
        self.end(Ending { reason: "the connection was closed".into(), ..Ending::default() });
        self.wire.close();
    }

    /// Closes it if no call has been open for `idle`. Returns the time still to wait, which is zero if it has closed.
    pub fn close_if_idle(&self, idle: Duration) -> Duration {
        let mut state = self.state.lock();
        let left = idle.saturating_sub(state.calls.idle_time());
        if left.is_zero() {
            // Under the same lock, so that a call made at this instant is turned away unsent.
            state.ending.get_or_insert_with(|| Arc::new(Ending { reason: "it was idle".into(), ..Ending::default() }));
            drop(state);
            self.close();
        }
        left
    }

    /// The transport's word that its process or sockets are gone.
    pub fn release(&self) {
        _ = self.released.set(());
    }

    pub async fn released(&self) {
        self.released.wait().await;
    }

    fn remove(&self, id: u64, now: Instant) -> Option<(Call, Option<Frame>)> {
        let mut state = self.state.lock();
        let removed = state.calls.remove(id, now)?;
        if removed.1.is_some() {
            self.rearm(&mut state);
        }
        Some(removed)
    }

    /// Returns the call, and whether the server may have seen it.
    fn take_back(&self, id: u64, reason: &str) -> Option<(Call, bool)> {
        let (call, next) = self.remove(id, Instant::now())?;
        let withdrawn = if call.sent_at.is_some() { self.wire.withdraw(id) } else { Withdrawn::NeverSent };
        if withdrawn == Withdrawn::Sent {
            let params = format!(r#"{{"requestId":{id},"reason":"{reason}"}}"#);
            self.notify(format!(r#"{{"jsonrpc":"2.0","method":"notifications/cancelled","params":{params}}}"#).into());
        }
        if let Some(frame) = next {
            self.wire.send(frame);
        }
        Some((call, withdrawn != Withdrawn::NeverSent))
    }

    fn rearm(&self, state: &mut State) {
        if let Some((first, _)) = state.calls.first_deadline()
            && state.timer_at.is_none_or(|at| first < at)
        {
            state.timer_at = Some(first);
            self.deadline_moved.notify_one();
        }
    }

    async fn enforce_deadlines(self: Arc<Self>) {
        loop {
            let (first, wake_at) = {
                let mut state = self.state.lock();
                if state.ending.is_some() {
                    return;
                }
                let first = state.calls.first_deadline();
                // Keep a wake-up that is still ahead, even if its call has ended: the next call then needs none.
                state.timer_at = state.timer_at.filter(|&at| at > Instant::now()).or(first.map(|(due, _)| due));
                (first, state.timer_at)
            };
            match (first, wake_at) {
                (Some((due, id)), _) if due <= Instant::now() => self.expire(id),
                (_, Some(at)) => _ = tokio::time::timeout_at(at.into(), self.deadline_moved.notified()).await,
                (_, None) => self.deadline_moved.notified().await,
            }
        }
    }

    fn expire(&self, id: u64) {
        if let Some((call, sent)) = self.take_back(id, "timed out") {
            call.caller.finish(Err(Failure::TimedOut { sent, progress: call.progress, stray: self.stray() }));
        }
    }
}

/// Waking an idle core takes longer than so quick a server does, so it pays to watch for its reply instead.
pub const QUICK: Duration = Duration::from_micros(150);
/// Round trips count as this at most, so that one slow call is soon forgotten.
const SLOW: Duration = Duration::from_millis(1);
