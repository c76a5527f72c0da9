use std::fmt;
use std::str::FromStr;

use crate::Diagnostic;

/// The name of a cluster, a pool or a node, which is also safe as a host name and a file name. Only a node of the file
/// may have several DNS labels.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(String);

as_text!(Name, { "type": "string", "pattern": "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", "maxLength": 63 });

const STAND_IN: &str = "-next";

impl Name {
    pub const MAX_LENGTH: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the name of the stand-in that serves while this node's machine is replaced, or None if it would be too
    /// long.
    pub fn stand_in(&self) -> Option<Self> {
        format!("{self}{STAND_IN}").parse().ok()
    }

    pub fn is_label(&self) -> bool {
        is_label(&self.0)
    }

    pub fn stands_in_for(&self) -> Option<Self> {
        self.0.strip_suffix(STAND_IN)?.parse().ok()
    }
}

fn is_label(text: &str) -> bool {
    (1..=Name::MAX_LENGTH).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-')
}

pub(crate) fn is_dns_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

impl FromStr for Name {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if text.len() <= Self::MAX_LENGTH && is_dns_name(text) {
            return Ok(Self(text.to_owned()));
        }
        let rule = "use up to 63 lower-case letters, digits and hyphens, with no hyphen at either end";
        let mended = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let mended = mended.trim_matches('-');
        let cure = if is_label(mended) { format!("{rule}, such as `{mended}`") } else { rule.to_owned() };
        Err(Diagnostic::new(format!("{text:?} is not a valid name"), cure))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
