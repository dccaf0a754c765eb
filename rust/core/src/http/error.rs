use std::fmt;

use crate::egress::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The guard or the redirect rules said no.
    Refused,
    /// No connection was made, so the request provably did not run.
    Unsent,
    /// An HTTP/2 server said that it did not run the request.
    TurnedAway,
    /// The connection broke, and the request may have run.
    Lost,
    /// The reply cannot be decoded, or is past the size limit.
    Malformed,
}

/// Its message names at most a URL's scheme, host and port.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Ends the message with the innermost cause, which is the one that says what happened.
    pub fn caused(kind: ErrorKind, what: impl fmt::Display, mut cause: &dyn std::error::Error) -> Self {
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self::new(kind, format!("{what}: {cause}"))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(ErrorKind::Refused, refusal.0)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
