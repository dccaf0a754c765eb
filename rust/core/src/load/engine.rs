//! Which call goes next, when and where, and what became of each. It does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::mix::{Mix, Pool};
use super::tally::{Latencies, Tally, UNAUTHORIZED, error_kind};
use super::{Plan, Route};
use crate::rpc::{Failure, Outcome};

/// How long past the end a call that fell due in time may still be sent. Without it a last stall would go unseen.
const GRACE: Duration = Duration::from_secs(2);
/// Past this many histograms each keeps two digits, in about 20 KiB, rather than three in about 150.
const MOST_FINE_HISTOGRAMS: usize = 64;

pub struct Totals {
    pub overall: Tally,
    pub servers: Vec<Tally>,
    pub entries: Vec<Tally>,
    /// The first failure of each kind, for each entry; but the latest 401, which says what token was refused.
    pub examples: BTreeMap<(usize, &'static str), Outcome>,
    /// How late calls were sent although there was room for them: the generator's own share of their latency.
    pub lag: Latencies,
    /// Calls that fell due while the most allowed were in flight.
    pub held: u64,
    /// Calls that fell due and never found room.
    pub unsent: u64,
    /// Calls in flight when the run was stopped.
    pub unfinished: u64,
    /// The time that throughput is counted over: the duration, or until the last success if that came later.
    pub elapsed: Duration,
}

pub struct Ticket {
    pub entry: usize,
    pub route: Arc<Route>,
    pub id: u64,
    server: usize,
    due: Instant,
}

#[derive(Default)]
struct Server {
    route: Option<Arc<Route>>,
    open: FxHashSet<u64>,
}

pub struct Engine {
    pub totals: Totals,
    /// Since it was last taken.
    interval: Tally,
    plan: Arc<Plan>,
    mix: Mix,
    pools: Vec<Pool>,
    servers: Vec<Server>,
    attached: usize,
    in_flight: usize,
    /// How many calls of the open loop's schedule have been dealt with.
    scheduled: u64,
    started: Instant,
    /// When a call last ended with no room left for another.
    full_until: Instant,
    /// The pacer sleeps for want of room, and not until the next call is due.
    pacer_waits: bool,
    stopped: bool,
}

impl Engine {
    pub fn new(plan: Arc<Plan>) -> Self {
        let (servers, now) = (plan.groups * plan.copies, Instant::now());
        let tallies = |count| vec![Tally::new(if count > MOST_FINE_HISTOGRAMS { 2 } else { 3 }); count];
        Self {
            totals: Totals {
                overall: Tally::new(3),
                servers: tallies(servers),
                entries: tallies(plan.entries.len()),
                examples: BTreeMap::new(),
                lag: Latencies::new(2),
                held: 0,
                unsent: 0,
                unfinished: 0,
                elapsed: Duration::ZERO,
            },
            interval: Tally::new(2),
            mix: Mix::new(plan.entries.iter().map(|entry| entry.weight)),
            pools: (0..plan.groups).map(|_| Pool::new(plan.copies)).collect(),
            servers: (0..servers).map(|_| Server::default()).collect(),
            attached: 0,
            in_flight: 0,
            scheduled: 0,
            started: now,
            full_until: now,
            pacer_waits: false,
            stopped: false,
            plan,
        }
    }

    pub fn start(&mut self, now: Instant) {
        self.started = now;
    }

    pub fn attach(&mut self, server: usize, route: Route) {
        self.detach(server);
        if !route.templates.is_empty() {
            self.servers[server].route = Some(Arc::new(route));
            self.attached += 1;
            self.place(server);
        }
    }

    /// The call to send now, if one is due and there is room for it.
    pub fn next(&mut self, now: Instant) -> Option<Ticket> {
        while self.in_flight < self.plan.concurrency {
            let due = self.next_due(now).filter(|&due| due <= now)?;
            let entry = self.mix.pick();
            let group = self.plan.entries[entry].group;
            self.scheduled += 1;
            match self.pools[group].least_busy() {
                Some(copy) => return Some(self.issue(entry, group * self.plan.copies + copy, due, now)),
                // An open loop's callers do not wait for a restart.
                None if self.plan.rate.is_some() => {
                    let server = group * self.plan.copies + self.scheduled as usize % self.plan.copies;
                    self.count(entry, server, Err("down"));
                }
                None => {}
            }
        }
        None
    }

