//! The state of a cluster, as `status` shows it. The JSON form is a stable interface.

mod addons;

use std::net::Ipv4Addr;

use anyhow::Result;
use jiff::Timestamp;
use kubestead_engine::Run;
use kubestead_engine::observe::observe_cluster;
use kubestead_pki::{Certificate, Secrets};
use kubestead_plan::{Observed, serving};
use kubestead_protocol::{ComponentStatus, call};
use kubestead_spec::node::Authority;
use kubestead_spec::{Name, Version};
use serde::Serialize;

pub use self::addons::AddonStatus;
use self::addons::addon_statuses;

#[derive(Debug, Serialize)]
pub struct Status {
    pub healthy: bool,
    /// What the cluster waits for beyond its nodes.
    pub waiting: Vec<String>,
    pub nodes: Vec<NodeStatus>,
    pub certificates: Vec<CertificateEntry>,
    /// The revoked nodes that may still hold a valid certificate.
    pub revoked: Vec<Revocation>,
    /// The newest backup on any control-plane node that answers.
    pub backup: Option<LastBackup>,
    pub warnings: Vec<String>,
    /// The add-ons' states, from their records. A failed add-on does not make the cluster unhealthy.
    pub addons: Vec<AddonStatus>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastBackup {
    pub name: String,
    pub node: Name,
    pub taken_at: Timestamp,
    pub age_seconds: i64,
}

#[derive(Debug, Serialize)]
pub struct Revocation {
    pub name: Name,
    pub until: Timestamp,
}

#[derive(Debug, Serialize)]
pub struct NodeStatus {
    pub name: Name,
    pub address: Option<Ipv4Addr>,
    /// `control-plane` or `worker`.
    pub role: &'static str,
    pub pool: Option<Name>,
    pub version: Option<Version>,
    pub generation: Option<u64>,
    pub healthy: bool,
    pub paused: bool,
    /// Whether it joined by a token, and so is not in the file.
    pub joined: bool,
    pub waiting: Vec<String>,
    pub components: Vec<ComponentStatus>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateEntry {
    pub name: String,
    /// The node that holds the certificate. It is `None` for an authority, and for the user's own certificate.
    pub node: Option<Name>,
    pub not_after: Timestamp,
    /// The seconds until the certificate expires, negative once it has.
    pub seconds_left: i64,
}

fn node_status(observed: &Observed, name: &Name, pool: Option<&Name>) -> NodeStatus {
    let report = observed.report(name);
    let waiting = serving::node_waits(observed, name);
    NodeStatus {
        name: name.clone(),
        address: observed.machines.get(name).and_then(|machine| machine.address).or(observed.recorded_address(name)),
        role: if pool.is_none() { "control-plane" } else { "worker" },
        pool: pool.cloned(),
        version: observed.spec(name).map(|spec| spec.kubernetes),
        generation: report.and_then(|report| Some(report.generation.as_ref()?.number)),
        healthy: waiting.is_empty(),
        paused: observed.is_paused(name),
        joined: observed.is_joined(name),
        waiting,
        components: report.map(|report| report.status.components.clone()).unwrap_or_default(),
    }
}

pub async fn status(run: &Run) -> Result<Status> {
    let observed = observe_cluster(run).await?;
    observed.owner.map_or(Ok(()), |_| run.require_ours(&observed))?;
    let mut status = status_of(run, &observed)?;
    add_pull_status(run, &observed, &mut status).await;
    if observed.api.is_ok() {
        match addon_statuses(run, &observed).await {
            Ok(addons) => status.addons = addons,
            Err(error) => status.warnings.push(format!("cannot tell how the add-ons are: {error:#}")),
        }
    }
    Ok(status)
}

pub fn status_of(run: &Run, observed: &Observed) -> Result<Status> {
    let declared = run.cluster().nodes();
    let mut nodes: Vec<_> =
        declared.iter().map(|node| node_status(observed, &node.name, node.pool.map(|pool| &pool.name))).collect();
    // A node that has been removed from the file is still listed until `apply` removes it from the cluster.
    let known: std::collections::BTreeSet<&Name> = declared.iter().map(|node| &node.name).collect();
    let others = observed.roster.iter().flat_map(|roster| &roster.members).filter(|(name, _)| !known.contains(name));
    nodes.extend(others.map(|(name, member)| node_status(observed, name, member.pool.as_ref())));

    let entry = |name: &str, node: Option<&Name>, not_after: Timestamp| CertificateEntry {
        name: name.into(),
        node: node.cloned(),
        not_after,
        seconds_left: not_after.duration_since(observed.at).as_secs(),
    };
    let mut certificates = Vec::new();
    for (secrets, authority) in
        run.desired.secrets.iter().flat_map(|secrets| Authority::ALL.map(|authority| (secrets, authority)))
    {
        let trusted = Certificate::parse_all(&secrets.trust(authority))?;
        certificates.extend(trusted.iter().map(|found| entry(authority.name(), None, found.not_after)));
    }
    let own = run.cluster().spec.api.certificate.as_ref().and_then(|own| run.desired.files.get(&own.cert_file));
    let own = own.and_then(|pem| Certificate::parse(pem.expose()).ok());
    certificates.extend(own.map(|own| entry("api.certificate", None, own.not_after)));
    for (node, report) in observed.reports().filter(|(node, _)| !observed.is_revoked(node)) {
        certificates
            .extend(report.status.certificates.iter().map(|leaf| entry(&leaf.name, Some(node), leaf.not_after)));
    }
    let revoked = observed.roster.iter().flat_map(|roster| &roster.revoked).filter(|former| former.until > observed.at);
    let revoked = revoked.map(|former| Revocation { name: former.name.clone(), until: former.until }).collect();
    let waiting = Vec::from_iter(serving::cluster_waits(observed));
    let backups = run
        .control_plane(observed)
        .into_iter()
        .filter_map(|(node, machine)| Some((machine.report()?.upkeep.last_backup.as_ref()?, node)));
    let backup = backups.max().map(|(file, node)| LastBackup {
        name: file.name(),
        node: node.clone(),
        taken_at: file.taken_at,
        age_seconds: observed.at.duration_since(file.taken_at).as_secs(),
    });
    let mut warnings = kubestead_plan::warnings::all(&run.desired, observed);
    let rotating = run.desired.secrets.iter().map(Secrets::rotating).filter(|kinds| !kinds.is_empty());
    warnings.extend(rotating.map(|kinds| {
        format!(
            "a rotation is not finished ({}); `kubestead apply` goes on with it",
            kubestead_plan::keys::titles(&kinds)
        )
    }));
    Ok(Status {
        healthy: waiting.is_empty() && nodes.iter().all(|node| node.healthy),
        waiting,
        nodes,
        certificates,
        revoked,
        backup,
        warnings,
        addons: Vec::new(),
    })
}

/// Adds the listed workers that are still to join, and why the hosts' files are not in force.
async fn add_pull_status(run: &Run, observed: &Observed, status: &mut Status) {
    let absent = run.cluster().listed().filter(|host| host.pool.is_some() && !observed.is_joined(host.name));
    status.waiting.extend(absent.map(|host| format!("{} has not joined yet", host.name)));
    status.healthy &= status.waiting.is_empty();
    for node in run
        .cluster()
        .control_plane_nodes()
        .iter()
        .filter(|node| run.cluster().is_pulled() && observed.report(node).is_some())
    {
        if let Ok(pull_status) = run.links.ask(node, &call::introduce()).await {
            status.warnings.extend(pull_status.waiting.map(|reason| format!("on {node}, {reason}")));
        }
    }
}
