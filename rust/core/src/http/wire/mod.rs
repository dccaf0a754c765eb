//! MCP's Streamable HTTP and HTTP+SSE transports. Each message is one POST, made by a task of its own.

mod exchange;
mod rejection;
mod session;
mod streams;
#[cfg(test)]
pub(super) mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::{AbortHandle, JoinSet};

use super::{Client, Error, ErrorKind};
use crate::egress::Target;
use crate::lock::Lock;
use crate::rpc::{Connection, Ending, Failure, Frame, Headers, Limits, Wire, Withdrawn};
use crate::runtime;

/// Over HTTP/1.1 each request in flight is a socket. Further ones wait, within their deadlines.
const MOST_REQUESTS: usize = 1024;
/// The same for notifications and responses, which a server can provoke without end.
const MOST_NOTICES: usize = 16;
const MOST_QUEUED_NOTICES: usize = 16_384;
/// How long the stream of a cancelled legacy request stays open.
const LAST_WORDS: Duration = Duration::from_secs(1);

const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");

pub struct Remote {
    pub client: Client,
    pub target: Target,
    /// As declared.
    pub headers: HeaderMap,
    /// Use HTTP+SSE without trying Streamable HTTP first.
    pub sse: bool,
}

/// Empty once closed, which frees the pool and ends the cycle through the connection.
pub struct HttpWire(Lock<Option<Arc<Link>>>);

impl HttpWire {
    /// Sends nothing yet: whatever is wrong with the server fails the first request.
    pub fn open(remote: Remote, limits: Limits) -> (Arc<Connection>, Arc<Self>) {
        let Remote { client, target, mut headers, sse } = remote;
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let wire = Arc::new(Self(Lock::new(None)));
        let connection = Connection::new(wire.clone(), limits);
        *wire.0.lock() = Some(Arc::new(Link {
            connection: connection.clone(),
            client: client.with_cookies(),
            target,
            sse,
            requests: Semaphore::new(MOST_REQUESTS),
            notices: Semaphore::new(MOST_NOTICES),
            state: Lock::new(State { headers, ..State::default() }),
        }));
        (connection, wire)
    }

    /// Replaces the `Authorization` header of all later requests.
    pub fn authorize(&self, value: HeaderValue) {
        let Some(link) = self.link() else { return };
        let mut state = link.state.lock();
        state.headers.insert(AUTHORIZATION, value);
        // The old token may be what stopped it.
        if state.listener.as_ref().is_some_and(AbortHandle::is_finished) && state.endpoint.is_none() {
            state.listen(link.clone().listen(None));
        }
    }

    /// How many times the server has forgotten the session. It rises before any reply of the next session.
    pub fn renewals(&self) -> u64 {
        self.link().map_or(0, |link| link.state.lock().epoch)
    }

    fn link(&self) -> Option<Arc<Link>> {
        self.0.lock().clone()
    }
}

impl Wire for HttpWire {
    fn send(&self, frame: Frame) {
        let Some(link) = self.link() else { return };
        let message = Message { id: frame.id, body: frame.body.into(), headers: frame.headers };
        let (modern, runtime) = (message.is_modern(), runtime::get());
        // Spawned under the lock, so that the task finds its own entry.
        let mut state = link.state.lock();
        if let Some(id) = message.id {
            let task = runtime.spawn(link.clone().call(id, message)).abort_handle();
            state.flights.insert(id, Flight { task, modern, sent: false });
        } else if message.method() == b"notifications/initialized" {
            let gate = state.gate.insert(Gate::default()).clone();
            state.background.spawn_on(link.clone().begin(gate), runtime.handle());
        } else {
            while state.background.try_join_next().is_some() {}
            if state.background.len() < MOST_QUEUED_NOTICES {
                let link = link.clone();
                state.background.spawn_on(async move { link.notice(&message).await }, runtime.handle());
            }
        }
    }

    fn withdraw(&self, id: u64) -> Withdrawn {
        let Some(flight) = self.link().and_then(|link| link.state.lock().flights.remove(&id)) else {
            return Withdrawn::Sent;
        };
        if !flight.sent || flight.modern {
            flight.task.abort();
            return if flight.sent { Withdrawn::Aborted } else { Withdrawn::NeverSent };
        }
        // As it stops, the server withdraws its own questions, on this call's stream.
        runtime::get().spawn(async move {
            tokio::time::sleep(LAST_WORDS).await;
            flight.task.abort();
        });
        Withdrawn::Sent
    }

    fn close(&self) {
        if let Some(link) = self.0.lock().take() {
            runtime::get().spawn(link.leave());
        }
    }
}

struct Link {
    connection: Arc<Connection>,
    client: Client,
    target: Target,
    sse: bool,
    requests: Semaphore,
    notices: Semaphore,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// What every request carries, the session's id and version included.
    headers: HeaderMap,
    flights: FxHashMap<u64, Flight>,
    /// Requests wait here while a session is being opened.
    gate: Option<Gate>,
    /// The `initialize` request, kept to open the next session.
    greeting: Option<Message>,
    /// Counts sessions, so that many 404s cause one renewal.
    epoch: u64,
    /// A 429 holds back every request, not only the one that got it.
    paused_until: Option<Instant>,
    /// Where HTTP+SSE takes its POSTs.
    endpoint: Option<Arc<Target>>,
    listener: Option<AbortHandle>,
    background: JoinSet<()>,
}

impl State {
    fn listen(&mut self, listening: impl Future<Output = ()> + Send + 'static) {
        if let Some(old) = self.listener.replace(runtime::get().spawn(listening).abort_handle()) {
            old.abort();
        }
    }
}

type Gate = Arc<SetOnce<Result<(), Failure>>>;

struct Flight {
    task: AbortHandle,
    modern: bool,
    /// The server may be running it.
    sent: bool,
}

#[derive(Clone)]
struct Message {
    id: Option<u64>,
    body: Bytes,
    headers: Option<Headers>,
}

impl Message {
    /// We wrote the body, so the method, if there is one, is the first member after `jsonrpc` and `id`.
    fn method(&self) -> &[u8] {
        let mut members = self.body[..self.body.len().min(128)].split(|byte| *byte == b',').take(3);
        let method = members.find_map(|member| member.strip_prefix(br#""method":""#)).unwrap_or_default();
        method.split(|byte| *byte == b'"').next().unwrap_or_default()
    }

    fn is_modern(&self) -> bool {
        self.headers.iter().flat_map(|all| all.iter()).any(|(name, _)| name.eq_ignore_ascii_case("mcp-method"))
    }

    /// Whether running it twice is the same as running it once.
    fn is_harmless(&self) -> bool {
        let method = self.method();
        self.id.is_none() || method.ends_with(b"/list") || method == b"initialize" || method == b"server/discover"
    }
}

fn lost(sent: bool, reason: String) -> Failure {
    Failure::Lost { sent, ending: Arc::new(Ending { reason, ..Ending::default() }) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::Refused => Self::Refused(error.message),
            ErrorKind::Unsent | ErrorKind::TurnedAway => lost(false, error.message),
            ErrorKind::Lost => lost(true, error.message),
            ErrorKind::Malformed => Self::Invalid(error.message),
        }
    }
}

/// Doubles with each attempt, up to a minute. The jitter keeps many clients from returning in step.
fn backoff(attempt: u32) -> Duration {
    let ceiling = Duration::from_millis(500 << attempt.min(7)).min(Duration::from_secs(60));
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}
