//! Waiting for a reply on the calling thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ferrule_core::lock::Lock;
use ferrule_core::rpc::{Caller, Connection, Outcome, QUICK};
use pyo3::prelude::*;

const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

static WAITING_THREADS: AtomicUsize = AtomicUsize::new(0);

/// How long a lone call should watch for its reply; `None` unless this server has lately been quick.
pub fn patience(connection: &Connection) -> Option<Duration> {
    connection.is_quick().then_some(QUICK)
}

pub fn spin_until(flag: &AtomicBool, patience: Duration) {
    let start = Instant::now();
    while !flag.load(Relaxed) && start.elapsed() < patience {
        // The server or the runtime may need this very core.
        thread::yield_now();
    }
}

pub struct Slot {
    outcome: Lock<Option<Outcome>>,
    filled: AtomicBool,
    waiter: Thread,
}

struct Filler(Arc<Slot>);

impl Caller for Filler {
    fn finish(self: Box<Self>, outcome: Outcome) {
        *self.0.outcome.lock() = Some(outcome);
        self.0.filled.store(true, Relaxed);
        self.0.waiter.unpark();
    }
}

impl Slot {
    pub fn new() -> (Arc<Self>, Box<dyn Caller>) {
        let slot =
            Arc::new(Self { outcome: Lock::new(None), filled: AtomicBool::new(false), waiter: thread::current() });
        (slot.clone(), Box::new(Filler(slot)))
    }

    /// Fails if a signal handler raises, as Ctrl-C's does.
    pub fn wait(&self, py: Python<'_>, mut patience: Option<Duration>) -> PyResult<Outcome> {
        ferrule_core::stdio::gather::end();
        loop {
            let outcome = py.detach(|| {
                let alone = WAITING_THREADS.fetch_add(1, Relaxed) == 0;
                if let Some(patience) = patience.take().filter(|_| alone) {
                    spin_until(&self.filled, patience);
                }
                if !self.filled.load(Relaxed) {
                    thread::park_timeout(SIGNAL_CHECKS);
                }
                WAITING_THREADS.fetch_sub(1, Relaxed);
                self.outcome.lock().take()
            });
            match outcome {
                Some(outcome) => return Ok(outcome),
                None => py.check_signals()?,
            }
        }
    }
}