    pub fn record(&mut self, ticket: &Ticket, outcome: Outcome, now: Instant) {
        if self.stopped {
            return;
        }
        if self.in_flight == self.plan.concurrency {
            self.full_until = now;
        }
        self.in_flight -= 1;
        let server = &mut self.servers[ticket.server];
        if server.route.as_ref().is_some_and(|route| Arc::ptr_eq(route, &ticket.route)) {
            server.open.remove(&ticket.id);
            // Over HTTP a lost call leaves the connection usable.
            if matches!(outcome, Err(Failure::Lost { .. })) && ticket.route.connection.ending().is_some() {
                self.detach(ticket.server);
            } else {
                self.place(ticket.server);
            }
        }
        if let Some(kind) = error_kind(&outcome) {
            if kind == UNAUTHORIZED {
                self.totals.examples.remove(&(ticket.entry, kind));
            }
            self.totals.examples.entry((ticket.entry, kind)).or_insert(outcome);
            self.count(ticket.entry, ticket.server, Err(kind));
        } else {
            self.totals.elapsed = now - self.started;
            self.count(ticket.entry, ticket.server, Ok(now - ticket.due));
        }
    }

    /// Whether the pacer must wake early: to finish, or because there is room again.
    pub fn needs_pacer(&mut self, now: Instant) -> bool {
        let has_room = self.in_flight < self.plan.concurrency;
        has_room && (std::mem::take(&mut self.pacer_waits) || self.in_flight == 0 && self.next_due(now).is_none())
    }

    /// How long the pacer may sleep; `None` once the run is over.
    pub fn pause(&mut self, now: Instant) -> Option<Duration> {
        let due = self.next_due(now);
        let left = self.plan.duration.saturating_sub(now - self.started);
        if self.stopped || left.is_zero() && due.is_none() && self.in_flight == 0 {
            self.stop(now);
            return None;
        }
        self.pacer_waits = due.is_some() && self.in_flight == self.plan.concurrency;
        Some(match due {
            Some(due) if !self.pacer_waits => due - now,
            _ if left.is_zero() => GRACE,
            _ => left,
        })
    }

    /// Returns the calls to cancel, newest first, so that cancelling one does not give the next its turn.
    pub fn stop(&mut self, now: Instant) -> Vec<(Arc<Route>, u64)> {
        if std::mem::replace(&mut self.stopped, true) {
            return Vec::new();
        }
        let ran = self.plan.duration.min(now - self.started);
        self.totals.elapsed = self.totals.elapsed.max(ran);
        self.totals.unfinished = self.in_flight as u64;
        if self.in_flight == self.plan.concurrency || ran == self.plan.duration {
            let fell_due = (self.plan.rate.unwrap_or(0.0) * ran.as_secs_f64()) as u64;
            self.totals.unsent = fell_due.saturating_sub(self.scheduled);
        }
        let mut open = Vec::new();
        for server in &mut self.servers {
            if let Some(route) = server.route.take() {
                open.extend(server.open.drain().map(|id| (route.clone(), id)));
            }
        }
        open.sort_unstable_by_key(|(_, id)| std::cmp::Reverse(*id));
        open
    }

