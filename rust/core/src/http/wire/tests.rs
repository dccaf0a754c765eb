//! The wire and the real client, over memory. Each test plays the server, one request at a time.
//!
//! The server answers only when told to. So a call that ends proves that it was not sent again: a second attempt
//! would still be waiting.

mod replies;
mod resending;
mod sessions;
mod withdrawal;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::egress::Egress;
use crate::http::dial::{Dialer, Io, Route};
use crate::rpc::{Caller, Deadline, Outcome, Template};

/// Opens a connection, and says whether it speaks HTTP/2.
pub type Acceptor = Box<dyn Fn() -> Result<(Io, bool), Error> + Send + Sync>;

const LIMITS: Limits = Limits { message_bytes: 4096, json_depth: 16 };
const JSON: (&str, &str) = ("content-type", "application/json");
const AT_ONCE: (&str, &str) = ("retry-after", "0");
const VERSION: &str = "2025-06-18";

/// Only a failing test waits this long.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(5), future).await.expect("it never happened")
}

#[derive(Default)]
struct Options {
    http2: bool,
    sse: bool,
}

/// Both ends of a wire.
struct Pair {
    connection: Arc<Connection>,
    wire: Arc<HttpWire>,
    requests: mpsc::UnboundedReceiver<Received>,
    refuses_connections: Arc<AtomicBool>,
}

impl Pair {
    fn new() -> Self {
        Self::with(Options::default())
    }

    fn with(Options { http2, sse }: Options) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let refuses_connections = Arc::new(AtomicBool::new(false));
        let refuses = refuses_connections.clone();
        let route = Route::Memory(Box::new(move || {
            if refuses.load(Relaxed) {
                return Err(Error::new(ErrorKind::Unsent, "connection refused"));
            }
            let (near, far) = tokio::io::duplex(1 << 16);
            tokio::spawn(serve(far, http2, sender.clone()));
            Ok((Box::new(near), http2))
        }));
        let egress = Egress::new(&[], &[]).unwrap();
        let dialer = Dialer { egress, route, ca_bundle: None, protocols: &[], tls: <_>::default() };
        let client = Client::new(dialer, LIMITS.message_bytes);
        let target = Target::parse("http://mcp.test/mcp").unwrap();
        let (connection, wire) = HttpWire::open(Remote { client, target, headers: HeaderMap::new(), sse }, LIMITS);
        Self { connection, wire, requests, refuses_connections }
    }

    /// In the legacy session `one`, with a server that offers no listener.
    async fn in_session() -> Self {
        let mut pair = Self::new();
        pair.initialize().await;
        pair.accept_initialized().await.status(405);
        pair
    }

    async fn initialize(&mut self) {
        let greeting = self.request("initialize");
        self.open_session("one").await;
        greeting.outcome().await.unwrap();
        self.connection.notify(br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#.into());
    }

    async fn open_session(&mut self, session: &str) {
        let greeting = self.expect("initialize").await;
        assert_eq!((greeting.header("mcp-session-id"), greeting.header("mcp-protocol-version")), (None, None));
        let reply = json!({"jsonrpc": "2.0", "id": greeting.body["id"], "result": {"protocolVersion": VERSION}});
        greeting.respond(200, &[JSON, ("mcp-session-id", session)], &reply.to_string());
    }

    /// Returns the GET that asks for a listener.
    async fn accept_initialized(&mut self) -> Received {
        self.expect("notifications/initialized").await.status(202);
        self.expect("GET").await
    }

    async fn renew(&mut self, session: &str) {
        self.open_session(session).await;
        self.accept_initialized().await.status(405);
    }

    fn call(&self) -> Pending {
        self.request("tools/call")
    }

    /// A call of 2026-07-28 or later.
    fn modern_call(&self) -> Pending {
        self.send("tools/call", Some([("Mcp-Method".into(), "tools/call".into())].into()), Deadline::Never)
    }

    fn request(&self, method: &str) -> Pending {
        self.send(method, None, Deadline::Never)
    }

    fn send(&self, method: &str, headers: Option<Headers>, deadline: Deadline) -> Pending {
        let (id, (sender, outcome)) = (self.connection.next_id(), oneshot::channel());
        let frame = Template::new(method, b"{}", b"{}", headers).request(id);
        self.connection.request(frame, deadline, false, Box::new(Waiter(sender)));
        Pending { id, outcome }
    }

    /// The next request, which must have this JSON-RPC method or, if it has none, this HTTP method.
    async fn expect(&mut self, method: &str) -> Received {
        let received = soon(self.requests.recv()).await.expect("the client is gone");
        assert_eq!(received.body["method"].as_str().unwrap_or(received.head.method.as_str()), method);
        received
    }

    /// The wire still works, and has nothing else to send first.
    async fn assert_next_call_works(&mut self) {
        let call = self.call();
        self.expect("tools/call").await.reply();
        call.assert_answered().await;
    }

    async fn next_event(&self) -> Value {
        let (sender, event) = oneshot::channel();
        self.connection.on_next_event(Box::new(|event| _ = sender.send(event)));
        serde_json::from_slice(&soon(event).await.unwrap().expect("the connection ended")).unwrap()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.connection.close();
    }
}

