//! One message and its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use tokio::time::{sleep_until, timeout};

use super::rejection::{Rejection, quoted};
use super::{Link, Message, SESSION_ID, backoff, lost};
use crate::egress::Target;
use crate::http::headers::mirror;
use crate::http::resend::{Setback, may_resend};
use crate::http::sse::BOM;
use crate::http::{Error, Request, Response};
use crate::rpc::envelope::{self, scan};
use crate::rpc::{Failure, Outcome, Reply};

const NOTICE_TIMEOUT: Duration = Duration::from_secs(10);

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
        if let Some(outcome) = outcome.transpose() {
            self.connection.answer(id, outcome);
        }
        if let Some(response) = rest {
            response.discard().await;
        }
        if self.connection.is_quick() && self.state.lock().flights.is_empty() {
            crate::runtime::linger();
        }
    }

    /// None means that the answer will come on the HTTP+SSE stream. `rest` receives a stream that is still open.
    async fn request(
        self: &Arc<Self>,
        id: u64,
        message: &Message,
        rest: &mut Option<Response>,
    ) -> Result<Option<Reply>, Failure> {
        let mut earlier = Vec::new();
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

            let pause = self.pause_for(&response, &earlier);
            let rejection = Box::pin(Rejection::read(response)).await;
            let unread = rejection.was_unread(id);
            let setback = match pause {
                Some(pause) => Setback::Throttled { pause, unread },
                None if in_session && rejection.disowns_session() => Setback::SessionExpired { unread },
                None => return Err(self.failure(rejection)),
            };
            // Later requests need a session even if this one may have run.
            if matches!(setback, Setback::SessionExpired { .. }) && may_resend(setback, &earlier, true) {
                self.renew_once(epoch);
            }
            if !may_resend(setback, &earlier, message.is_harmless()) {
                return Err(self.failure(rejection));
            }
            earlier.push(setback);
            if let Some(flight) = self.state.lock().flights.get_mut(&id) {
                flight.sent = false;
            }
        }
    }

    /// The pause that a 429 asks for, if a harmless request would wait it out. Every request then waits.
    fn pause_for(&self, response: &Response, earlier: &[Setback]) -> Option<Duration> {
        let pause = (response.status == StatusCode::TOO_MANY_REQUESTS)
            .then(|| response.retry_after().unwrap_or_else(|| backoff(earlier.len() as u32)))
            .filter(|&pause| may_resend(Setback::Throttled { pause, unread: false }, earlier, true))?;
        let mut state = self.state.lock();
        state.paused_until = state.paused_until.max(Some(Instant::now() + pause));
        Some(pause)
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
        let endpoint = self.state.lock().endpoint.clone();
        let headers = self.state.lock().headers.clone();
        let posting = self.post_patiently(endpoint.as_deref().unwrap_or(&self.target), headers, message);
        if let Ok(Ok(response)) = timeout(NOTICE_TIMEOUT, posting).await {
            response.discard().await;
        }
    }

    /// For harmless messages that cannot wait for [`Self::clearance`], because they are what it waits for.
    pub(super) async fn post_patiently(
        &self,
        target: &Target,
        headers: HeaderMap,
        message: &Message,
    ) -> Result<Response, Error> {
        let mut earlier = Vec::new();
        loop {
            let response = self.post(target, headers.clone(), message).await?;
            let Some(pause) = self.pause_for(&response, &earlier) else { return Ok(response) };
            earlier.push(Setback::Throttled { pause, unread: false });
            let until = self.state.lock().paused_until;
            sleep_until(until.unwrap_or_else(Instant::now).into()).await;
        }
    }

    async fn post(&self, target: &Target, mut headers: HeaderMap, message: &Message) -> Result<Response, Error> {
        mirror(message.headers.as_deref().unwrap_or_default(), &message.body, &mut headers);
        let request = Request::new(Method::POST, target, headers, message.body.clone());
        self.client.send(&Request { harmless: message.is_harmless(), ..request }).await
    }

    /// Reads a successful response as far as the answer to `id`.
    pub(super) async fn reply(&self, id: u64, response: &mut Response, resumable: bool) -> Outcome {
        if response.is_event_stream() {
            return self.streamed_reply(id, response, resumable).await;
        }
        let body = response.read().await?;
        let past_bom = || self.route(id, &body.slice_ref(body.strip_prefix(BOM)?));
        self.route(id, &body).or_else(past_bom).unwrap_or_else(|| {
            let what = if body.is_empty() { "no body".to_owned() } else { quoted(&body, &self.target) };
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
            envelope::Message::Noise => None,
            _ => {
                self.connection.receive(json);
                None
            }
        }
    }
}
