//! The load generator: ordinary requests on ordinary connections, each sent from the completion of the one before.

mod engine;
mod mix;
mod tally;

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

pub use self::engine::Totals;
use self::engine::{Engine, Ticket};
pub use self::tally::{Latencies, Tally};
use crate::lock::Lock;
use crate::rpc::{Caller, Connection, Deadline, Outcome, Template};

/// Servers are numbered group by group: a group is the copies of one declaration.
pub struct Plan {
    pub groups: usize,
    pub copies: usize,
    pub entries: Vec<Entry>,
    /// The most calls in flight, over all servers.
    pub concurrency: usize,
    /// Calls that fall due each second. Without it the loop is closed: a call is due when another ends.
    pub rate: Option<f64>,
    pub duration: Duration,
}

/// One kind of call in the mix.
pub struct Entry {
    pub group: usize,
    pub weight: u32,
    /// A JSON object.
    pub arguments: Vec<u8>,
    pub timeout: Duration,
}

/// The way to one running server.
pub struct Route {
    pub connection: Arc<Connection>,
    /// For each entry of the server's group: its index in the plan, and its template.
    pub templates: Vec<(usize, Arc<Template>)>,
    pub in_turn: bool,
}

pub struct Load {
    plan: Arc<Plan>,
    engine: Lock<Engine>,
    pacer: OnceLock<Thread>,
    finished: SetOnce<()>,
}

impl Load {
    pub fn new(plan: Plan) -> Arc<Self> {
        let plan = Arc::new(plan);
        let engine = Lock::new(Engine::new(plan.clone()));
        Arc::new(Self { plan, engine, pacer: OnceLock::new(), finished: SetOnce::new() })
    }

    /// Puts a server to use: before the start, or again after a restart.
    pub fn attach(&self, server: usize, route: Route) {
        self.engine.lock().attach(server, route);
        self.wake_pacer();
    }

    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let load = self.clone();
        // A thread of its own sleeps to within about 0.1 ms; the runtime's timers round up to the next millisecond.
        thread::Builder::new().name("ferrule-load".into()).spawn(move || load.pace()).map(drop)
    }

    /// Freezes the figures, and cancels the calls in flight.
    pub fn stop(&self) {
        let open = self.engine.lock().stop(Instant::now());
        for (route, id) in open {
            route.connection.cancel(id);
        }
        self.wake_pacer();
    }

    /// The time is up and every call has ended, or the run was stopped.
    pub async fn finished(&self) {
        self.finished.wait().await;
    }

    /// What has happened since this was last asked.
    pub fn take_interval(&self) -> Tally {
        self.engine.lock().take_interval()
    }

    pub fn in_flight(&self) -> usize {
        self.engine.lock().in_flight()
    }

    pub fn totals<T>(&self, read: impl FnOnce(&Totals) -> T) -> T {
        read(&self.engine.lock().totals)
    }

    /// Sends the calls that no completion does: the first ones, those due by the clock, and those after a failure.
    fn pace(self: Arc<Self>) {
        _ = self.pacer.set(thread::current());
        self.engine.lock().start(Instant::now());
        loop {
            let (mut engine, now) = (self.engine.lock(), Instant::now());
            if let Some(ticket) = engine.next(now) {
                drop(engine);
                self.send(ticket);
            } else if let Some(pause) = engine.pause(now) {
                drop(engine);
                thread::park_timeout(pause);
            } else {
                break;
            }
        }
        _ = self.finished.set(());
    }

    fn send(self: &Arc<Self>, ticket: Ticket) {
        let (entry, route) = (&self.plan.entries[ticket.entry], ticket.route.clone());
        let (_, template) = route.templates.iter().find(|(index, _)| *index == ticket.entry).expect("routes are whole");
        let Ok(frame) = template.call(ticket.id, |body| {
            body.extend_from_slice(&entry.arguments);
            Ok::<_, std::convert::Infallible>(())
        });
        let caller = Box::new(Flight { load: self.clone(), ticket });
        route.connection.request(frame, Deadline::FromNow(entry.timeout), route.in_turn, caller);
    }

    fn wake_pacer(&self) {
        self.pacer.get().inspect(|pacer| pacer.unpark());
    }
}

struct Flight {
    load: Arc<Load>,
    ticket: Ticket,
}

impl Caller for Flight {
    fn finish(self: Box<Self>, outcome: Outcome) {
        let (load, now, replied) = (&self.load, Instant::now(), outcome.is_ok());
        let mut engine = load.engine.lock();
        engine.record(&self.ticket, outcome, now);
        // A failure can arrive from inside `request`, where sending again would recurse.
        let next = if replied { engine.next(now) } else { None };
        let wake = !replied || engine.needs_pacer(now);
        drop(engine);
        if let Some(ticket) = next {
            load.send(ticket);
        }
        if wake {
            load.wake_pacer();
        }
    }
}
