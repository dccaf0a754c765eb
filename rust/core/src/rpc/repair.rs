//! Mends the text faults that strict JSON parsers reject and real servers commit.

/// Replaces invalid UTF-8 and lone surrogates with U+FFFD, and escapes control characters inside strings.
pub fn repair(json: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(json);
    let mut rest = text.as_bytes();
    let mut mended = Vec::with_capacity(rest.len());
    let mut in_string = false;
    while let Some(&byte) = rest.first() {
        let (length, substitute) = match (byte, code_unit(rest)) {
            (_, Some(0xD800..=0xDBFF)) if matches!(code_unit(&rest[6..]), Some(0xDC00..=0xDFFF)) => (12, None),
            (_, Some(0xD800..=0xDFFF)) => (6, Some(0xFFFD)),
            (b'\\', _) => (rest.len().min(2), None),
            (..0x20, _) if in_string => (1, Some(u16::from(byte))),
            _ => (1, None),
        };
        in_string ^= byte == b'"';
        match substitute {
            Some(unit) => mended.extend_from_slice(format!("\\u{unit:04x}").as_bytes()),
            None => mended.extend_from_slice(&rest[..length]),
        }
        rest = &rest[length..];
    }
    mended
}

fn code_unit(text: &[u8]) -> Option<u16> {
    let digits = text.strip_prefix(b"\\u")?.get(..4)?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(json: &[u8]) -> String {
        serde_json::from_slice(&repair(json)).unwrap()
    }

    #[test]
    fn faults_are_mended() {
        assert_eq!(read(br#""a\ud83d b\ude00 \ud83d\ude00 \\ud83d""#), "a\u{fffd} b\u{fffd} 😀 \\ud83d");
        assert_eq!(read(b"\"it\x92s\ta\""), "it\u{fffd}s\ta");
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        #[test]
        fn valid_json_is_untouched(text: String) {
            let json = serde_json::to_vec(&[&text, &text]).unwrap();
            prop_assert_eq!(repair(&json), json);
        }

        #[test]
        fn any_utf16_reads_as_its_lossy_form(units in prop::collection::vec(0xD7F0..0xE010_u16, 0..8)) {
            let json = format!("\"{}\"", units.iter().map(|unit| format!("\\u{unit:04X}")).collect::<String>());
            prop_assert_eq!(read(json.as_bytes()), String::from_utf16_lossy(&units));
        }
    }
}
