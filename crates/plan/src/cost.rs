//! What a cloud's machines, volumes and balancer cost.

use std::collections::BTreeMap;

use crate::{Cost, Observed, Operation, Plan};
use kubestead_spec::Name;
use kubestead_spec::cluster::Cluster;

/// Returns the monthly cost before and after a plan, or `None` if the cloud does not give a price for everything.
pub(crate) fn of(plan: &Plan, cluster: &Cluster, observed: &Observed) -> Option<Cost> {
    let cloud_state = observed.cloud_state.as_ref()?;
    let prices = cloud_state.catalogue.prices.as_ref()?;
    let servers = cloud_state.servers.iter().chain(&cloud_state.claimable);
    let mut kinds: BTreeMap<&Name, &str> = servers.map(|(node, server)| (node, server.kind.as_str())).collect();
    let mut sizes: BTreeMap<&Name, u32> =
        cloud_state.volumes.iter().map(|(node, volume)| (node, volume.size)).collect();
    let total = |kinds: &BTreeMap<&Name, &str>, sizes: &BTreeMap<&Name, u32>, balancer: f64| {
        let machines: f64 =
            kinds.values().map(|kind| cloud_state.catalogue.types.get(*kind)?.monthly).sum::<Option<f64>>()?;
        Some(
            ((balancer + machines + f64::from(sizes.values().sum::<u32>()) * prices.volume_per_gb) * 100.0).round()
                / 100.0,
        )
    };
    let before = total(&kinds, &sizes, prices.balancer.0)?;
    for step in plan.steps() {
        match &step.operation {
            Operation::CreateMachine(node) | Operation::ResizeMachine(node) => {
                let kind = cluster.machine_type(&observed.describe(cluster, node)?);
                kinds.insert(node, kind.unwrap_or(&cloud_state.catalogue.default_type));
            }
            Operation::DeleteMachine { node, .. } => {
                kinds.remove(node);
            }
            Operation::UpdateVolume(node) => {
                sizes.insert(node, observed.describe(cluster, node)?.volume()?.size);
            }
            Operation::DeleteVolume(node) => {
                sizes.remove(node);
            }
            _ => {}
        }
    }
    Some(Cost { currency: prices.currency.clone(), before, after: total(&kinds, &sizes, prices.balancer.1)? })
}
