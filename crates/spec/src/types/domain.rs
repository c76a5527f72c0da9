use std::fmt;
use std::str::FromStr;

use super::is_dns_name;
use crate::{Diagnostic, layout};

/// The DNS domain below which a cluster's Services and pods have their names.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Domain(String);

as_text!(Domain, { "type": "string", "pattern": "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", "maxLength": 120 });

impl Domain {
    /// A name has at most 253 characters, and the longest `SERVICE.NAMESPACE.svc.` takes 132 of them.
    const MAX_LENGTH: usize = 120;
    /// The name of the `kubernetes` Service is this text, followed by the domain.
    pub const API_PREFIX: &str = "kubernetes.default.svc.";

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the full name of the `kubernetes` Service.
    pub fn api_name(&self) -> String {
        format!("{}{self}", Self::API_PREFIX)
    }

    /// Returns the issuer of service-account tokens for a file that names none. kubeadm chooses the same one.
    pub fn default_issuer(&self) -> String {
        format!("https://{}", self.api_name())
    }
}

impl Default for Domain {
    fn default() -> Self {
        Self(layout::CLUSTER_DOMAIN.into())
    }
}

impl FromStr for Domain {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let last_label = text.rsplit('.').next().unwrap_or_default();
        if !is_dns_name(text) || last_label.bytes().all(|byte| byte.is_ascii_digit()) {
            let cure = "write it in lower case with no dot at either end, as in cluster.local";
            return Err(Diagnostic::new(format!("{text:?} is not a domain"), cure));
        }
        if text.len() > Self::MAX_LENGTH {
            let cause = format!("the domain is longer than the limit of {} characters", Self::MAX_LENGTH);
            return Err(Diagnostic::new(cause, "shorten it, so that the names of Services fit in front of it"));
        }
        if ["arpa", "in-addr.arpa", "ip6.arpa"].contains(&text) {
            return Err(Diagnostic::new(format!("{text} is for reverse lookups"), "choose another domain"));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
