//! Decides when a cluster may be founded, which is only while it is certain that no machine has ever served.

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use crate::{Observed, Operation, Refusal, Step};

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
    Ok(Some(Step::new(Operation::FoundCluster { cluster: cluster.clone(), members: founders }, reason)))
}
