//! When a reply may leave: after a fixed delay, and never during a stall.

use std::time::{Duration, Instant};

pub struct Pace {
    delay: Duration,
    stall: Duration,
    period: Duration,
    started: Instant,
}

impl Pace {
    pub fn new(delay: Duration, stall: Duration, period: Duration) -> Result<Self, &'static str> {
        if stall >= period {
            return Err("--stall-ms must be less than --stall-every-ms");
        }
        Ok(Self { delay, stall, period, started: Instant::now() })
    }

    /// When to answer a call that arrives now; `None` means at once. A later call is never due earlier.
    pub fn due(&self) -> Option<Instant> {
        if self.delay.is_zero() && self.stall.is_zero() {
            return None;
        }
        let now = Instant::now();
        let ready = now + self.delay;
        let into_period = (ready - self.started).as_nanos() % self.period.as_nanos();
        let left = self.period - Duration::from_nanos(into_period as u64);
        let due = if left <= self.stall { ready + left } else { ready };
        (due > now).then_some(due)
    }
}
