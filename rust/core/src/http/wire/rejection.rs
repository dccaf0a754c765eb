//! What a server's refusal means.

use bytes::Bytes;
use http::header::WWW_AUTHENTICATE;

use crate::egress::Target;
use crate::http::{Response, joined, sse::BOM};
use crate::rpc::Failure;
use crate::rpc::envelope::{self, scan};
use crate::rpc::skim::Skim;
use crate::secrets::excerpt;

const EXCERPT_BYTES: usize = 200;
/// A path or query shorter than this, such as `/mcp`, is no secret.
const SHORTEST_SECRET: usize = 8;
/// All the words in which the SDKs say that they do not know a session, and those of the JSON around them.
const STOCK_WORDS: &str = "bad request not found no such valid invalid unknown missing expired terminated or has been is the \
    for mcp session sessionid id provided transport unauthorized jsonrpc error code message data detail server null";

/// A response with a status that is no success, read to its end.
pub struct Rejection {
    response: Response,
    body: Bytes,
    /// False if the body was a stream, or broke off.
    is_whole: bool,
}

impl Rejection {
    pub async fn read(mut response: Response) -> Self {
        let body = if response.is_event_stream() { None } else { response.read().await.ok() };
        Self { response, is_whole: body.is_some(), body: body.unwrap_or_default() }
    }

    pub fn status(&self) -> u16 {
        self.response.status.as_u16()
    }

    /// The specification says 404. Servers built from the TypeScript SDK's examples say 400.
    pub fn disowns_session(&self) -> bool {
        let is_about_it = || self.says("valid session id") || self.says("session") && self.is_stock_refusal();
        self.status() == 404 || self.status() == 400 && is_about_it()
    }

    /// Whether the request was turned away before anything could act on it. An error that bears its id may be the
    /// tool's own, and so may a 404 that is about something other than the session.
    pub fn was_unread(&self, id: u64) -> bool {
        self.is_whole
            && Skim::of(self.body.strip_prefix(BOM).unwrap_or(&self.body)).reply_to() != Some(id)
            && (self.status() == 429 || self.is_stock_refusal())
    }

    /// "Checkout session not found" is no such thing.
    fn is_stock_refusal(&self) -> bool {
        let body = String::from_utf8_lossy(&self.body).to_ascii_lowercase();
        let is_stock = |word: &str| word.is_empty() || STOCK_WORDS.split(' ').any(|stock| stock == word);
        let is_bare = matches!(body.trim(), "" | "not found");
        is_bare || body.contains("session") && body.split(|c: char| !c.is_alphabetic()).all(is_stock)
    }

    fn says(&self, words: &str) -> bool {
        memchr::memmem::find(&self.body.to_ascii_lowercase(), words.as_bytes()).is_some()
    }

    pub fn into_failure(self, target: &Target, max_depth: usize) -> Failure {
        let about_the_request = !matches!(self.status(), 401 | 403 | 429);
        if let envelope::Message::Response { outcome: Err(error @ Failure::Rpc(_)), .. } = scan(&self.body, max_depth)
            && about_the_request
        {
            return error;
        }
        let mut reason = format!("the server answered HTTP {}", self.response.status);
        if let Some(wait) = self.response.retry_after() {
            reason += &format!(" (retry after {} s)", wait.as_secs());
        }
        // An HTML error page says nothing more.
        if self.body.trim_ascii().first().is_some_and(|first| *first != b'<') {
            reason += &format!(": {}", quoted(&self.body, target));
        }
        let challenge = joined(&self.response.headers, &WWW_AUTHENTICATE).into_owned();
        Failure::Http { status: self.status(), challenge, authorization: self.response.authorization, reason }
    }
}

/// The start of a body. Error pages repeat the URL, and some hosted servers keep their key in it.
pub fn quoted(body: &[u8], target: &Target) -> String {
    let mut text = String::from_utf8_lossy(body.trim_ascii()).into_owned();
    let uri = &target.uri;
    let parts = [uri.path_and_query().map(|whole| whole.as_str()), Some(uri.path()), uri.query()];
    for part in parts.into_iter().flatten().filter(|part| part.len() >= SHORTEST_SECRET) {
        text = text.replace(part, "/…");
    }
    excerpt(text.as_bytes(), EXCERPT_BYTES)
}
