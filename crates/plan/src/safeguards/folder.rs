//! Checks that the user's folder is current, and that it belongs to the cluster that the run has found.

use std::fmt::Write as _;

use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::Founded;
use kubestead_spec::{ClusterId, Name, resource};

use crate::{Desired, Disruption, Machine, Observed, Permits, Plan, Refusal};
use crate::{Recorded, record};

/// The most entries that a list in a refusal shows. Any further ones are only counted.
const LISTED: usize = 12;

fn list(text: &mut String, heading: &str, lines: &[String]) {
    if !lines.is_empty() {
        let _ = write!(text, "\n{heading}:");
    }
    for line in lines.iter().take(LISTED) {
        let _ = write!(text, "\n  {line}");
    }
    if lines.len() > LISTED {
        let _ = write!(text, "\n  and {} more", lines.len() - LISTED);
    }
}

/// Returns the parts of the folder that differ from what was last applied.
fn differences(desired: &Desired, observed: &Observed, recorded: &Recorded) -> Vec<String> {
    let mut parts = match recorded.named_like(&desired.cluster) {
        Some(mut applied) => {
            // A restore has replaced the file's version with the backup's, so the version is not compared.
            if desired.orders.restore.is_some() {
                applied.spec.version = desired.cluster.spec.version;
            }
            let fields = resource::differences(&applied, &desired.cluster);
            if fields.is_empty() && applied.spec != desired.cluster.spec {
                vec!["the order of a list".into()]
            } else {
                fields
            }
        }
        None => vec!["the cluster file".into()],
    };
    if let Some(revision) = &recorded.applied.revision {
        if revision.files != record::named_files(desired) {
            parts.push("the files that the cluster file names".into());
        }
        if observed.addon_files.is_some_and(|own| Some(own) != revision.addons) {
            parts.push("the files of the add-ons".into());
        }
    }
    parts
}

/// Refuses a folder that differs from the last applied revision and has never seen that revision. `plan` is what the
/// run would do, and the refusal lists its disruptive steps.
pub fn require_current(desired: &Desired, observed: &Observed, plan: Option<&Plan>) -> Result<(), Refusal> {
    let Some(recorded) = &observed.recorded else { return Ok(()) };
    let Some(revision) = &recorded.applied.revision else { return Ok(()) };
    // A run on a node is exempt: the operator follows the resource, and pull mode follows the files that every host
    // has.
    let is_on_node = desired.orders.last.is_some();
    if is_on_node || desired.orders.overwrite || recorded.is_known_to(&desired.lock) || recorded.is_in_history {
        return Ok(());
    }
    let parts = differences(desired, observed, recorded);
    if parts.is_empty() {
        return Ok(());
    }
    let source = revision.checkout.as_ref().map_or(String::new(), |checkout| {
        let edits = if checkout.edits.is_empty() { "" } else { " with uncommitted edits" };
        format!(", from the commit {:.12}{edits}", checkout.commit)
    });
    let mut cause = format!(
        "this folder is behind the cluster: {} applied a change at {:.0}{source}, which this folder has not seen",
        revision.by, revision.at
    );
    list(&mut cause, "It differs from what was applied in", &parts);
    let steps = plan.into_iter().flat_map(Plan::shown).filter(|step| step.disruption != Disruption::None);
    let steps: Vec<String> =
        steps.map(|step| format!("{} {}: {}", step.action(), step.target(), step.reason)).collect();
    list(&mut cause, "This run would undo that, with these steps among others", &steps);
    let history = if revision.checkout.is_some() { " (a shallow clone needs its history too)" } else { "" };
    Err(Refusal::new(
        cause,
        format!(
            "no node was changed; bring the folder up to date with its cluster.lock, as with `git pull`{history}. \
             To put this folder in force instead, run `kubestead apply --overwrite`"
        ),
    ))
}

/// Refuses a file that lists none of the hosts on which its cluster runs. Such a file is in a copy of another cluster's
/// folder.
pub fn require_own_hosts(cluster: &Cluster, observed: &Observed) -> Result<(), Refusal> {
    if !cluster.spec.provider.borrows() || cluster.is_pulled() {
        return Ok(());
    }
    let is_ours = |machine: &Machine| machine.owner().is_some_and(|stamp| Some(stamp.cluster) == observed.owner);
    let login = |name: &Name| observed.roster.as_ref()?.members.get(name)?.login.as_ref();
    let nodes = cluster.nodes();
    let shares_one = nodes.iter().any(|node| {
        observed.machines.get(&node.name).is_some_and(is_ours)
            || login(&node.name).zip(node.host).is_some_and(|(recorded, host)| recorded.is_same(host))
    });
    let live = observed.reports().filter(|(name, report)| report.has_served() && !observed.is_joined(name));
    let live: Vec<String> = live
        .map(|(name, _)| login(name).map_or(name.to_string(), |login| format!("{name} at {}", login.address)))
        .collect();
    if shares_one || live.is_empty() {
        return Ok(());
    }
    let mut cause = format!("the file shares no host with the live cluster {}", cluster.name());
    list(&mut cause, "This folder's secrets and lock belong to the cluster that runs on", &live);
    Err(Refusal::new(
        cause,
        "nothing was changed. For a new cluster from a copied folder, remove secrets.sops.yaml and cluster.lock from \
         the copy, and give it another name. To move this cluster, add the new hosts first, and remove the old ones \
         in a second `apply`",
    ))
}