    pub fn take_interval(&mut self) -> Tally {
        std::mem::replace(&mut self.interval, Tally::new(2))
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    fn next_due(&self, now: Instant) -> Option<Instant> {
        let (elapsed, duration) = (now - self.started, self.plan.duration);
        match self.plan.rate {
            _ if self.stopped => None,
            None => (elapsed < duration && self.attached > 0).then_some(now),
            Some(rate) => {
                let offset = Duration::try_from_secs_f64(self.scheduled as f64 / rate).ok()?;
                (offset < duration && elapsed < duration + GRACE).then(|| self.started + offset)
            }
        }
    }

    fn issue(&mut self, entry: usize, server: usize, due: Instant, now: Instant) -> Ticket {
        if self.plan.rate.is_some() {
            self.totals.held += u64::from(due < self.full_until);
            self.totals.lag.record(now - due.max(self.full_until));
        }
        let route = self.servers[server].route.clone().expect("a pool holds only attached servers");
        let id = route.connection.next_id();
        self.servers[server].open.insert(id);
        self.in_flight += 1;
        self.place(server);
        Ticket { entry, route, id, server, due }
    }

    fn count(&mut self, entry: usize, server: usize, result: Result<Duration, &'static str>) {
        let Totals { overall, servers, entries, .. } = &mut self.totals;
        for tally in [overall, &mut servers[server], &mut entries[entry], &mut self.interval] {
            tally.record(result);
        }
    }

    fn place(&mut self, server: usize) {
        let copies = self.plan.copies;
        self.pools[server / copies].place(server % copies, self.servers[server].open.len());
    }

    fn detach(&mut self, server: usize) {
        if std::mem::take(&mut self.servers[server]).route.is_some() {
            self.attached -= 1;
            self.pools[server / self.plan.copies].remove(server % self.plan.copies);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Entry;
    use crate::rpc::{Connection, Frame, Limits, Reply, Template, Wire, Withdrawn};

    struct Nowhere;

    impl Wire for Nowhere {
        fn send(&self, _: Frame) {}
        fn withdraw(&self, _: u64) -> Withdrawn {
            Withdrawn::Sent
        }
        fn close(&self) {}
    }

    /// Five seconds, one call in flight, against a server that takes 1 ms and answers nothing from 4 s to `back_at`.
    fn run_with_stall(rate: Option<f64>, back_at: Duration) -> Totals {
        let entry = Entry { group: 0, weight: 1, arguments: b"{}".into(), timeout: GRACE };
        let duration = Duration::from_secs(5);
        let mut engine =
            Engine::new(Arc::new(Plan { groups: 1, copies: 1, entries: vec![entry], concurrency: 1, rate, duration }));
        let connection = Connection::new(Arc::new(Nowhere), Limits { message_bytes: 100, json_depth: 10 });
        let templates = vec![(0, Arc::new(Template::new("m", b"{}", b"{}", None)))];
        engine.attach(0, Route { connection, templates, in_turn: false });
        let start = Instant::now();
        engine.start(start);
        let mut now = start;
        loop {
            if let Some(ticket) = engine.next(now) {
                let stalled = now - start >= Duration::from_secs(4);
                now = if stalled { now.max(start + back_at) } else { now } + Duration::from_millis(1);
                engine.record(
                    &ticket,
                    Ok(Reply { json: "{}".into(), is_error: false, complete: true, ttl_ms: 0.0, text: None }),
                    now,
                );
            } else if let Some(pause) = engine.pause(now) {
                now += pause;
            } else {
                return engine.totals;
            }
        }
    }

    #[test]
    fn a_stall_hides_from_a_closed_loop_and_shows_in_an_open_one() {
        let closed = run_with_stall(None, Duration::from_secs(5)).overall.latencies;
        assert_eq!((closed.count(), closed.quantile(0.99).as_millis(), closed.max().as_millis()), (4001, 1, 1001));
        let open = run_with_stall(Some(100.0), Duration::from_secs(5));
        assert_eq!((open.overall.latencies.count(), open.held, open.unsent), (500, 99, 0));
        assert_eq!(open.overall.latencies.quantile(0.99).as_millis(), 956);
        assert_eq!((open.lag.max(), open.elapsed), (Duration::ZERO, Duration::from_millis(5100)));
    }

    #[test]
    fn calls_that_never_find_room_are_counted() {
        let totals = run_with_stall(Some(100.0), Duration::from_secs(60));
        assert_eq!((totals.overall.latencies.count(), totals.unsent), (401, 99));
    }
}
