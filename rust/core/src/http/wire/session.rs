//! A legacy session: opened by `initialize`, opened again when the server forgets it, and deleted at the end.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::rejection::Rejection;
use super::{Gate, Link, Message, PROTOCOL_VERSION, SESSION_ID, lost};
use crate::egress::Target;
use crate::http::{Error, Request, Response};
use crate::rpc::{Failure, Reply, TOOLS_CHANGED};
use crate::runtime;

const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
/// Some servers hold back a stream's head until its first event.
const LISTENER_PATIENCE: Duration = Duration::from_millis(500);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

const INITIALIZED: &[u8] = br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;
/// What the host hears after a renewal: the server has lost its state, and may have been replaced by a newer one.
const RENEWED: [&str; 2] = ["ferrule/session_renewed", TOOLS_CHANGED];

impl Link {
    /// None means that the server speaks HTTP+SSE, and will answer on its stream.
    pub(super) async fn initialize(self: &Arc<Self>, id: u64, greeting: &Message) -> Result<Option<Reply>, Failure> {
        let endpoint = if self.sse {
            self.open_sse().await?
        } else {
            match self.greet(id, greeting).await? {
                Ok(reply) => return Ok(Some(reply)),
                Err(rejection) if matches!(rejection.status(), 400 | 404 | 405) => match self.open_sse().await {
                    Ok(endpoint) => endpoint,
                    Err(telling @ (Failure::Refused(_) | Failure::Http { status: 401, .. })) => return Err(telling),
                    Err(_) => return Err(self.failure(rejection)),
                },
                Err(rejection) => return Err(self.failure(rejection)),
            }
        };
        let accepted = self.post_greeting(&endpoint, greeting).await?;
        accepted.map_err(|rejection| self.failure(rejection))?.discard().await;
        Ok(None)
    }

    async fn greet(&self, id: u64, greeting: &Message) -> Result<Result<Reply, Rejection>, Failure> {
        let mut response = match self.post_greeting(&self.target, greeting).await? {
            Ok(response) => response,
            Err(rejection) => return Ok(Err(rejection)),
        };
        // At once: the server may ask something, or break the stream, before it answers.
        match response.headers.get(SESSION_ID) {
            Some(session) => self.state.lock().headers.insert(SESSION_ID, session.clone()),
            None => self.state.lock().headers.remove(SESSION_ID),
        };
        let reply = self.reply(id, &mut response, true).await?;
        tokio::spawn(response.discard());
        let mut state = self.state.lock();
        state.greeting = Some(greeting.clone());
        if let Some(version) = negotiated_version(&reply) {
            state.headers.insert(PROTOCOL_VERSION, version);
        }
        Ok(Ok(reply))
    }

    /// Sends `initialized`, which no request may overtake.
    pub(super) async fn begin(self: Arc<Self>, gate: Gate) {
        self.notice(&Message { id: None, body: Bytes::from_static(INITIALIZED), headers: None }).await;
        let (answered, listening) = oneshot::channel();
        if self.state.lock().endpoint.is_none() && self.connection.ending().is_none() {
            self.state.lock().listen(self.clone().listen(Some(answered)));
            // A server drops what it sends unasked while nobody listens, such as the first call's question.
            _ = timeout(LISTENER_PATIENCE, listening).await;
        }
        self.state.lock().gate = None;
        _ = gate.set(Ok(()));
    }

    /// Starts a new session, unless one has been started since `epoch`. No caller's cancellation can stop it.
    pub(super) fn renew_once(self: &Arc<Self>, epoch: u64) {
        let mut state = self.state.lock();
        if let Some(greeting) = state.greeting.clone().filter(|_| state.epoch == epoch && state.gate.is_none()) {
            let gate = state.gate.insert(Gate::default()).clone();
            state.background.spawn_on(self.clone().renew(greeting, gate), runtime::get().handle());
        }
    }

    async fn renew(self: Arc<Self>, greeting: Message, gate: Gate) {
        let failure = match timeout(RENEWAL_TIMEOUT, self.greet(greeting.id.unwrap_or_default(), &greeting)).await {
            Ok(Ok(Ok(_))) => {
                self.state.lock().epoch += 1;
                self.clone().begin(gate).await;
                return RENEWED.iter().for_each(|news| self.connection.announce(news));
            }
            Ok(Ok(Err(rejection))) => self.failure(rejection),
            Ok(Err(failure)) => failure,
            Err(_) => lost(false, "the server did not answer `initialize`".into()),
        };
        let failure = match failure {
            Failure::Http { status: 401 | 403, .. } | Failure::Refused(_) => failure,
            // The server is no longer the one that we met. The next call makes a whole new connection.
            _ => lost(false, "the session expired, and the server opened no new one".into()),
        };
        self.state.lock().gate = None;
        if let Failure::Lost { ending, .. } = &failure {
            self.hang_up(ending.reason.clone());
        }
        _ = gate.set(Err(failure));
    }

    /// Lets the last cancellations out, then deletes the session. A slow server is not waited for.
    pub(super) async fn leave(self: Arc<Self>) {
        let (mut background, listener, headers) = {
            let mut state = self.state.lock();
            state.flights.drain().for_each(|(_, flight)| flight.task.abort());
            (std::mem::take(&mut state.background), state.listener.take(), state.headers.clone())
        };
        let farewell = async {
            while background.join_next().await.is_some() {}
            listener.iter().for_each(|listener| listener.abort());
            if headers.contains_key(SESSION_ID) {
                _ = self.client.send(&Request::new(Method::DELETE, &self.target, headers, Bytes::new())).await;
            }
        };
        _ = timeout(FAREWELL_TIMEOUT, farewell).await;
        listener.iter().for_each(|listener| listener.abort());
        self.connection.release();
    }

    pub(super) fn failure(&self, rejection: Rejection) -> Failure {
        rejection.into_failure(&self.target, self.connection.limits.json_depth)
    }

    async fn post_greeting(&self, target: &Target, greeting: &Message) -> Result<Result<Response, Rejection>, Error> {
        let mut headers = self.state.lock().headers.clone();
        headers.remove(SESSION_ID);
        headers.remove(PROTOCOL_VERSION);
        let response = self.post_patiently(target, headers, greeting).await?;
        Ok(if response.status.is_success() { Ok(response) } else { Err(Rejection::read(response).await) })
    }
}

fn negotiated_version(reply: &Reply) -> Option<HeaderValue> {
    serde_json::from_slice::<serde_json::Value>(&reply.json).ok()?["protocolVersion"].as_str()?.parse().ok()
}
