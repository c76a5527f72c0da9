//! The steps that upgrade the control plane, one hop at a time and within the version skew policy.

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_spec::survey::numbers;
use kubestead_spec::{Name, Version, VersionRequest};

use super::draft::Draft;
use crate::{BackupReason, Binaries, Operation, Part, Refusal, Step};

/// The oldest etcd that can safely be upgraded to 3.6. From an older one, the upgrade could bring removed members back.
const FIT_FOR_3_6: [u32; 3] = [3, 5, 26];

fn etcd_version(spec: &NodeSpec) -> Option<&str> {
    spec.binary("etcd").map(|etcd| etcd.version.as_str())
}

/// Returns the major and minor version, as in (3, 5) for `3.5.16-4`.
fn series(version: &str) -> (u32, u32) {
    let mut numbers = numbers(version).into_iter();
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

impl<'a> Draft<'a> {
    /// Returns the minor version of a node's kubelet. It comes from the node's spec, or from its Node object if the
    /// node does not answer.
    fn kubelet_minor(&self, name: &Name) -> Option<u16> {
        let reported = || {
            let text = self.observed.node_object(name)?["status"]["nodeInfo"]["kubeletVersion"].as_str()?;
            u16::try_from(*numbers(text).get(1)?)
                .ok()
                .filter(|_| !self.retired.contains(name) && self.why_unreachable(name).is_some())
        };
        self.spec(name).map(|spec| spec.kubernetes.minor).or_else(reported)
    }

    /// Takes a backup on every member, but only while none has the new binary of this component.
    fn back_up(
        &mut self,
        control_plane_nodes: &[&NodeDecl<'a>],
        binaries: Binaries,
        reason: BackupReason,
        component: Component,
    ) -> Result<(), Refusal> {
        let mut due = 0;
        for node in control_plane_nodes {
            let Some(difference) = self.peek(node, binaries)? else { continue };
            if difference.changes.iter().any(|change| change.setting.is_binary_of(component)) {
                due += 1;
            }
        }
        let old = control_plane_nodes
            .iter()
            .filter(|node| self.spec(&node.name).is_some() && !self.fresh.contains(&node.name));
        if due == 0 || due < old.count() {
            return Ok(());
        }
        let mut steps = Vec::new();
        for node in control_plane_nodes.iter().filter(|node| self.is_voting(&node.name)) {
            let operation = Operation::BackUp { node: node.name.clone(), reason, upload: steps.is_empty() };
            steps.push(Step::new(operation, format!("as {reason}")));
        }
        self.plan.stage(steps);
        Ok(())
    }

    /// Plans an upgrade to the next minor of etcd, if `release` needs one. That cannot be undone, so it gets a
    /// generation of its own.
    fn upgrade_etcd(&mut self, control_plane_nodes: &[&NodeDecl<'a>], release: VersionRequest) -> Result<(), Refusal> {
        let Some(first) = control_plane_nodes.first() else { return Ok(()) };
        let locked = self.release(release, self.observed.arch(&first.name))?;
        let Some((new, _)) = locked.binary("etcd") else { return Ok(()) };

        let mut running = control_plane_nodes.iter().filter_map(|node| etcd_version(self.spec(&node.name)?));
        let Some(old) = running.find(|old| series(old) != series(new)) else { return Ok(()) };
        let (major, minor) = series(new);
        let refuse = |cause: String, cure: &str| Err(Refusal::new(cause, cure).at("spec.artifacts"));
        if (major, minor) != (series(old).0, series(old).1 + 1) {
            let cure = "put the source and cluster.lock back; etcd only goes forward, by one minor at a time";
            return refuse(format!("the cluster runs etcd {old}, and Kubernetes {release} comes with {new}"), cure);
        }
        if numbers(old).as_slice() < FIT_FOR_3_6.as_slice() {
            let cure = "first apply the source `upstream` with Kubernetes 1.33 or older, which brings etcd 3.5.32";
            return refuse(format!("etcd {old} cannot safely go to {new}: that takes 3.5.26 or later"), cure);
        }
        self.require_all(&format!("etcd {new}"))?;
        let binaries = Binaries { release, part: Part::Etcd };
        self.back_up(control_plane_nodes, binaries, BackupReason::BeforeEtcdUpgrade(major, minor), Component::Etcd)?;
        self.roll(control_plane_nodes, binaries)
    }

    fn require_all(&self, what: &str) -> Result<(), Refusal> {
        let control_plane_nodes =
            self.roster.control_plane().map(|(name, _)| name).filter(|name| !self.retired.contains(*name));
        match control_plane_nodes.into_iter().find_map(|name| Some((name, self.why_unreachable(name)?))) {
            Some((name, why_unreachable)) => Err(Refusal::new(
                format!("the upgrade to {what} needs every control-plane node, but for {name} {why_unreachable}"),
                "nothing was changed; bring it back, replace it, or drop it with --forget",
            )),
            None => Ok(()),
        }
    }

    /// Upgrades to `last` the kubelets that would fall too far behind `next`. Other kubelets skip the hop, as the skew
    /// policy allows.
    fn keep_skew(
        &mut self,
        groups: [&[&NodeDecl<'a>]; 2],
        removed_nodes: &mut Vec<Name>,
        (last, next): (VersionRequest, VersionRequest),
    ) -> Result<(), Refusal> {
        let lags = |draft: &Self, name: &Name| {
            draft.kubelet_minor(name).is_some_and(|minor| minor + Version::SKEW < next.minor)
        };
        let [control_plane_nodes, workers] =
            groups.map(|nodes| nodes.iter().copied().filter(|node| lags(self, &node.name)).collect::<Vec<_>>());
        let binaries = Binaries { release: last, part: Part::Whole };
        self.roll(&control_plane_nodes, binaries)?;
        self.roll_pools(&workers, binaries, removed_nodes)?;
        let going: Vec<Name> = removed_nodes.extract_if(.., |name| lags(self, name)).collect();
        self.retire_after(groups[1], &going)?;
        match self.roster.members.keys().find(|name| lags(self, name)) {
            Some(name) => Err(Refusal::new(
                format!(
                    "{name} does not answer, and its kubelet would be more than {} minors behind {next}",
                    Version::SKEW
                ),
                format!("nothing was changed; bring it back, or drop it with --forget {name}"),
            )),
            None => Ok(()),
        }
    }

    /// Plans the upgrade of etcd and the API servers. Afterwards every API server runs the file's version, and the
    /// kubelets and kube-proxy are still to follow.
    pub fn upgrade(
        &mut self,
        control_plane_nodes: &[&NodeDecl<'a>],
        workers: &[&NodeDecl<'a>],
        removed_nodes: &mut Vec<Name>,
    ) -> Result<(), Refusal> {
        let Some(from) = self.route.from else { return Ok(()) };
        if !self.route.is_settled {
            self.require_all(&format!("Kubernetes {}", self.route.target()))?;
        }
        let mut last = VersionRequest::from(from);
        for release in self.route.hops.clone() {
            if release.minor > last.minor {
                self.keep_skew([control_plane_nodes, workers], removed_nodes, (last, release))?;
            }
            self.upgrade_etcd(control_plane_nodes, release)?;
            let behind = |node: &&NodeDecl<'a>| {
                self.spec(&node.name).and_then(NodeSpec::api_version).is_some_and(|api| !release.admits(api))
            };
            if control_plane_nodes.iter().any(behind) {
                let binaries = Binaries { release, part: Part::ControlPlane };
                let named = VersionRequest { patch: release.patch.filter(|_| release.minor == last.minor), ..release };
                self.back_up(control_plane_nodes, binaries, BackupReason::BeforeUpgrade(named), Component::ApiServer)?;
                self.roll(control_plane_nodes, binaries)?;
            }
            last = release;
        }
        Ok(())
    }
}
