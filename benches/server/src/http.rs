//! HTTP/1.1 on a loopback port, from one thread: MCP's Streamable HTTP (without sessions), or the model endpoint.

use std::{io, net::Ipv4Addr, path::PathBuf, process, thread};

use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
};

use crate::{
    Outcome,
    mcp::{Reply, Server},
    model,
    pace::Pace,
    tls,
};

const JSON: &str = "application/json";
const BACKLOG: u32 = 8192;

type Answer = Response<Full<Bytes>>;

pub enum Service {
    Mcp { server: Server, sse: bool },
    Model,
}

struct Site {
    service: Service,
    pace: Pace,
}

pub fn serve(service: Service, pace: Pace, ca_file: Option<PathBuf>) -> Outcome<()> {
    let acceptor = ca_file.as_deref().map(tls::acceptor).transpose()?;
    let scheme = if acceptor.is_some() { "https" } else { "http" };
    let path = if matches!(service, Service::Model) { "v1" } else { "mcp" };
    let site: &Site = Box::leak(Box::new(Site { service, pace }));

    // Thousands of connections may be open at once. Where the limit cannot be raised, `accept` will say so.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(BACKLOG)?;
        println!("{scheme}://{}/{path}", listener.local_addr()?);
        thread::spawn(exit_when_stdin_ends);
        loop {
            let (stream, _) = listener.accept().await?;
            let _ = stream.set_nodelay(true);
            match acceptor.clone() {
                None => tokio::spawn(site.converse(stream)),
                Some(acceptor) => tokio::spawn(async move {
                    if let Ok(stream) = acceptor.accept(stream).await {
                        site.converse(stream).await;
                    }
                }),
            };
        }
    })
}

fn exit_when_stdin_ends() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    process::exit(0);
}

impl Site {
    async fn converse(&'static self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let service = service_fn(|request| self.respond(request));
        // A client that hangs up is no fault of the server.
        let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
    }

    async fn respond(&self, request: Request<Incoming>) -> hyper::Result<Answer> {
        if request.method() != Method::POST {
            return Ok(answer(StatusCode::METHOD_NOT_ALLOWED, JSON, Vec::new()));
        }
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let (answer, paced) = match &self.service {
            Service::Mcp { server, sse } => answer_mcp(server, *sse, &body),
            Service::Model => match model::complete(head.uri.path(), &body) {
                Ok(completion) => (answer(StatusCode::OK, JSON, completion.into()), true),
                Err(error) => (answer(StatusCode::BAD_REQUEST, JSON, error.into()), false),
            },
        };
        if let (true, Some(due)) = (paced, self.pace.due()) {
            tokio::time::sleep_until(due.into()).await;
        }
        Ok(answer)
    }
}

/// The answer, and whether it is one that delays and stalls apply to.
fn answer_mcp(server: &Server, sse: bool, message: &[u8]) -> (Answer, bool) {
    let mut body = Vec::with_capacity(message.len() + 128);
    let reply = server.answer(message, &mut body);
    let status = match reply {
        Reply::Nothing => StatusCode::ACCEPTED,
        Reply::Error { code: -32601, modern: true } => StatusCode::NOT_FOUND,
        Reply::Error { modern: true, .. } => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    };
    let answer = if sse && status == StatusCode::OK {
        answer(status, "text/event-stream", [b"event: message\ndata: ", &body[..], b"\n\n"].concat())
    } else {
        answer(status, JSON, body)
    };
    (answer, reply == Reply::ToolResult)
}

fn answer(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Answer {
    let mut answer = Response::new(Full::from(body));
    *answer.status_mut() = status;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    answer
}
