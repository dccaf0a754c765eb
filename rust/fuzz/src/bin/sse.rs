//! However a stream is cut into reads, the decoder agrees with the HTML standard's algorithm run on the whole of it.
#![no_main]

use std::time::Duration;

use ferrule_core::http::sse::Decoder;
use ferrule_core::rpc::skim::Skim;
use ferrule_fuzz::split_input;

/// The decoder cuts longer ids and names.
const LONGEST: usize = 4096;

#[derive(Default)]
struct Expected {
    /// Each one's name, data and last id.
    events: Vec<[Vec<u8>; 3]>,
    last_id: Vec<u8>,
    retry: Option<Duration>,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((limit, read, stream)) = split_input(input).filter(|_| input.len() <= LONGEST) else { return };
    let Expected { events, last_id, retry } = interpret(stream);
    let (mut decoder, mut events) = (Decoder::new(limit), events.into_iter());
    for mut chunk in stream.chunks(read) {
        while let Some(event) = decoder.next(&mut chunk) {
            let [name, data, id] = events.next().expect("the decoder made up an event");
            assert_eq!((event.name(), &decoder.last_id), (&name[..], &id));
            let owner = event.oversized.map(|skim| skim.reply_to());
            if data.len() > limit {
                assert_eq!((owner, event.data.len()), (Some(Skim::of(&data).reply_to()), 0));
            } else {
                assert_eq!((owner, event.data), (None, data));
            }
        }
        assert!(chunk.is_empty());
    }
    assert_eq!((events.next(), decoder.last_id, decoder.retry), (None, last_id, retry));
});

fn interpret(stream: &[u8]) -> Expected {
    // One character a byte, so that invalid UTF-8 survives.
    let stream = stream.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stream);
    let text = stream.iter().copied().map(char::from).collect::<String>().replace("\r\n", "\n").replace('\r', "\n");
    let bytes = |text: &str| text.chars().map(|character| character as u8).collect::<Vec<_>>();

    let (mut expected, mut name, mut data, mut id) = (Expected::default(), "", Vec::new(), "");
    for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            _ if line.is_empty() => {
                expected.last_id = bytes(id);
                if !data.is_empty() {
                    expected
                        .events
                        .push([if name.is_empty() { "message" } else { name }, &data.join("\n"), id].map(bytes));
                }
                (name, data) = ("", Vec::new());
            }
            "event" => name = value,
            "data" => data.push(value),
            "id" if !value.contains('\0') => id = value,
            "retry" if value.chars().all(|digit| digit.is_ascii_digit()) => {
                expected.retry = value.parse().ok().map(Duration::from_millis).or(expected.retry);
            }
            _ => {}
        }
    }
    expected
}
