//! Decodes the bytes of a file into text.

use super::MAX_FILE_BYTES;
use crate::{Diagnostic, Problem};

/// Decodes UTF-8 or UTF-16, with or without a byte order mark, and makes every line end in `\n`.
///
/// An error comes with the text before the fault, so that it has a line and a column.
pub fn decode(bytes: &[u8]) -> Result<String, (String, Problem)> {
    if bytes.len() > MAX_FILE_BYTES {
        let cause = format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err((String::new(), Diagnostic::new(cause, "check that this is the right file").into()));
    }
    let (text, whole) = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => {
            let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            (valid.to_owned(), valid.len() == bytes.len())
        }
    };
    let mut text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // The parser would take a NUL for the end, and drop the rest in silence.
    let end = text.find('\0').unwrap_or(text.len());
    if whole && end == text.len() {
        return Ok(text);
    }
    text.truncate(end);
    Err((text, Diagnostic::new("the file is not UTF-8 or UTF-16 text from here on", "save it as UTF-8").at(end..end)))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> (String, bool) {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let text: String = char::decode_utf16(pairs.iter().copied().map(unit)).map_while(Result::ok).collect();
    let whole = rest.is_empty() && text.encode_utf16().count() == pairs.len();
    (text, whole)
}
