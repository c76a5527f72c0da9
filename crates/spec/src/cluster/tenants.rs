//! What a cluster's users may do: the level of Pod Security, and external IPs on Services.

use std::fmt;
use std::net::IpAddr;

use super::validate::Faults;
use super::{Cluster, NodeDecl, Tuning};
use crate::node::Component;

/// The API server's flag for the file that configures its admission plugins.
pub const ADMISSION_CONFIG_FLAG: &str = "admission-control-config-file";
/// The admission plugin that denies every new external IP.
pub const DENY_EXTERNAL_IPS: &str = "DenyServiceExternalIPs";

blocks! {
    /// A level of the Pod Security Standards. Each is stricter than the one before.
    #[derive(Default, Copy, Eq, PartialOrd, Ord)]
    pub enum PodSecurity {
        /// Every pod is admitted.
        Privileged,
        /// No pod gets the host's files, namespaces or ports, or more than the usual capabilities.
        #[default]
        Baseline,
        /// Every pod must also run as another user than root, and drop its capabilities.
        Restricted,
    }
}

impl fmt::Display for PodSecurity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Privileged => "privileged",
            Self::Baseline => "baseline",
            Self::Restricted => "restricted",
        })
    }
}

impl Tuning {
    /// Returns whether a flag that takes comma-separated items has this one.
    pub fn lists(&self, flag: &str, item: &str) -> bool {
        self.flags.get(flag).is_some_and(|given| given.joined().split(',').any(|listed| listed == item))
    }
}

/// Returns the user's flag that keeps an API server from enforcing `podSecurity`, if there is one.
fn overriding_flag(api_server: &Tuning) -> Option<&'static str> {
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

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    for layer in cluster.layers() {
        let Some(api_server) = layer.tuning(Component::ApiServer) else { continue };
        let path = |flag: &str| format!("{}.apiServer.flags.{flag}", layer.path);
        if let Some(flag) = overriding_flag(api_server)
            && cluster.spec.pod_security == PodSecurity::Restricted
        {
            faults.add(
                path(flag),
                format!("with this --{flag}, `podSecurity: restricted` would have no effect"),
                "remove one of the two",
            );
        }
        let enabled = "enable-admission-plugins";
        if api_server.lists(enabled, DENY_EXTERNAL_IPS) && !cluster.spec.network.external_ips.is_empty() {
            faults.add(
                path(enabled),
                format!("{DENY_EXTERNAL_IPS} would deny the addresses in network.externalIPs too"),
                "take it out of this flag; addresses outside those ranges are denied without it",
            );
        }
    }
}

/// A file from before `podSecurity` may have such a flag, so the default level only gets a warning.
pub(super) fn warning(cluster: &Cluster) -> Option<String> {
    if cluster.spec.pod_security != PodSecurity::Baseline {
        return None;
    }
    let flag = cluster.layers().iter().find_map(|layer| overriding_flag(layer.tuning(Component::ApiServer)?))?;
    Some(format!(
        "because of your --{flag}, Kubestead does not enforce Pod Security `baseline`: remove that flag, or set \
         `podSecurity: privileged` to leave Pod Security to your own configuration"
    ))
}
