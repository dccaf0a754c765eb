//! A server's stderr: scrubbed, labelled and logged as it arrives, with the last of it kept for error messages.

use memchr::memrchr;

use crate::log::RotatingLog;
use crate::secrets;

const TAIL_BYTES: usize = 2048;
/// An unfinished line is held back, since it may end in half a secret, until it grows this long.
const LONGEST_HELD: usize = 64 << 10;

pub struct Stderr {
    label: String,
    log: RotatingLog,
    held: Vec<u8>,
    tail: String,
}

impl Stderr {
    pub fn new(label: String, log: RotatingLog) -> Self {
        Self { label, log, held: Vec::new(), tail: String::new() }
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        self.held.extend_from_slice(chunk);
        let ready = match memrchr(b'\n', chunk) {
            Some(end) => self.held.len() - chunk.len() + end + 1,
            None if self.held.len() > LONGEST_HELD => secrets::safe_cut(&self.held),
            None => return,
        };
        let rest = self.held.split_off(ready);
        self.flush();
        self.held = rest;
    }

    pub fn flush(&mut self) {
        let held = std::mem::take(&mut self.held);
        let text = self.record("", &held);
        let start = |text: &str| text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES));
        self.tail.push_str(&text[start(&text)..]);
        self.tail.drain(..start(&self.tail));
    }

    /// Logs a line of stdout that was not a message.
    pub fn stray_output(&self, line: &[u8]) {
        self.record(" stdout", secrets::excerpt(line, TAIL_BYTES).as_bytes());
    }

    pub fn tail(&self) -> String {
        self.tail.trim().to_owned()
    }

    /// Returns the text as it was logged, without labels.
    fn record(&self, stream: &str, raw: &[u8]) -> String {
        // Logs are read at terminals, so they hold no escape sequences.
        let inert = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
        let text = String::from_utf8_lossy(&secrets::scrub(raw)).replace("\r\n", "\n").replace(inert, "\u{fffd}");
        let prefix = format!("{:.3} [{}{stream}] ", jiff::Timestamp::now(), self.label.escape_debug());
        let labelled: String = text.lines().flat_map(|line| [&prefix, line, "\n"]).collect();
        if !labelled.is_empty() {
            // A full disk or a read-only home must not stop the server.
            _ = self.log.append(labelled.as_bytes());
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_scrubbed_wherever_the_writes_split_it() {
        const SECRET: &str = "sk-stderr-0123456789";
        secrets::add(SECRET);
        let folder = tempfile::tempdir().unwrap();
        let log = RotatingLog { path: folder.path().join("log"), max_bytes: u64::MAX };
        for padding in [0, LONGEST_HELD] {
            for at in 0..=SECRET.len() {
                let mut stderr = Stderr::new("s".into(), log.clone());
                stderr.feed(format!("{}{}", ".".repeat(padding), &SECRET[..at]).as_bytes());
                stderr.feed(format!("{}\x1b!\n", &SECRET[at..]).as_bytes());
                assert!(stderr.tail().ends_with("[redacted]\u{fffd}!"));
            }
        }
        let logged = std::fs::read_to_string(log.path).unwrap();
        assert_eq!(logged.matches("[redacted]").count(), 2 * (SECRET.len() + 1));
    }
}
