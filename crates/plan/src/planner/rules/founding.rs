//! Decides when a cluster may be founded, which is only while it is certain that no machine has ever served.

use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::roster::Founding;

use crate::{Observed, Operation, Payload, Refusal, Step};

/// Returns the founding record for the file's control plane. It reuses the record that a killed run left for the same
/// members, and otherwise makes one with `token`.
pub fn founding(cluster: &Cluster, observed: &Observed, token: String) -> Founding {
    let control_plane_nodes = cluster.nodes().into_iter().filter(NodeDecl::is_control_plane);
    let members = control_plane_nodes
        .filter_map(|node| Some((node.name.clone(), observed.machines.get(&node.name)?.address?)))
        .collect();
    let mut records = observed.reports().filter_map(|(_, report)| report.founding.as_ref());
    records.find(|record| record.members == members).cloned().unwrap_or(Founding { token, members, existing: false })
}

/// Returns the step that founds the cluster, or `None` if it has been founded.
pub fn decide(observed: &Observed, nodes: &[NodeDecl<'_>], cluster: &Name) -> Result<Option<Step>, Refusal> {
    if observed.has_served() {
        return Ok(None);
    }
    for (name, machine) in &observed.machines {
        if let Some(why) = machine.why_unreachable() {
            return Err(Refusal::new(
                format!("{name} may hold this cluster's data, and {why}"),
                "bring it back and run this again; a cluster is founded only when every machine is seen to be blank",
            ));
        }
    }
    let founders: Vec<Name> =
        nodes.iter().filter(|node| node.is_control_plane()).map(|node| node.name.clone()).collect();
    let names = founders.iter().map(Name::as_str).collect::<Vec<_>>().join(", ");
    let reason = format!("no machine holds a cluster, so a new and empty one starts on {names}");
    let step = Step::new(Operation::FoundCluster { cluster: cluster.clone() }, reason);
    Ok(Some(step.sending(Payload::Founders(founders))))
}
