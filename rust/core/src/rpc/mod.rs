//! JSON-RPC, written once for every transport: ids, deadlines, cancellation and the routing of replies.

mod calls;
mod connection;
pub mod envelope;
mod events;
mod inbound;
mod repair;
pub mod skim;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use connection::{Connection, QUICK};
pub(crate) use inbound::TOOLS_CHANGED;
pub use repair::repair;
pub use template::Template;

pub type Headers = Arc<[(String, String)]>;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub message_bytes: usize,
    pub json_depth: usize,
}

/// One outgoing message.
#[derive(Debug)]
pub struct Frame {
    /// Set for a request; notifications and responses have none.
    pub id: Option<u64>,
    pub body: Vec<u8>,
    /// Sent beside the body by transports that have headers.
    pub headers: Option<Headers>,
}

/// What became of a request that is no longer wanted.
#[derive(Debug, PartialEq, Eq)]
pub enum Withdrawn {
    NeverSent,
    /// The server may be working on it, and must be told.
    Sent,
    /// The server may have worked on it; taking it back was notice enough.
    Aborted,
}

/// A transport. What it receives goes to [`Connection::receive`].
pub trait Wire: Send + Sync {
    /// Never blocks.
    fn send(&self, frame: Frame);
    fn withdraw(&self, id: u64) -> Withdrawn;
    /// Starts an orderly shutdown, and calls [`Connection::release`] once nothing is left of it.
    fn close(&self);
}

/// Whoever waits for a request's outcome. No lock is held while it is called.
pub trait Caller: Send {
    fn finish(self: Box<Self>, outcome: Outcome);
    /// Receives the params of each progress notification. A lock is held here: it must only queue them.
    fn progress(&self, _params: &Bytes) {}
}

#[derive(Debug, Clone, Copy)]
pub enum Deadline {
    Never,
    /// Counted from now, so it covers a wait behind other calls.
    FromNow(Duration),
    FromSending(Duration),
}

pub type Outcome = Result<Reply, Failure>;

/// A `result`: valid JSON, not yet converted.
#[derive(Debug, Clone, PartialEq)]
pub struct Reply {
    pub json: Bytes,
    pub is_error: bool,
    /// False when `resultType` asks for more, or is unknown.
    pub complete: bool,
    /// How long it stays fresh; NaN unless it says.
    pub ttl_ms: f64,
    /// Its lone text, where that has already been decoded.
    pub text: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Failure {
    /// The server's `error` member.
    Rpc(Bytes),
    /// The reply was malformed or past a limit.
    Invalid(String),
    /// The egress guard said no.
    Refused(String),
    /// A status that is no success, with no JSON-RPC error to speak for it. `challenge` is `WWW-Authenticate`.
    Http {
        status: u16,
        challenge: String,
        /// The header that a 401 or 403 turned down, which may since have been replaced.
        authorization: Option<http::HeaderValue>,
        reason: String,
    },
    TimedOut {
        sent: bool,
        progress: Option<Bytes>,
        stray: Option<String>,
    },
    Lost {
        sent: bool,
        ending: Arc<Ending>,
    },
}

/// Why a connection ended.
#[derive(Debug, Default)]
pub struct Ending {
    pub reason: String,
    /// The exit code, or minus the signal.
    pub exit_status: Option<i32>,
    pub stderr: String,
}

/// The same cases on every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
