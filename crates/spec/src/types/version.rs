use std::fmt;
use std::str::FromStr;

use crate::Diagnostic;

/// An exact Kubernetes release.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub minor: u16,
    pub patch: u16,
}

/// What the cluster file asks for: an exact release, or the newest patch of a minor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct VersionRequest {
    pub minor: u16,
    pub patch: Option<u16>,
}

as_text!(Version, { "type": "string", "pattern": "^v?1\\.[0-9]+\\.[0-9]+$" });
// An editor reads an unquoted 1.34 as a number.
as_text!(VersionRequest, { "type": ["string", "number"], "pattern": "^v?1\\.[0-9]+(\\.[0-9]+)?$" });

impl Version {
    pub const OLDEST_MINOR: u16 = 31;
    /// A kubelet or kube-proxy may be this many minor versions older than an API server.
    pub const SKEW: u16 = 3;
    pub const NEWEST_TESTED: Self = Self { minor: 34, patch: 3 };
}

impl VersionRequest {
    pub fn admits(self, version: Version) -> bool {
        self.minor == version.minor && self.patch.is_none_or(|patch| patch == version.patch)
    }

    pub fn exact(self) -> Option<Version> {
        Some(Version { minor: self.minor, patch: self.patch? })
    }
}

impl From<Version> for VersionRequest {
    fn from(version: Version) -> Self {
        Self { minor: version.minor, patch: Some(version.patch) }
    }
}

fn not_a_version(text: &str) -> Diagnostic {
    let newest = Version::NEWEST_TESTED;
    Diagnostic::new(
        format!("{text:?} is not a Kubernetes version"),
        format!("write a release such as {newest}, or 1.{} for its newest patch", newest.minor),
    )
}

impl FromStr for VersionRequest {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let number = |part: &str| part.parse::<u16>().ok().filter(|number| number.to_string() == part);
        let parts: Option<Vec<u16>> = text.strip_prefix('v').unwrap_or(text).split('.').map(number).collect();
        match parts.as_deref() {
            Some(&[1, minor]) => Ok(Self { minor, patch: None }),
            Some(&[1, minor, patch]) => Ok(Self { minor, patch: Some(patch) }),
            _ => Err(not_a_version(text)),
        }
    }
}

impl FromStr for Version {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        text.parse::<VersionRequest>()?.exact().ok_or_else(|| not_a_version(text))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}", self.minor, self.patch)
    }
}

impl fmt::Display for VersionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exact() {
            Some(version) => version.fmt(f),
            None => write!(f, "1.{}", self.minor),
        }
    }
}
