//! Refuses an add-on whose objects the API server would deny.

use kubestead_spec::cluster::Cluster;

use super::Demands;
use super::{Addon, declared};
use crate::pod_security::{self};
use crate::{Desired, Observed, Refusal};

fn check_external_ips(cluster: &Cluster, addon: &Addon, demands: &Demands) -> Result<(), Refusal> {
    let denied = demands.new_external_ips.iter().find(|(_, address)| !cluster.allows_external_ip(*address));
    let Some((service, _)) = denied else { return Ok(()) };
    // The address is not quoted, since it may come from an encrypted file.
    let cause = format!("the add-on {} gives {service} an external IP that the cluster would deny", addon.name);
    Err(Refusal::new(cause, "add a range with that address to network.externalIPs").at(&addon.field))
}

/// Refuses an add-on whose objects would be denied. Otherwise returns the warnings for the plan.
pub(crate) fn check_demands(desired: &Desired, observed: &Observed) -> Result<Vec<String>, Refusal> {
    for addon in declared(&desired.cluster, observed) {
        if let Some(demands) = observed.addon_demands.get(&addon.name) {
            check_external_ips(&desired.cluster, &addon, demands)?;
        }
    }
    pod_security::check_addons(desired, observed)
}
