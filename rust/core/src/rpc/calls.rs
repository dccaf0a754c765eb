//! The requests that await a reply: their deadlines, and their turns where a server takes one at a time. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::{Caller, Deadline, Frame};

pub struct Call {
    pub caller: Box<dyn Caller>,
    /// When it was handed to the wire; `None` while it waits its turn.
    pub sent_at: Option<Instant>,
    pub progress: Option<Bytes>,
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Calls {
    open: FxHashMap<u64, Call>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// The call whose turn it is, and those behind it, oldest first.
    turn: Option<u64>,
    waiting: BTreeMap<u64, (Frame, Option<Duration>)>,
    /// When a call last ended. Only those with a deadline count: the host's own requests have none.
    last_used: Option<Instant>,
}

impl Calls {
    /// Returns the frame if it is to be sent now.
    pub fn insert(
        &mut self,
        frame: Frame,
        deadline: Deadline,
        in_turn: bool,
        caller: Box<dyn Caller>,
    ) -> Option<Frame> {
        let id = frame.id.expect("a request has an id");
        let now = Instant::now();
        let waits = in_turn && *self.turn.get_or_insert(id) != id;
        let (timeout, later) = match deadline {
            Deadline::Never => (None, None),
            Deadline::FromSending(timeout) if waits => (None, Some(timeout)),
            Deadline::FromNow(timeout) | Deadline::FromSending(timeout) => (Some(timeout), None),
        };
        let due = timeout.and_then(|timeout| now.checked_add(timeout));
        self.deadlines.extend(due.map(|due| (due, id)));
        self.open.insert(id, Call { caller, sent_at: (!waits).then_some(now), progress: None, due });
        if waits {
            self.waiting.insert(id, (frame, later));
            return None;
        }
        Some(frame)
    }

    /// Returns the call, and the frame whose turn has now come.
    pub fn remove(&mut self, id: u64, now: Instant) -> Option<(Call, Option<Frame>)> {
        let call = self.open.remove(&id)?;
        if let Some(due) = call.due {
            self.deadlines.remove(&(due, id));
            self.last_used = Some(now);
        }
        self.waiting.remove(&id);
        let next = self.turn.take_if(|turn| *turn == id).and_then(|_| self.next_turn());
        Some((call, next))
    }

    fn next_turn(&mut self) -> Option<Frame> {
        let (id, (frame, timeout)) = self.waiting.pop_first()?;
        let (call, now) = (self.open.get_mut(&id)?, Instant::now());
        self.turn = Some(id);
        call.sent_at = Some(now);
        if let Some(due) = timeout.and_then(|timeout| now.checked_add(timeout)) {
            call.due = Some(due);
            self.deadlines.insert((due, id));
        }
        Some(frame)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut Call> {
        self.open.get_mut(&id)
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        self.waiting.contains_key(&id)
    }

    pub fn first_deadline(&self) -> Option<(Instant, u64)> {
        self.deadlines.first().copied()
    }

    /// How long no call has been open.
    pub fn idle_time(&self) -> Duration {
        let is_busy = !self.deadlines.is_empty() || !self.waiting.is_empty();
        if is_busy { Duration::ZERO } else { self.last_used.map_or(Duration::MAX, |at| at.elapsed()) }
    }

    /// The id of the one open request, if there is exactly one.
    pub fn only(&self) -> Option<u64> {
        (self.open.len() == 1).then(|| self.open.keys().next().copied())?
    }

    pub fn into_open(self) -> impl Iterator<Item = (u64, Call)> {
        self.open.into_iter()
    }
}
