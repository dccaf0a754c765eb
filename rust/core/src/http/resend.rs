//! Whether the HTTP client tries a request again. What happens once it has failed is for the host's `resend.py`.

use std::time::Duration;

use super::ErrorKind;

/// What happened to one attempt. `unread` means that the server's refusal proves that nothing acted on the request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setback {
    NoAnswer(ErrorKind),
    Throttled { pause: Duration, unread: bool },
    SessionExpired { unread: bool },
}

/// A request that may have run is sent again only if it is `harmless`: running it twice is like running it once.
pub fn may_resend(setback: Setback, earlier: &[Setback], harmless: bool) -> bool {
    use Setback::{NoAnswer, SessionExpired, Throttled};
    match setback {
        // A long queue can outlast several connections that each serve a fixed number of requests.
        NoAnswer(ErrorKind::TurnedAway) => earlier.iter().filter(|it| **it == setback).count() < 20,
        NoAnswer(ErrorKind::Lost) => harmless && !earlier.contains(&setback),
        NoAnswer(ErrorKind::Refused | ErrorKind::Unsent | ErrorKind::Malformed) => false,
        // A longer pause is reported instead of waited for.
        Throttled { pause, unread } => (harmless || unread) && earlier.len() < 5 && pause <= Duration::from_secs(30),
        SessionExpired { unread } => (harmless || unread) && earlier.iter().all(|it| matches!(it, Throttled { .. })),
    }
}
