//! The secrets that this process knows, and the one function that removes them from text.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use aho_corasick::AhoCorasick;
use arc_swap::ArcSwap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const MARK: &[u8] = b"[redacted]";
/// A shorter line of a many-line secret, such as a brace, is ordinary text.
const SHORTEST_LINE: usize = 8;
const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

static KNOWN: LazyLock<ArcSwap<Known>> = LazyLock::new(ArcSwap::default);

#[derive(Default)]
struct Known {
    spellings: BTreeSet<Arc<str>>,
    matcher: OnceLock<AhoCorasick>,
}

impl Known {
    fn of(spellings: BTreeSet<Arc<str>>) -> Self {
        Self { spellings, matcher: OnceLock::new() }
    }

    /// Where secrets stand in `text`, in order, with overlapping ones merged.
    fn spans(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut spans: Vec<Range<usize>> = Vec::new();
        if self.spellings.is_empty() {
            return spans;
        }
        let build = || AhoCorasick::new(self.spellings.iter().map(|s| s.as_bytes())).expect("secrets fit in memory");
        for found in self.matcher.get_or_init(build).find_overlapping_iter(text) {
            let mut span = found.range();
            while let Some(earlier) = spans.pop_if(|earlier| earlier.end > span.start) {
                span.start = span.start.min(earlier.start);
            }
            spans.push(span);
        }
        spans
    }
}

/// Remembers a secret: as it is, line by line, and as JSON or a URL would spell it.
pub fn add(secret: &str) {
    if secret.trim().is_empty() || KNOWN.load().spellings.contains(secret) {
        return;
    }
    let quoted = serde_json::Value::from(secret).to_string();
    let in_url = utf8_percent_encode(secret, URL_RESERVED).to_string();
    let lines = secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
    let spellings: Vec<Arc<str>> =
        [secret, &quoted[1..quoted.len() - 1], &in_url].into_iter().chain(lines).map(Arc::from).collect();
    KNOWN.rcu(|known| {
        let mut all = known.spellings.clone();
        all.extend(spellings.iter().cloned());
        Known::of(all)
    });
}

/// Replaces every known secret in `text`.
pub fn scrub(text: &[u8]) -> Cow<'_, [u8]> {
    let spans = KNOWN.load().spans(text);
    if spans.is_empty() {
        return Cow::Borrowed(text);
    }
    let mut clean = Vec::with_capacity(text.len());
    let mut copied = 0;
    for span in spans {
        clean.extend_from_slice(&text[copied..span.start]);
        clean.extend_from_slice(MARK);
        copied = span.end;
    }
    clean.extend_from_slice(&text[copied..]);
    Cow::Owned(clean)
}

/// The start of `text`, scrubbed before it is cut so that no half of a secret shows.
pub fn excerpt(text: &[u8], length: usize) -> String {
    let clean = scrub(text);
    let more = if clean.len() > length { "…" } else { "" };
    format!("{}{more}", String::from_utf8_lossy(&clean[..clean.len().min(length)]).trim())
}

/// The last place where unfinished `text` can be cut without splitting a secret, whatever follows it.
pub fn safe_cut(text: &[u8]) -> usize {
    let known = KNOWN.load();
    let cut = text.len().saturating_sub(known.spellings.iter().map(|s| s.len()).max().unwrap_or(0));
    let split = known.spans(text).into_iter().find(|span| span.start < cut && cut < span.end);
    // A span from the very start is cut at its end, or endless overlapping secrets would be held for ever.
    split.map_or(cut, |span| if span.start == 0 { span.end } else { span.start })
}

/// A thread that the child does not have may have been building the matcher.
pub(crate) fn after_fork() {
    KNOWN.store(Arc::new(Known::of(KNOWN.load().spellings.clone())));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed(text: &str) -> String {
        String::from_utf8(scrub(text.as_bytes()).into_owned()).unwrap()
    }

    #[test]
    fn overlapping_secrets_leave_no_remainder() {
        add("abcdefgh1234");
        add("1234wxyzWXYZ");
        assert_eq!(scrubbed("<abcdefgh1234wxyzWXYZ>"), "<[redacted]>");
    }

    #[test]
    fn other_spellings_are_found() {
        add("pa\"ss/wo rd!");
        add("-----BEGIN-----\nMIIEvQIBADANBg\n}");
        assert_eq!(scrubbed(r#"pa\"ss/wo rd! pa%22ss%2Fwo%20rd%21"#), "[redacted] [redacted]");
        assert_eq!(scrubbed("MIIEvQIBADANBg }"), "[redacted] }");
    }

    #[test]
    fn an_excerpt_never_ends_inside_a_secret() {
        add("sk-excerpt-0123456789");
        assert_eq!(excerpt(b"key sk-excerpt-0123456789 was refused", 14), "key [redacted]…");
    }
}
