//! The steps that upgrade the control plane, one hop at a time and within the version skew policy.

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_spec::survey::numbers;
use kubestead_spec::{Name, Version, VersionRequest};

use super::generations::Comparer;
use super::{pools, retirement, rollout};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{BackupReason, Binaries, Operation, Part, Refusal, Step};

/// The oldest etcd that can safely be upgraded to 3.6. From an older one, the upgrade could bring removed members back.
const FIT_FOR_3_6: [u32; 3] = [3, 5, 26];

/// One move of the API servers.
#[derive(Clone, Copy)]
struct Hop {
    from: VersionRequest,
    to: VersionRequest,
}

/// Plans the upgrade of etcd and the API servers. Afterwards every API server runs the file's version, and the kubelets
/// and kube-proxy are still to follow.
pub fn upgrade(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    workers: &[&NodeDecl<'_>],
    removed: &[Name],
) -> Result<Segment, Blocker> {
    let route = &wanted.route;
    let Some(running) = route.from else { return Ok(Segment::default()) };
    if !route.is_settled {
        require_whole_control_plane(picture, &format!("Kubernetes {}", route.target()))?;
    }
    let mut draft = Draft::starting_from(picture);
    let mut from = VersionRequest::from(running);
    for to in route.hops.iter().copied() {
        let hop = Hop { from, to };
        if to.minor > from.minor {
            draft.add(keep_skew(wanted, draft.picture(), control_plane, workers, removed, hop)?);
        }
        draft.add(upgrade_etcd(wanted, draft.picture(), control_plane, to)?);
        draft.add(upgrade_api_servers(wanted, draft.picture(), control_plane, hop)?);
        from = to;
    }
    Ok(draft.finish())
}

/// Lets the operator's new leader finish the hop that a lost leader began, although an upgrade otherwise needs every
/// control-plane node. This is safe because no API server can be more than that hop behind.
pub fn finish_hop(wanted: &Wanted<'_>, picture: &Picture<'_>, declared: &[NodeDecl<'_>]) -> Result<Segment, Blocker> {
    let release = wanted.route.hops[0];
    let control_plane = declared.iter().filter(|node| node.is_control_plane());
    let (live, silent): (Vec<_>, Vec<_>) = control_plane.partition(|node| picture.is_reachable(&node.name));
    let is_unattended = wanted.orders.last.is_some() && wanted.orders.replace.is_empty();
    let is_begun = picture.observed.specs().filter_map(NodeSpec::api_version).any(|api| release.admits(api));
    let is_unfinished = wanted.route.from.is_some_and(|from| from.minor < release.minor);
    if is_unattended && !silent.is_empty() && is_begun && is_unfinished {
        return rollout::roll(wanted, picture, &live, Binaries { release, part: Part::ControlPlane });
    }
    Ok(Segment::default())
}

fn require_whole_control_plane(picture: &Picture<'_>, target: &str) -> Result<(), Refusal> {
    for (name, _) in picture.roster.control_plane().filter(|(name, _)| !picture.is_retired(name)) {
        if let Some(why) = picture.why_unreachable(name) {
            return Err(Refusal::new(
                format!("the upgrade to {target} needs every control-plane node, but for {name} {why}"),
                "nothing was changed; bring it back, replace it, or drop it with --forget",
            ));
        }
    }
    Ok(())
}

/// Returns the minor version of a node's kubelet. It comes from the node's spec, or from its Node object if the node
/// does not answer.
fn kubelet_minor(picture: &Picture<'_>, name: &Name) -> Option<u16> {
    if let Some(spec) = picture.spec(name) {
        return Some(spec.kubernetes.minor);
    }
    if picture.is_retired(name) || picture.is_reachable(name) {
        return None;
    }
    let reported = picture.observed.node_object(name)?.kubelet_version()?;
    u16::try_from(*numbers(reported).get(1)?).ok()
}

/// Returns whether a node's kubelet would be further behind the API servers after a hop than the skew policy allows.
fn would_lag(picture: &Picture<'_>, name: &Name, hop: Hop) -> bool {
    kubelet_minor(picture, name).is_some_and(|minor| minor + Version::SKEW < hop.to.minor)
}

/// Upgrades the kubelets that would fall too far behind to the release that the hop starts from. Other kubelets skip
/// the hop, as the skew policy allows.
fn keep_skew(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    workers: &[&NodeDecl<'_>],
    removed: &[Name],
    hop: Hop,
) -> Result<Segment, Blocker> {
    let lags = |node: &&NodeDecl<'_>| would_lag(picture, &node.name, hop);
    let lagging_members: Vec<_> = control_plane.iter().copied().filter(lags).collect();
    let lagging_workers: Vec<_> = workers.iter().copied().filter(lags).collect();
    let binaries = Binaries { release: hop.from, part: Part::Whole };

    let mut draft = Draft::starting_from(picture);
    draft.add(rollout::roll(wanted, picture, &lagging_members, binaries)?);
    draft.add(pools::roll_pools(wanted, draft.picture(), &lagging_workers, binaries, removed)?);
    let leaving: Vec<Name> = removed.iter().filter(|name| would_lag(draft.picture(), name, hop)).cloned().collect();
    draft.add(retirement::retire_removed(wanted, draft.picture(), workers, &leaving)?);

    if let Some(name) = picture.roster.members.keys().find(|name| would_lag(draft.picture(), name, hop)) {
        let cause = format!(
            "{name} does not answer, and its kubelet would be more than {} minors behind {}",
            Version::SKEW,
            hop.to
        );
        let cure = format!("nothing was changed; bring it back, or drop it with --forget {name}");
        return Err(Refusal::new(cause, cure).into());
    }
    Ok(draft.finish())
}

/// Returns the major and minor version, as in (3, 5) for `3.5.16-4`.
fn series(version: &str) -> (u32, u32) {
    let mut numbers = numbers(version).into_iter();
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

fn require_safe_etcd_upgrade(old: &str, new: &str, release: VersionRequest) -> Result<(), Refusal> {
    let refuse = |cause: String, cure: &str| Err(Refusal::new(cause, cure).at("spec.artifacts"));
    let (major, minor) = series(old);
    if series(new) != (major, minor + 1) {
        let cure = "put the source and cluster.lock back; etcd only goes forward, by one minor at a time";
        return refuse(format!("the cluster runs etcd {old}, and Kubernetes {release} comes with {new}"), cure);
    }
    if numbers(old).as_slice() < FIT_FOR_3_6.as_slice() {
        let cure = "first apply the source `upstream` with Kubernetes 1.33 or older, which brings etcd 3.5.32";
        return refuse(format!("etcd {old} cannot safely go to {new}: that takes 3.5.26 or later"), cure);
    }
    Ok(())
}

/// Plans an upgrade to the next minor of etcd, if `release` needs one. That cannot be undone, so it gets a generation of
/// its own.
fn upgrade_etcd(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    release: VersionRequest,
) -> Result<Segment, Blocker> {
    let Some(first) = control_plane.first() else { return Ok(Segment::default()) };
    let locked = wanted.releases.get(release, picture.observed.arch(&first.name))?;
    let Some((new, _)) = locked.binary("etcd") else { return Ok(Segment::default()) };
    let mut running = control_plane.iter().filter_map(|node| picture.spec(&node.name)?.binary("etcd"));
    let Some(old) = running.find(|old| series(&old.version) != series(new)) else { return Ok(Segment::default()) };

    require_safe_etcd_upgrade(&old.version, new, release)?;
    require_whole_control_plane(picture, &format!("etcd {new}"))?;
    let (major, minor) = series(new);
    let backup = BackupReason::BeforeEtcdUpgrade(major, minor);
    back_up_and_roll(wanted, picture, control_plane, Binaries { release, part: Part::Etcd }, Component::Etcd, backup)
}

fn upgrade_api_servers(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    Hop { from, to }: Hop,
) -> Result<Segment, Blocker> {
    let mut running = control_plane.iter().filter_map(|node| picture.spec(&node.name)?.api_version());
    if running.all(|version| to.admits(version)) {
        return Ok(Segment::default());
    }
    // The backup's name has the patch version only if the minor stays the same.
    let named = if to.minor == from.minor { to } else { VersionRequest { patch: None, ..to } };
    let binaries = Binaries { release: to, part: Part::ControlPlane };
    back_up_and_roll(wanted, picture, control_plane, binaries, Component::ApiServer, BackupReason::BeforeUpgrade(named))
}

/// Rolls out binaries that upgrade `component`. Every member takes a backup first, unless the upgrade has begun.
fn back_up_and_roll(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    binaries: Binaries,
    component: Component,
    reason: BackupReason,
) -> Result<Segment, Blocker> {
    let mut comparer = Comparer::new(wanted, binaries);
    let mut due = 0;
    for node in control_plane {
        let Some(difference) = comparer.difference(picture, node)? else { continue };
        if difference.changes.iter().any(|change| change.setting.is_binary_of(component)) {
            due += 1;
        }
    }
    let names = control_plane.iter().map(|node| &node.name);
    let running = names.clone().filter(|name| picture.spec(name).is_some() && !picture.is_fresh(name)).count();

    let mut draft = Draft::starting_from(picture);
    if due > 0 && due >= running {
        let voters = names.filter(|name| picture.is_live_voter(name));
        draft.stage(voters.enumerate().map(|(index, node)| {
            Step::new(Operation::BackUp { node: node.clone(), reason, upload: index == 0 }, format!("as {reason}"))
        }));
    }
    draft.add(rollout::roll(wanted, draft.picture(), control_plane, binaries)?);
    Ok(draft.finish())
}