/// Returns the lock's record that this folder's cluster has been founded. A record of another cluster is ignored.
pub fn founded(desired: &Desired) -> Option<&Founded> {
    desired.lock.founded.as_ref().filter(|founded| match &desired.secrets {
        Some(secrets) => secrets.cluster_id == founded.id,
        None => founded.name == *desired.cluster.name(),
    })
}

/// Returns whether every existing machine answers, and none has ever been a node.
fn is_vacant(observed: &Observed) -> bool {
    !observed.has_served() && observed.machines.values().all(|machine| machine.why_unreachable().is_none())
}

fn not_found(desired: &Desired, founded: &Founded) -> String {
    format!(
        "cluster.lock says that the cluster {} was founded {}, with the ID {}, but no machine of it is found {}",
        founded.name,
        founded.place,
        founded.id,
        record::place(&desired.cluster)
    )
}

/// Returns whether `--start-over` takes effect. If anything still has the cluster's ID, that must be destroyed first.
pub fn starts_over(desired: &Desired, observed: &Observed) -> bool {
    desired.orders.start_over && observed.owner.is_none() && is_vacant(observed)
}

/// Refuses to found a cluster in the place of one that the lock remembers.
pub fn require_found(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let Some(founded) = founded(desired) else { return Ok(()) };
    if !is_vacant(observed) || desired.orders.restore.is_some() {
        return Ok(());
    }
    let anew = match observed.owner {
        _ if desired.cluster.is_pulled() => "wipe the hosts and give them new secrets",
        Some(_) => "run `kubestead destroy` to remove what is left of it, and then `kubestead apply --start-over`",
        None => "run `kubestead apply --start-over`, which makes a new ID and new keys",
    };
    Err(Refusal::new(
        not_found(desired, founded),
        format!(
            "nothing was changed; check the provider, the hosts and the cloud's account. If the machines are lost, \
             `kubestead restore` brings the cluster back from a backup. For a new and empty cluster, {anew}"
        ),
    ))
}

/// Refuses a `destroy` that may be looking in the wrong place, or at the wrong cluster. `id` is the value of
/// `--cluster-id`.
pub fn require_destroyable(
    desired: &Desired,
    observed: &Observed,
    id: Option<ClusterId>,
    permits: Permits,
) -> Result<(), Refusal> {
    if let Some(founded) = founded(desired).filter(|founded| id != Some(founded.id))
        && observed.owner.is_none()
        && is_vacant(observed)
    {
        return Err(Refusal::new(
            not_found(desired, founded),
            format!(
                "nothing was deleted, and it may still run; check the provider, the hosts and the cloud's account. \
                 If you know that it is gone, pass --cluster-id {} to clear its records",
                founded.id
            ),
        ));
    }
    require_own_hosts(&desired.cluster, observed)?;
    if !permits.overwrite && id.is_none() {
        require_current(desired, observed, None).map_err(|mut refusal| {
            refusal.why.cure = "nothing was deleted; bring the folder up to date and look at what has been added, \
                or pass --overwrite to destroy that too"
                .into();
            refusal
        })?;
    }
    if super::is_protected(desired, observed) && !permits.unprotect {
        let cause = format!("the cluster {} is protected", desired.cluster.name());
        return Err(Refusal::new(cause, "nothing was deleted; pass --unprotect if you mean it"));
    }
    let may_have_record = founded(desired).is_some_and(|founded| !founded.is_being_destroyed);
    let control_plane_nodes = observed.control_plane_nodes(&desired.cluster);
    let why_unreachable = |name: &Name| Some(format!("{name}: {}", observed.machines.get(name)?.why_unreachable()?));
    let silent: Vec<String> = control_plane_nodes.iter().filter_map(why_unreachable).collect();
    // Borrowed hosts are exempt here, since `plan_destroy` refuses a host that cannot be wiped.
    let is_unknown = observed.recorded.is_none() && !silent.is_empty() && !desired.cluster.spec.provider.borrows();
    if may_have_record && is_unknown && id.is_none() && !permits.unprotect {
        let mut cause = "no control-plane node can say whether the cluster is protected, or give a backup".to_owned();
        list(&mut cause, "These do not answer", &silent);
        return Err(Refusal::new(cause, "nothing was deleted; bring one back, or pass --unprotect if you mean it"));
    }
    Ok(())
}
