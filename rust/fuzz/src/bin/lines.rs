//! However a stream is cut into reads, its lines are those of a plain split, and each long one is reported once.
#![no_main]

use ferrule_core::stdio::lines::{Line, Lines};
use ferrule_fuzz::{reply_to, split_input, unambiguous};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((limit, read, stream)) = split_input(input) else { return };
    let (mut lines, mut found) = (Lines::new(limit), Vec::new());
    stream.chunks(read).for_each(|chunk| lines.feed(chunk, &mut |line| found.push(line)));
    lines.end_line(&mut |line| found.push(line));

    let mut found = found.into_iter();
    for line in stream.split(|&byte| byte == b'\n') {
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        if line.len() > limit {
            let Some(Line::Oversized(id)) = found.next() else { panic!("a long line was not reported") };
            if let Some(owner) = unambiguous(line).as_ref().and_then(reply_to) {
                assert_eq!(id, Some(owner));
            }
        } else if !text.is_empty() {
            assert_eq!(found.next(), Some(Line::Whole(text.to_vec().into())));
        }
    }
    assert_eq!(found.next(), None);
});
