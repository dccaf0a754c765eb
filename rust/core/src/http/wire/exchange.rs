//! One message and its answer. A request is sent again only when the server has said that it did not run it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::time::{sleep_until, timeout};

use super::{Link, Message, SESSION_ID, backoff, lost};
use crate::egress::Target;
use crate::http::headers::mirror;
use crate::http::{Error, Request, Response, joined};
use crate::rpc::envelope::{self, scan};
use crate::rpc::{Failure, Outcome, Reply};
use crate::secrets::excerpt;

const MOST_THROTTLES: u32 = 5;
/// A longer `Retry-After` is reported instead of waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const NOTICE_TIMEOUT: Duration = Duration::from_secs(10);
const EXCERPT_BYTES: usize = 200;

/// A response with a status that is no success, read to its end.
pub struct Rejection {
    pub status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
    retry_after: Option<Duration>,
    authorization: Option<HeaderValue>,
}

impl Rejection {
    pub async fn read(mut response: Response) -> Self {
        let body = if response.is_event_stream() { Bytes::new() } else { response.read().await.unwrap_or_default() };
        let retry_after = response.retry_after();
        Self {
            status: response.status,
            headers: response.headers,
            body,
            retry_after,
            authorization: response.authorization,
        }
    }

    /// The specification says 404. Servers built from the TypeScript SDK's examples say 400.
    fn disowns_session(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
            || self.status == StatusCode::BAD_REQUEST
                && memchr::memmem::find(&self.body.to_ascii_lowercase(), b"valid session").is_some()
    }

    pub fn into_failure(self, max_depth: usize) -> Failure {
        let about_the_request = !matches!(self.status.as_u16(), 401 | 403 | 429);
        if let envelope::Message::Response { outcome: Err(error @ Failure::Rpc(_)), .. } = scan(&self.body, max_depth)
            && about_the_request
        {
            return error;
        }
        let mut reason = format!("the server answered HTTP {}", self.status);
        if let Some(wait) = self.retry_after {
            reason += &format!(" (retry after {} s)", wait.as_secs());
        }
        // An HTML error page says nothing more, and often quotes the path.
        if self.body.trim_ascii().first().is_some_and(|first| *first != b'<') {
            reason += &format!(": {}", excerpt(self.body.trim_ascii(), EXCERPT_BYTES));
        }
        let challenge = joined(&self.headers, &WWW_AUTHENTICATE).into_owned();
        Failure::Http { status: self.status.as_u16(), challenge, authorization: self.authorization, reason }
    }
}

impl Link {
    pub(super) async fn call(self: Arc<Self>, id: u64, message: Message) {
        let _permit = self.requests.acquire().await;
        let mut rest = None;
        let outcome = if message.method() == b"initialize" {
            Box::pin(self.initialize(id, &message)).await
        } else {
            self.request(id, &message, &mut rest).await
        };
        self.state.lock().flights.remove(&id);
        match outcome {
            Ok(None) => {}
            Ok(Some(reply)) => self.connection.answer(id, Ok(reply)),
            Err(failure) => self.connection.answer(id, Err(failure)),
        }
        if let Some(response) = rest {
            response.discard().await;
        }
    }

