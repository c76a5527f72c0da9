//! What the API servers admit, once the user's own flags are taken into account.

use std::net::IpAddr;

use super::{ADMISSION_CONFIG_FLAG, Cluster, DENY_EXTERNAL_IPS, NodeDecl, PodSecurity, Tuning};
use crate::node::Component;

/// Returns the user's flag that keeps an API server from enforcing `podSecurity`, if there is one.
pub(super) fn overriding_flag(api_server: &Tuning) -> Option<&'static str> {
    if api_server.flags.contains_key(ADMISSION_CONFIG_FLAG) {
        return Some(ADMISSION_CONFIG_FLAG);
    }
    api_server.lists("disable-admission-plugins", "PodSecurity").then_some("disable-admission-plugins")
}

impl Cluster {
    /// Returns whether the user's settings for each API server have this property.
    fn every_api_server(&self, holds: impl Fn(&Tuning) -> bool) -> bool {
        let settings = |name| self.tuning(&NodeDecl { name, pool: None, host: None }, Component::ApiServer);
        self.control_plane_nodes().into_iter().all(|name| holds(&settings(name)))
    }

    /// Returns the level that Kubestead enforces in a namespace with no label.
    pub fn pod_security(&self) -> PodSecurity {
        let is_overridden = self.every_api_server(|settings| overriding_flag(settings).is_some());
        if is_overridden { PodSecurity::Privileged } else { self.spec.pod_security }
    }

    /// Returns whether a Service may take this address as a new external IP.
    pub fn allows_external_ip(&self, address: IpAddr) -> bool {
        match self.spec.network.external_ips.as_slice() {
            [] => self.every_api_server(|settings| settings.lists("disable-admission-plugins", DENY_EXTERNAL_IPS)),
            ranges => ranges.iter().any(|range| range.contains(address)),
        }
    }
}
