use std::fmt;
use std::str::FromStr;

use crate::Diagnostic;

/// A value that is passed on as it was typed, even if it looks like a number or a boolean.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Text(String);

as_text!(Text, { "type": ["string", "number", "boolean"] });

impl FromStr for Text {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if text.contains('\0') {
            return Err(Diagnostic::new("no program can be given a NUL character", "remove it"));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
