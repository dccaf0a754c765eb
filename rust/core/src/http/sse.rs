//! Server-sent events, with no I/O: bytes go in, split anywhere, and events come out.
//!
//! No byte is scanned twice, and memory is bounded whatever arrives.

use std::time::Duration;

use crate::rpc::skim::Skim;

/// .NET's writers put one before their text unless told not to.
pub(super) const BOM: &[u8] = "\u{feff}".as_bytes();
/// What is kept of a field other than `data`.
const SHORT: usize = 4096;

#[derive(Debug)]
pub struct Event {
    name: Vec<u8>,
    pub data: Vec<u8>,
    /// Stands in for data that was past the limit, and tells whose reply it was.
    pub oversized: Option<Box<Skim>>,
}

impl Event {
    pub fn name(&self) -> &[u8] {
        if self.name.is_empty() { b"message" } else { &self.name }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Field {
    /// The colon is still to come.
    #[default]
    Unnamed,
    Data,
    Event,
    Id,
    Retry,
    Ignored,
}

#[derive(Default)]
pub struct Decoder {
    limit: usize,
    past_first_line: bool,
    after_cr: bool,
    after_colon: bool,
    field: Field,
    /// The field's name, and then its value unless that is data.
    short: Vec<u8>,
    name: Vec<u8>,
    data: Option<Vec<u8>>,
    oversized: Option<Box<Skim>>,
    shared: bool,
    id: Option<Vec<u8>>,
    /// The id of the last complete event: where to resume. Empty if there is none.
    pub last_id: Vec<u8>,
    /// How long the server wants us to wait before reconnecting.
    pub retry: Option<Duration>,
}

impl Decoder {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// For a stream that many calls share, and that must outlive an oversized event.
    pub fn shared(limit: usize) -> Self {
        Self { shared: true, ..Self::new(limit) }
    }

    /// Whether the stream should be given up, because an event has passed the limit.
    pub fn overflowed(&self, events: &[Event]) -> bool {
        !self.shared && (self.oversized.is_some() || events.iter().any(|event| event.oversized.is_some()))
    }

    /// The bytes of an unfinished event.
    pub fn held(&self) -> usize {
        self.data.as_ref().map_or(0, Vec::len)
    }

    /// Treats the unfinished event as past the limit. Returns whether the stream goes on.
    pub fn give_up(&mut self) -> bool {
        self.oversized.get_or_insert_default().feed(&std::mem::take(self.data.get_or_insert_default()));
        self.shared
    }

    /// Forgets an unfinished event, ready for the stream that continues this one.
    pub fn reconnect(&mut self) {
        let Self { limit, shared, last_id, retry, .. } = std::mem::take(self);
        *self = Self { limit, shared, last_id, retry, ..Self::default() };
    }

    /// Consumes `input` up to the end of the next event. None means that all of it is consumed.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Event> {
        while let Some(first) = input.first() {
            if std::mem::take(&mut self.after_cr) && *first == b'\n' {
                *input = &input[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', input) else {
                self.extend_line(std::mem::take(input));
                break;
            };
            self.extend_line(&input[..end]);
            self.after_cr = input[end] == b'\r';
            *input = &input[end + 1..];
            if let Some(event) = self.end_line() {
                return Some(event);
            }
        }
        None
    }

    fn extend_line(&mut self, mut piece: &[u8]) {
        if self.field == Field::Unnamed {
            let Some(colon) = memchr::memchr(b':', piece) else { return self.extend_short(piece) };
            self.extend_short(&piece[..colon]);
            self.begin_value();
            self.after_colon = true;
            piece = &piece[colon + 1..];
        }
        if !piece.is_empty() && std::mem::take(&mut self.after_colon) {
            piece = piece.strip_prefix(b" ").unwrap_or(piece);
        }
        match self.field {
            Field::Data => self.extend_data(piece),
            Field::Ignored => {}
            _ => self.extend_short(piece),
        }
    }

    fn extend_short(&mut self, piece: &[u8]) {
        self.short.extend_from_slice(&piece[..piece.len().min(SHORT - self.short.len())]);
    }

    fn extend_data(&mut self, piece: &[u8]) {
        let data = self.data.get_or_insert_default();
        if self.oversized.is_none() && data.len() + piece.len() <= self.limit {
            return data.extend_from_slice(piece);
        }
        let skim = self.oversized.get_or_insert_default();
        skim.feed(&std::mem::take(data));
        skim.feed(piece);
    }

    fn field_name(&self) -> &[u8] {
        if self.past_first_line { &self.short } else { self.short.strip_prefix(BOM).unwrap_or(&self.short) }
    }

    fn begin_value(&mut self) {
        self.field = match self.field_name() {
            b"data" => Field::Data,
            b"event" => Field::Event,
            b"id" => Field::Id,
            b"retry" => Field::Retry,
            _ => Field::Ignored,
        };
        self.short.clear();
        if self.field == Field::Data {
            self.extend_data(if self.data.is_some() { b"\n" } else { b"" });
        }
    }

    fn end_line(&mut self) -> Option<Event> {
        let blank = self.field == Field::Unnamed && self.field_name().is_empty();
        if self.field == Field::Unnamed {
            self.begin_value();
        }
        match std::mem::take(&mut self.field) {
            Field::Event => self.name.clone_from(&self.short),
            Field::Id if !self.short.contains(&0) => self.id = Some(self.short.clone()),
            Field::Retry if self.short.iter().all(u8::is_ascii_digit) => {
                let milliseconds = String::from_utf8_lossy(&self.short).parse().ok();
                self.retry = milliseconds.map(Duration::from_millis).or(self.retry);
            }
            _ => {}
        }
        self.short.clear();
        (self.past_first_line, self.after_colon) = (true, false);
        if !blank {
            return None;
        }
        if let Some(id) = self.id.take() {
            self.last_id = id;
        }
        let (name, oversized) = (std::mem::take(&mut self.name), self.oversized.take());
        self.data.take().map(|data| Event { name, data, oversized })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Outcome = (Vec<(String, String)>, String, Option<Duration>);

    fn decode<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Outcome {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
        let (mut decoder, mut events) = (Decoder::new(1 << 20), Vec::new());
        for mut chunk in chunks {
            while let Some(event) = decoder.next(&mut chunk) {
                events.push((text(event.name()), text(&event.data)));
            }
        }
        (events, text(&decoder.last_id), decoder.retry)
    }

    /// The HTML standard's algorithm, step by step, on a whole stream.
    fn by_the_standard(stream: &str) -> Outcome {
        let stream = stream.strip_prefix('\u{feff}').unwrap_or(stream).replace("\r\n", "\n").replace('\r', "\n");
        let (mut events, mut last_id, mut retry) = Outcome::default();
        let (mut name, mut data, mut id) = ("", Vec::new(), "");
        for line in stream.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            let value = value.strip_prefix(' ').unwrap_or(value);
            match field {
                _ if line.is_empty() => {
                    if !data.is_empty() {
                        events.push((if name.is_empty() { "message" } else { name }.to_owned(), data.join("\n")));
                    }
                    (name, data, last_id) = ("", Vec::new(), id.to_owned());
                }
                "data" => data.push(value),
                "event" => name = value,
                "id" if !value.contains('\0') => id = value,
                "retry" => retry = value.parse().ok().map(Duration::from_millis).or(retry),
                _ => {}
            }
        }
        (events, last_id, retry)
    }

    #[test]
    fn reads_a_stream_as_servers_write_it() {
        let stream = "\u{feff}id: 1\r\nretry: 500\r\ndata:\r\n\r\n: beat\n\nevent: e\rdata: a\u{2028}\rdata:  b\r\rid: 2\ndata: cut";
        let events = vec![("message".into(), String::new()), ("e".into(), "a\u{2028}\n b".into())];
        assert_eq!(decode([stream.as_bytes()]), (events, "1".into(), Some(Duration::from_millis(500))));
    }

    #[test]
    fn an_oversized_event_names_its_call_and_spares_the_next() {
        let mut decoder = Decoder::new(20_000);
        assert!(decoder.next(&mut &b"data: {\"result\":\""[..]).is_none());
        for _ in 0..1000 {
            assert!(decoder.next(&mut &[b'x'; 1000][..]).is_none());
            assert!(decoder.data.as_ref().unwrap().len() <= 20_000);
        }
        let mut rest = &b"\",\"id\":7}\n\ndata: next\n\n"[..];
        assert_eq!(decoder.next(&mut rest).unwrap().oversized.unwrap().reply_to(), Some(7));
        assert_eq!(decoder.next(&mut rest).unwrap().data, b"next");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_chunk_boundary_gives_what_the_standard_says(
            stream in "\u{feff}?((data|data|event|id|retry|dat|\u{feff}data)?(: |:)?([a é:\u{2028}\\x00]{0,4}|[0-9]{1,3})(\n|\r|\r\n|\n\n)){0,12}(data: x)?"
        ) {
            let (expected, bytes) = (by_the_standard(&stream), stream.as_bytes());
            prop_assert_eq!(&decode(bytes.chunks(1)), &expected);
            for cut in 0..=bytes.len() {
                prop_assert_eq!(&decode([&bytes[..cut], &bytes[cut..]]), &expected);
            }
        }
    }
}
