//! Public DNS names for the API and for the cluster's web services.

use serde::{Deserialize, Serialize};

use super::is_default;
use crate::Interval;

blocks! {
    /// Records in a zone of yours. Names are relative to it, and `@` is the zone itself.
    pub struct Dns {
        pub zone: String,
        /// Where the zone is. The default is the machines' cloud.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub provider: Option<DnsProvider>,
        /// The API's name. The default is the cluster's name and `-api`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub api: Option<String>,
        /// They lead to the load balancer, or else to the nodes that take pods.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub names: Vec<String>,
        /// Whether an SPF record lets the nodes send mail.
        #[serde(default, skip_serializing_if = "is_default")]
        pub spf: bool,
        /// Where that record is. The default is `@`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub spf_name: Option<String>,
        /// Of new records. The default is 5m.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub ttl: Option<Interval>,
    }

    #[derive(Copy, Eq, PartialOrd, Ord)]
    pub enum DnsProvider {
        Hetzner,
        Route53,
    }
}

/// A DNS zone is identified by its name and by the provider that serves it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ZoneId {
    pub provider: DnsProvider,
    pub name: String,
}

impl ZoneId {
    pub fn absolute(&self, name: &str) -> String {
        if name == "@" { self.name.clone() } else { format!("{name}.{}", self.name) }
    }
}
