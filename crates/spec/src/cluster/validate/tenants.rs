//! Checks that the user's flags do not undo Pod Security or the ranges of external IPs.

use super::faults::Faults;
use crate::cluster::admission::overriding_flag;
use crate::cluster::{Cluster, DENY_EXTERNAL_IPS, PodSecurity};
use crate::node::Component;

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

/// Warns about a flag that overrides the default level of Pod Security. This is not an error, because a file from
/// before `podSecurity` existed may have such a flag.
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
