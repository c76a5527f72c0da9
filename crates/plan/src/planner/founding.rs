//! When a cluster may be founded: only while every machine provably has never served.

use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::roster::Founding;

use crate::{Action, Observed, Refusal, Step};

/// The record for the file's control plane: the one that a killed run left, else one with this token.
pub fn founding(cluster: &Cluster, observed: &Observed, token: String) -> Founding {
    let planes = cluster.nodes().into_iter().filter(NodeDecl::is_control_plane);
    let members =
        planes.filter_map(|node| Some((node.name.clone(), observed.machines.get(&node.name)?.address?))).collect();
    let mut records = observed.reports().filter_map(|(_, report)| report.founding.as_ref());
    records.find(|record| record.members == members).cloned().unwrap_or(Founding { token, members })
}

pub(super) fn decide(observed: &Observed, nodes: &[NodeDecl<'_>], cluster: &Name) -> Result<Option<Step>, Refusal> {
    let planes: Vec<&Name> = nodes.iter().filter(|node| node.is_control_plane()).map(|node| &node.name).collect();
    if observed.has_served() {
        return planes.iter().try_for_each(|name| is_member(observed, name)).map(|()| None);
    }
    if let Some((name, doubt)) = observed.machines.iter().find_map(|(name, machine)| Some((name, machine.doubt()?))) {
        let cause = format!("{name} may hold this cluster's data, and {doubt}");
        return Err(Refusal::new(
            cause,
            "bring it back and run this again; a cluster is founded only when every machine is seen to be blank",
        ));
    }
    let names: Vec<&str> = planes.iter().map(|name| name.as_str()).collect();
    Ok(Some(Step::new(
        Action::FoundCluster,
        cluster,
        format!("no machine holds a cluster, so a new and empty one starts on {}", names.join(", ")),
    )))
}

fn is_member(observed: &Observed, name: &Name) -> Result<(), Refusal> {
    let machine = observed.machines.get(name);
    let belongs =
        |report: &kubestead_protocol::Report| report.founding.is_some() || report.has_etcd_data || report.had_etcd_data;
    if machine.is_some_and(|machine| machine.doubt().is_some() || machine.report().is_some_and(belongs)) {
        return Ok(());
    }
    if observed.roster.as_ref().is_some_and(|roster| !roster.members.contains_key(name)) {
        let cause = format!("adding {name} to the control plane of a running cluster is not supported yet");
        return Err(Refusal::new(cause, "put the control plane back as it was").at("spec.controlPlane"));
    }
    Err(Refusal::new(
        format!("the control-plane node {name} has lost its disk, and replacing one is not supported yet"),
        "no new cluster is founded over the old one: restore the node's disk, or run `kubestead destroy` to start afresh",
    ))
}
