//! The choices that a cluster keeps for life.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Cluster, Ipv6, Plugin, Runtime};
use crate::Cidr;

/// These choices, like the IPv4 ranges, cannot change once the cluster exists. Running pods would not follow a change
/// to any of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Fixed {
    pub plugin: Plugin,
    pub ipv6: Option<Ipv6>,
    pub dns_is_deployment: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dns_is_off: bool,
    pub runtime: Runtime,
}

impl Fixed {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    fn fields(self, pods: Cidr, services: Cidr) -> [(&'static str, String); 6] {
        let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        [
            ("network.podCIDR", pods.to_string()),
            ("network.serviceCIDR", services.to_string()),
            (
                "network.ipv6",
                self.ipv6.map_or("none".into(), |ipv6| format!("{} and {}", ipv6.pod_cidr, ipv6.service_cidr)),
            ),
            ("network.plugin", word(json!(self.plugin))),
            (
                "network.dns.runAs",
                if self.dns_is_deployment {
                    "deployment"
                } else if self.dns_is_off {
                    "off"
                } else {
                    "host"
                }
                .into(),
            ),
            ("runtime", word(json!(self.runtime))),
        ]
    }
}

impl Cluster {
    pub fn fixed(&self) -> Fixed {
        let network = &self.spec.network;
        Fixed {
            plugin: network.plugin,
            ipv6: network.ipv6,
            dns_is_deployment: network.dns_is_deployment(),
            dns_is_off: network.dns_is_off(),
            runtime: self.spec.runtime,
        }
    }

    /// Returns the first field in which the cluster file differs from what the cluster was created with, and the
    /// field's original value.
    pub fn departs_from(&self, fixed: Fixed, pods: Cidr, services: Cidr) -> Option<(&'static str, String)> {
        let now = self.fixed().fields(self.spec.network.pod_cidr, self.spec.network.service_cidr);
        fixed.fields(pods, services).into_iter().zip(now).find(|(old, new)| old != new).map(|(old, _)| old)
    }
}
