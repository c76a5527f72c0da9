//! What is refused before any step.

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::layout;
use kubestead_spec::node::{Authority, File, NodeSpec};

use crate::{Desired, Observed, Refusal};

/// Whether what stands under this cluster's name is provably this cluster.
pub fn ownership(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let name = desired.cluster.name();
    let enrolled = observed.reports().filter_map(|(_, report)| Some(report.enrolment.as_ref()?.cluster));
    let mut owners = observed.owner.into_iter().chain(enrolled);
    let Some(secrets) = &desired.secrets else {
        let cure = "get the file back from git, or from the folder where the cluster was first applied; new keys would not open it";
        return match (
            owners.next(),
            observed.machines.iter().find_map(|(node, machine)| Some((node, machine.doubt()?))),
        ) {
            (Some(id), _) => Err(Refusal::new(
                format!("the cluster {name} exists, with ID {id}, but secrets.sops.yaml does not"),
                cure,
            )),
            (None, Some((node, doubt))) => {
                let cause =
                    format!("secrets.sops.yaml does not exist, and {node} may belong to a cluster already: {doubt}");
                Err(Refusal::new(
                    cause,
                    "bring the machine back; no key is generated until every machine is seen to be blank",
                ))
            }
            (None, None) => Ok(()),
        };
    };
    if secrets.cluster_name != *name {
        let cause = format!("the secrets file beside this one belongs to the cluster {}", secrets.cluster_name);
        let cure = "a cluster cannot be renamed: put the name back, or give the new cluster a folder of its own";
        return Err(Refusal::new(cause, cure).at("metadata.name"));
    }
    match owners.find(|owner| *owner != secrets.cluster_id) {
        Some(other) => Err(Refusal::new(
            format!(
                "the name {name} is taken by another cluster: its ID is {other}, and the secrets file's is {}",
                secrets.cluster_id
            ),
            "use that cluster's secrets.sops.yaml, or choose another name in a new folder",
        )),
        None => Ok(()),
    }
}

/// Edits that a cluster cannot take once it exists.
pub(super) fn supported(desired: &Desired, observed: &Observed, nodes: &[NodeDecl<'_>]) -> Result<(), Refusal> {
    let network = &desired.cluster.spec.network;
    if let Some(roster) = observed.roster.as_ref().filter(|_| observed.has_served()) {
        for (field, old, new) in
            [("podCIDR", roster.pod_cidr, network.pod_cidr), ("serviceCIDR", roster.service_cidr, network.service_cidr)]
        {
            if old != new {
                let cause = format!("network.{field} is immutable: the cluster has {old}");
                return Err(Refusal::new(cause, format!("put {old} back, or make a new cluster"))
                    .at(format!("spec.network.{field}")));
            }
        }
    }
    let version = desired.cluster.spec.version;
    if let Some(running) = observed.specs().map(|spec| spec.kubernetes).find(|running| !version.admits(*running)) {
        let cause = format!("the cluster runs Kubernetes {running}, and changing that is not supported yet");
        return Err(Refusal::new(cause, format!("put {running} back")).at("spec.version"));
    }
    let declared: std::collections::BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
    let members = observed.roster.iter().filter(|_| observed.has_served()).flat_map(|roster| roster.members.keys());
    if let Some(name) = observed.machines.keys().chain(members).find(|name| !declared.contains(name)) {
        let cause = format!("{name} is no longer in the file, and removing a node is not supported yet");
        return Err(
            Refusal::new(cause, "put it back, or run `kubestead destroy` to remove the whole cluster").at("spec")
        );
    }
    Ok(())
}

/// Differences that a plain restart would turn into an outage or a loss. Both specs are redacted.
pub(super) fn in_place(old: &NodeSpec, new: &NodeSpec) -> Result<(), Refusal> {
    let series = |spec: &NodeSpec| spec.binary("etcd").map(|etcd| etcd.series());
    if let Some(((major, minor), _)) = series(old).zip(series(new)).filter(|(old, new)| old != new) {
        let cause = format!("{} runs etcd {major}.{minor}, and moving to another minor is not supported yet", old.name);
        return Err(Refusal::new(cause, "put the source and cluster.lock back as they were").at("spec.artifacts"));
    }
    let trust = Authority::ALL.map(Authority::trust_path);
    let is_key = |(path, file): &(&String, &File)| {
        trust.contains(path) || (matches!(file, File::Secret(_)) && *path != layout::OWN_CERTIFICATE)
    };
    match old.files.iter().filter(is_key).find(|(path, file)| new.files.get(*path).is_some_and(|new| new != *file)) {
        Some((path, _)) => Err(Refusal::new(
            format!("the keys in secrets.sops.yaml differ from those that {} has in {path}", old.name),
            "restore the file from git; replacing keys by hand would lock the cluster out of its own data",
        )),
        None => Ok(()),
    }
}
