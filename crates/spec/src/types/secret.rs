use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// A secret is text that is hidden from debug output. It serialises in full, for the secrets file and the agent
/// protocol.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Returns a hash of the secret, which differs exactly when the secret does.
    pub fn redacted(&self) -> Self {
        Self(format!("sha256:{}", Digest::of(self.0.as_bytes())))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