struct Waiter(oneshot::Sender<Outcome>);

impl Caller for Waiter {
    fn finish(self: Box<Self>, outcome: Outcome) {
        _ = self.0.send(outcome);
    }
}

struct Pending {
    id: u64,
    outcome: oneshot::Receiver<Outcome>,
}

impl Pending {
    async fn outcome(self) -> Outcome {
        soon(self.outcome).await.expect("the caller was dropped")
    }

    async fn assert_answered(self) {
        let own = json!({"for": self.id}).to_string();
        assert_eq!(self.outcome().await.unwrap().json, own);
    }

    /// The failure's kind, with its status or whether the request was sent.
    async fn failure(self) -> String {
        match self.outcome().await.expect_err("it succeeded") {
            Failure::Rpc(_) => "rpc".into(),
            Failure::Invalid(_) => "invalid".into(),
            Failure::Refused(_) => "refused".into(),
            Failure::Http { status, .. } => format!("http {status}"),
            Failure::TimedOut { sent, .. } => format!("timed out, {}", if sent { "sent" } else { "unsent" }),
            Failure::Lost { sent, .. } => format!("lost, {}", if sent { "sent" } else { "unsent" }),
        }
    }
}

fn result(id: u64) -> String {
    json!({"jsonrpc": "2.0", "id": id, "result": {"for": id}}).to_string()
}

fn error(id: Option<u64>, message: &str) -> String {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32000, "message": message}}).to_string()
}

/// A request as the server sees it.
struct Received {
    head: http::request::Parts,
    body: Value,
    response: oneshot::Sender<Result<http::Response<Chunks>, h2::Error>>,
}

impl Received {
    fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name).map(|value| value.to_str().unwrap())
    }

    fn reply(self) {
        let body = result(self.body["id"].as_u64().unwrap());
        self.respond(200, &[JSON], &body);
    }

    fn status(self, status: u16) {
        self.begin(status, &[]);
    }

    fn respond(self, status: u16, headers: &[(&str, &str)], body: &str) {
        self.begin(status, headers).write(body);
    }

    fn stream(self) -> Stream {
        self.begin(200, &[("content-type", "text/event-stream")])
    }

    fn begin(self, status: u16, headers: &[(&str, &str)]) -> Stream {
        let (sender, chunks) = mpsc::unbounded_channel();
        let head = headers.iter().fold(http::Response::builder(), |head, (name, value)| head.header(*name, *value));
        _ = self.response.send(Ok(head.status(status).body(Chunks(chunks)).unwrap()));
        Stream(sender)
    }

    /// Over HTTP/1.1 this closes the connection, whatever the reason.
    fn reset(self, reason: h2::Reason) {
        _ = self.response.send(Err(reason.into()));
    }

    fn hang_up(self) {
        self.reset(h2::Reason::INTERNAL_ERROR);
    }
}

/// The body of a response. Dropping it ends the body.
struct Stream(mpsc::UnboundedSender<Bytes>);

impl Stream {
    fn write(&self, text: &str) {
        _ = self.0.send(Bytes::copy_from_slice(text.as_bytes()));
    }

    fn event(&self, data: &str) {
        self.write(&format!("data: {data}\n\n"));
    }

    async fn closed_by_client(&self) {
        soon(self.0.closed()).await;
    }
}

struct Chunks(mpsc::UnboundedReceiver<Bytes>);

impl hyper::body::Body for Chunks {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<hyper::body::Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|chunk| chunk.map(hyper::body::Frame::data).map(Ok))
    }
}

async fn serve(io: DuplexStream, is_http2: bool, requests: mpsc::UnboundedSender<Received>) {
    let service = service_fn(move |request: http::Request<Incoming>| {
        let requests = requests.clone();
        async move {
            let ((head, body), (response, answer)) = (request.into_parts(), oneshot::channel());
            let body = body.collect().await.map_err(|_| h2::Reason::CANCEL)?.to_bytes();
            _ = requests.send(Received { head, body: serde_json::from_slice(&body).unwrap_or_default(), response });
            answer.await.map_err(|_| h2::Reason::INTERNAL_ERROR)?
        }
    });
    _ = if is_http2 {
        http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(io), service).await
    } else {
        http1::Builder::new().serve_connection(TokioIo::new(io), service).await
    };
}
