//! What needs a resolver that lies. Every answer is one of the test's own loopback listeners.
#![cfg(target_os = "linux")] // Elsewhere only 127.0.0.1 can be bound.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::egress::{Egress, Target};

const ALLOWED: [u8; 4] = [127, 0, 0, 2];
const FORBIDDEN: [u8; 4] = [127, 0, 0, 1];

/// Sends two requests, each on a new connection, to a name whose nth lookup gives `answers[n]`.
async fn outcomes(answers: [&'static [[u8; 4]]; 2]) -> Vec<Result<u16, ErrorKind>> {
    let forbidden = TcpListener::bind((IpAddr::from(FORBIDDEN), 0)).unwrap();
    let port = forbidden.local_addr().unwrap().port();
    let allowed = TcpListener::bind((IpAddr::from(ALLOWED), port)).unwrap();
    std::thread::spawn(move || {
        for mut socket in allowed.incoming().flatten() {
            assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
            socket.write_all(b"HTTP/1.0 200 OK\r\n\r\n").unwrap();
        }
    });
    let lookups = AtomicUsize::new(0);
    let egress = Egress::new(&["127.0.0.2".to_owned()], &[]).unwrap().with_resolver(Arc::new(move |_| {
        Ok(answers[lookups.fetch_add(1, Ordering::Relaxed)].iter().map(|address| IpAddr::from(*address)).collect())
    }));
    let client = Client::guarded(egress, None, None, 1024);
    let target = Target::parse(&format!("http://mcp.test:{port}/")).unwrap();
    let request = Request::new(Method::POST, &target, HeaderMap::new(), <_>::default());
    let mut outcomes = Vec::new();
    for _ in answers {
        outcomes.push(client.send(&request).await.map(|response| response.status.as_u16()).map_err(|error| error.kind));
    }
    forbidden.set_nonblocking(true).unwrap();
    assert!(forbidden.accept().is_err(), "the forbidden listener was reached");
    outcomes
}

#[tokio::test]
async fn an_answer_that_changes_after_the_check_is_never_dialled() {
    assert_eq!(outcomes([&[ALLOWED], &[FORBIDDEN]]).await, [Ok(200), Err(ErrorKind::Refused)]);
}

#[tokio::test]
async fn one_bad_answer_refuses_the_host() {
    assert_eq!(outcomes([&[ALLOWED, FORBIDDEN], &[FORBIDDEN, ALLOWED]]).await, [Err(ErrorKind::Refused); 2]);
}
