//! The text of a TXT record, as zone files and both DNS APIs write it.

/// The largest number of bytes in one string of a TXT record.
const STRING: usize = 255;

/// Removes the quotes and the spaces between strings, and decodes the escapes. Escapes are read as octal, as Route 53
/// writes them. Hetzner's are decimal, but Kubestead's own texts have none, and other people's texts are never written
/// back.
pub(crate) fn unquote(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    let mut is_quoted = false;
    loop {
        rest = match rest {
            [] => return String::from_utf8_lossy(&bytes).into(),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'));
                rest
            }
            [b'"', rest @ ..] => {
                is_quoted = !is_quoted;
                rest
            }
            [b' ', rest @ ..] if !is_quoted && text.starts_with('"') => rest,
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
        };
    }
}

pub(crate) fn quote(text: &str) -> String {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let strings = text.as_bytes().chunks(STRING).map(|string| string.iter().map(escape).collect::<String>());
    format!("\"{}\"", strings.collect::<Vec<_>>().join("\" \""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_from_its_quotes() {
        assert_eq!(quote("a \"b\" \\ é"), r#""a \"b\" \\ \303\251""#);
        assert_eq!(quote(&"\"".repeat(256)), format!(r#""{}" "\"""#, r#"\""#.repeat(255)));
        for text in ["", " a  b ", "\\052", &"é".repeat(200)] {
            assert_eq!(unquote(&quote(text)), text);
        }
    }
}