    /// None means that the answer will come on the HTTP+SSE stream. `rest` receives a stream that is still open.
    async fn request(
        self: &Arc<Self>,
        id: u64,
        message: &Message,
        rest: &mut Option<Response>,
    ) -> Result<Option<Reply>, Failure> {
        let (mut renewed, mut throttles) = (false, 0);
        loop {
            self.clearance().await?;
            let (headers, endpoint, epoch) = {
                let mut state = self.state.lock();
                // Without its entry the call was withdrawn, and its caller told that it never left.
                state.flights.get_mut(&id).ok_or_else(|| lost(false, String::new()))?.sent = true;
                (state.headers.clone(), state.endpoint.clone(), state.epoch)
            };
            let in_session = headers.contains_key(SESSION_ID);
            let response = self.post(endpoint.as_deref().unwrap_or(&self.target), headers, message).await?;
            if response.status.is_success() {
                let response = rest.insert(response);
                return match endpoint {
                    Some(_) => Ok(None),
                    None => self.reply(id, response, !message.is_modern()).await.map(Some),
                };
            }

            let rejection = Box::pin(Rejection::read(response)).await;
            let pause = rejection.retry_after.unwrap_or_else(|| backoff(throttles));
            let mut state = self.state.lock();
            if rejection.status == StatusCode::TOO_MANY_REQUESTS && throttles < MOST_THROTTLES && pause <= LONGEST_PAUSE
            {
                throttles += 1;
                state.paused_until = state.paused_until.max(Some(Instant::now() + pause));
            } else if in_session && !renewed && rejection.disowns_session() {
                renewed = true;
                self.renew_once(&mut state, epoch);
            } else {
                drop(state);
                return Err(rejection.into_failure(self.connection.limits.json_depth));
            }
            if let Some(flight) = state.flights.get_mut(&id) {
                flight.sent = false;
            }
        }
    }

    /// Waits out a pause and the opening of a session.
    async fn clearance(&self) -> Result<(), Failure> {
        loop {
            let (gate, pause) = {
                let mut state = self.state.lock();
                state.paused_until.take_if(|until| *until <= Instant::now());
                (state.gate.clone(), state.paused_until)
            };
            match (gate, pause) {
                (Some(gate), _) => gate.wait().await.clone()?,
                (None, Some(until)) => sleep_until(until.into()).await,
                (None, None) => return Ok(()),
            }
        }
    }

    /// Sends a notification or a response. Nobody waits for it, and whatever is wrong, the next request will find.
    pub(super) async fn notice(&self, message: &Message) {
        let _permit = self.notices.acquire().await;
        let (headers, endpoint) = {
            let state = self.state.lock();
            (state.headers.clone(), state.endpoint.clone())
        };
        let posting = self.post(endpoint.as_deref().unwrap_or(&self.target), headers, message);
        if let Ok(Ok(response)) = timeout(NOTICE_TIMEOUT, posting).await {
            response.discard().await;
        }
    }

    pub(super) async fn post(
        &self,
        target: &Target,
        mut headers: HeaderMap,
        message: &Message,
    ) -> Result<Response, Error> {
        mirror(message.headers.as_deref().unwrap_or_default(), &message.body, &mut headers);
        let request = Request::new(Method::POST, target, headers, message.body.clone());
        self.client.send(&Request { replayable: message.is_harmless(), ..request }).await
    }

    /// Reads a successful response as far as the answer to `id`.
    pub(super) async fn reply(&self, id: u64, response: &mut Response, resumable: bool) -> Outcome {
        if response.is_event_stream() {
            return self.streamed_reply(id, response, resumable).await;
        }
        let body = response.read().await?;
        self.route(id, &body).unwrap_or_else(|| {
            let what = if body.is_empty() { "no body".to_owned() } else { excerpt(&body, EXCERPT_BYTES) };
            Err(Failure::Invalid(format!("the server answered HTTP {} but not the request: {what}", response.status)))
        })
    }

    /// Returns the message if it answers `id`, and passes anything else on.
    pub(super) fn route(&self, id: u64, json: &Bytes) -> Option<Outcome> {
        match scan(json, self.connection.limits.json_depth) {
            envelope::Message::Response { id: Some(answered), outcome } if answered == id => Some(outcome),
            // An error without an id belongs to the POST that it came back on.
            envelope::Message::Response { id: None, outcome: Err(failure) } => Some(Err(failure)),
            envelope::Message::Batch(all) => all.iter().fold(None, |found, json| found.or(self.route(id, json))),
            _ => {
                self.connection.receive(json);
                None
            }
        }
    }
}
