//! The two records that tie a folder to its cluster. The cluster records what was last applied, and the lock records
//! which cluster and revision the folder belongs to.

use kubestead_spec::Digest;
use kubestead_spec::applied::{Applied, Checkout, Revision};
use kubestead_spec::cluster::{Cluster, Provider};
use kubestead_spec::lock::{Basis, Founded, Lock};
use serde_json::{Value, json};

use crate::{Desired, Job, Observed, Recorded};

/// Returns whether the current folder would apply exactly what was applied last.
pub fn is_applied(recorded: &Recorded, desired: &Desired, observed: &Observed) -> bool {
    let has_same_files =
        |revision: &Revision| revision.files == named_files(desired) && revision.addons == observed.addon_files;
    recorded.applied.revision.as_ref().is_some_and(has_same_files)
        && recorded.named_like(&desired.cluster).as_ref() == Some(&desired.cluster)
}

/// Returns the hash of the files that the cluster file names. The CA's files are left out, since the user may delete
/// them once the secrets file holds the CA.
pub fn named_files(desired: &Desired) -> Digest {
    let named = desired.cluster.named_files().into_iter().filter(|(field, _)| !field.starts_with("spec.pki."));
    let contents: Vec<_> = named.map(|(_, name)| desired.files.get(name).map(|content| content.expose())).collect();
    Digest::of(json!(contents).to_string().as_bytes())
}

/// The details that a run supplies for a new revision.
pub struct Author {
    pub id: String,
    pub by: String,
    pub checkout: Option<Checkout>,
}

/// Returns whether a run must record a new revision, which puts every other folder behind. `kubestead apply` records
/// one if the folder differs from the record. So does a restore onto nodes that have no record, or any folder would
/// pass for current afterwards.
pub fn needs_revision(desired: &Desired, observed: &Observed) -> bool {
    let recorded = observed.recorded.as_ref();
    match desired.orders.job {
        _ if desired.orders.last.is_some() || desired.cluster.is_pulled() => false,
        None => !recorded.is_some_and(|recorded| is_applied(recorded, desired, observed)),
        Some(Job::Restore) => recorded.is_none(),
        Some(Job::Keys | Job::Admins | Job::Nodes) => false,
    }
}

/// Returns the record to keep once a run has no steps left.
pub fn finished(desired: &Desired, applied: Applied) -> Applied {
    match applied.former {
        Some(_) if desired.orders.job.is_none() => Applied { serial: applied.serial + 1, former: None, ..applied },
        _ => applied,
    }
}

/// Returns the record to keep once this file is in force. The caller gives `author` if a new revision is needed.
pub fn next(desired: &Desired, observed: &Observed, file: Value, author: Option<Author>) -> Applied {
    let old = observed.recorded.as_ref();
    let has_file = |old: &&Recorded| old.named_like(&desired.cluster).as_ref() == Some(&desired.cluster);
    if let Some(old) = old.filter(has_file)
        && author.is_none()
    {
        // A file that only the API has published has no serial yet.
        return Applied { serial: old.applied.serial.max(1), ..old.applied.clone() };
    }
    // A restore reuses the lock's revision, so that folders which were current before the disaster stay current.
    let restored = if desired.orders.job == Some(Job::Restore) { desired.lock.revision.as_ref() } else { None };
    let former = old.and_then(|old| match &old.applied.former {
        None if desired.orders.job.is_none() && !has_file(&old) => Some(old.applied.file.clone()),
        former => former.clone(),
    });
    let revision = author.map(|Author { id, by, checkout }| Revision {
        id: restored.map_or(id, |basis| basis.id.clone()),
        by,
        at: observed.at,
        files: named_files(desired),
        addons: observed.addon_files,
        checkout,
    });
    Applied {
        serial: old.map_or(0, |old| old.applied.serial) + 1,
        file,
        former,
        revision: revision.or_else(|| old?.applied.revision.clone()),
    }
}

/// Describes where a file's cluster runs, for use in messages.
pub fn place(cluster: &Cluster) -> String {
    match &cluster.spec.provider {
        Provider::Local(_) => "in local containers".into(),
        Provider::Host(_) => "on the machine that ran the command".into(),
        Provider::Hetzner(hetzner) => format!("at Hetzner Cloud in {}", hetzner.location),
        Provider::Aws(aws) => format!("at AWS in {}", aws.region),
        Provider::Ssh(_) | Provider::Pull(_) => {
            let hosts = cluster.spec.control_plane.hosts.iter().flatten();
            let addresses: Vec<&str> = hosts.map(|host| host.address.as_str()).collect();
            if addresses.is_empty() { "on this host".into() } else { format!("on {}", addresses.join(", ")) }
        }
    }
}

/// Returns the lock for a folder whose cluster has been founded, and is about to get the record `applied`.
pub fn lock(desired: &Desired, observed: &Observed, applied: &Applied) -> Lock {
    let mut lock = desired.lock.clone();
    lock.founded = desired.secrets.as_ref().map(|secrets| Founded {
        name: secrets.cluster_name.clone(),
        id: secrets.cluster_id,
        place: place(&desired.cluster),
        is_being_destroyed: false,
    });
    let before = observed.recorded.as_ref().and_then(|recorded| recorded.applied.revision.as_ref());
    // A command other than `apply` has not compared the add-ons, so it cannot say that the folder has caught up.
    if let Some(revision) = &applied.revision
        && (desired.orders.job.is_none() || before.is_none())
        && lock.revision.as_ref().is_none_or(|basis| basis.id != revision.id)
    {
        let parent = before.map(|before| before.id.clone()).filter(|id| *id != revision.id);
        lock.revision = Some(Basis { id: revision.id.clone(), parent });
    }
    lock
}
