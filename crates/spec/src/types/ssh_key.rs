use std::fmt;
use std::str::FromStr;

use base64::prelude::*;

use crate::Diagnostic;

/// An operator's key for SSH.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SshKey {
    /// The text holds the key's type and its base64, with no comment.
    Public(String),
    /// The text is the name of a key that the cloud stores.
    Named(String),
}

as_text!(SshKey, { "type": "string" });

impl SshKey {
    /// Returns the key type that a public key in SSH's wire format begins with.
    pub fn kind_of(blob: &[u8]) -> Option<&str> {
        let (length, rest) = blob.split_first_chunk()?;
        let kind = str::from_utf8(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
        Some(kind).filter(|kind| kind.len() + 32 < rest.len() && kind.chars().all(|c| c.is_ascii_graphic()))
    }
}

impl FromStr for SshKey {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let cure = "paste the one line of its .pub file, or give the name that the cloud has for it";
        let looks_public = |kind: &str, key: &str| {
            ["ssh-", "ecdsa-", "sk-"].iter().any(|start| kind.starts_with(start)) && key.starts_with("AAAA")
        };
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            _ if text.contains("PRIVATE KEY") => Err(Diagnostic::new("this is a private key", cure)),
            _ if text.trim().is_empty() || text.trim().contains(char::is_control) => {
                Err(Diagnostic::new("this is not one key", cure))
            }
            [kind, key, ..] if looks_public(kind, key) => match BASE64_STANDARD.decode(key) {
                Ok(blob) if Self::kind_of(&blob) == Some(kind) => Ok(Self::Public(format!("{kind} {key}"))),
                _ => Err(Diagnostic::new("this public key is damaged", cure)),
            },
            _ => Ok(Self::Named(text.trim().into())),
        }
    }
}

impl fmt::Display for SshKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Public(text) | Self::Named(text)) = self;
        f.write_str(text)
    }
}
