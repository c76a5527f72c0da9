//! What one node's next generation changes.
//!
//! The nodes of a pool differ in little but their names and addresses. Nodes that are alike share a `Kind`, so one
//! comparison serves them all.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::rc::Rc;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::facts::Facts;
use kubestead_spec::lock::{Arch, Release};
use kubestead_spec::node::{Component, HostSetup, NodeSpec, PodNetwork};
use kubestead_spec::roster::Member;
use kubestead_spec::{Name, PublicKey, VersionRequest};

use super::draft::Draft;

use crate::nodespec::{Running, partial_spec, tokens};
use crate::{Binaries, Change, Operation, Part, Refusal, Setting, Step, diff};

/// How many of the most recently added kinds are searched for one that fits a node.
const KINDS: usize = 8;

/// A redacted spec that similar nodes share. It may have the name and the address of any of those nodes.
struct Kind<'a> {
    spec: Cow<'a, NodeSpec>,
    pool: Option<Name>,
    facts: Facts,
}

/// How a node's next generation differs from the one before it.
pub(super) struct Difference {
    pub reason: String,
    pub restarts: Vec<Component>,
    pub changes: Vec<Change>,
}

/// A difference, and the index of the kind that it leads to. It is `None` if nothing changes.
type Next = Option<(Rc<Difference>, usize)>;

#[derive(Default)]
pub(super) struct Specs<'a> {
    kinds: Vec<Kind<'a>>,
    /// The kinds of the running workers that have no settings of their own.
    shared: Vec<usize>,
    /// The index of the kind that each node will run after the steps so far.
    nodes: BTreeMap<Name, usize>,
    /// The nodes that get their first generation.
    started: BTreeSet<Name>,
    known: BTreeMap<(usize, Binaries), Next>,
    /// For each node, the planned generations that bring it new binaries.
    pub staged: BTreeMap<Name, Vec<Binaries>>,
}

fn are_alike(one: &NodeSpec, other: &NodeSpec) -> bool {
    let without_range = |network: PodNetwork| PodNetwork { range: network.cluster, ..network };
    let without_own = |spec: &NodeSpec| -> HostSetup {
        let (mut host, own) = (spec.host.clone(), spec.address.to_string());
        host.proxy.iter_mut().for_each(|proxy| proxy.exempt.retain(|entry| *entry != own));
        host
    };
    (one.kubernetes, &one.binaries, &one.components, &one.files, &one.certificates)
        == (other.kubernetes, &other.binaries, &other.components, &other.files, &other.certificates)
        && one.keys == other.keys
        && one.firewall == other.firewall
        && one.built_images == other.built_images
        && one.network.map(without_range) == other.network.map(without_range)
        && (one.host == other.host || without_own(one) == without_own(other))
}

/// Caps the CPU count and the memory at the sizes beyond which they make no difference to what is rendered.
fn rounded(facts: &Facts) -> Facts {
    Facts { cpus: facts.cpus.min(2), memory_mib: facts.memory_mib.min(2048), ..facts.clone() }
}

impl<'a> Draft<'a> {
    pub fn release(&mut self, version: VersionRequest, arch: Arch) -> Result<Cow<'a, Release>, Refusal> {
        self.plan.releases.insert((version, arch));
        if let Some(locked) = self.desired.locked(version, arch) {
            return Ok(Cow::Borrowed(locked));
        }
        let like = self
            .desired
            .lock
            .releases
            .iter()
            .filter(|release| release.arch == arch)
            .max_by_key(|release| release.kubernetes);
        match like.filter(|_| !self.observed.versions().any(|running| version.admits(running))) {
            Some(like) => Ok(Cow::Owned(self.forecasts.guess(like, version))),
            None => {
                self.lacks_forecast = true;
                Err(Refusal::new(format!("Kubernetes {version} is not locked yet"), "run `kubestead apply`"))
            }
        }
    }

    pub fn is_configured(&self, name: &Name) -> bool {
        self.specs.started.contains(name) || (self.observed.spec(name).is_some() && !self.retired.contains(name))
    }

    /// Returns the spec that a node will run after the steps so far. The name and the address in it may be those of
    /// another node of the same kind.
    pub fn spec(&self, name: &Name) -> Option<&NodeSpec> {
        let projected = self.specs.nodes.get(name).map(|kind| self.specs.kinds[*kind].spec.as_ref());
        projected.or(self.observed.spec(name).filter(|_| !self.retired.contains(name)))
    }

    /// Returns the specs of the API servers after the steps so far. A worker's spec depends on none of them.
    fn api_servers_for(&self, node: &NodeDecl<'_>) -> Vec<&NodeSpec> {
        if !node.is_control_plane() {
            return Vec::new();
        }
        let names: BTreeSet<&Name> = self.observed.machines.keys().chain(self.specs.nodes.keys()).collect();
        let specs = names.into_iter().filter_map(|name| self.spec(name));
        specs.filter(|spec| spec.components.api_server.is_some()).collect()
    }

    pub fn forget_spec(&mut self, name: &Name) {
        self.specs.nodes.remove(name);
        self.specs.started.remove(name);
    }

    fn add_kind(&mut self, node: &NodeDecl<'_>, spec: Cow<'a, NodeSpec>, facts: Facts) -> usize {
        self.specs.kinds.push(Kind { spec, pool: node.pool.map(|pool| pool.name.clone()), facts });
        self.specs.kinds.len() - 1
    }

    /// Returns the index of a node's kind, and adds a kind if none fits. If `alone` is true, the node does not share a
    /// kind with other nodes.
    fn kind_of(&mut self, node: &NodeDecl<'_>, alone: bool) -> Option<usize> {
        if let Some(kind) = self.specs.nodes.get(&node.name) {
            return Some(*kind);
        }
        let report = self.observed.report(&node.name).filter(|_| !self.retired.contains(&node.name))?;
        let (spec, facts) = (&report.generation.as_ref()?.spec, rounded(&report.facts));
        let pool = node
            .pool
            .map(|pool| &pool.name)
            .filter(|_| !alone && self.desired.cluster.node_settings(&node.name).is_none());
        let fits = |kind: &Kind<'_>| kind.pool.as_ref() == pool && kind.facts == facts && are_alike(&kind.spec, spec);
        let known = self.specs.shared.iter().rev().take(KINDS).copied().find(|kind| fits(&self.specs.kinds[*kind]));
        Some(known.unwrap_or_else(|| {
            let kind = self.add_kind(node, Cow::Borrowed(spec), facts);
            self.specs.shared.extend(pool.map(|_| kind));
            kind
        }))
    }

    fn member_like(&self, node: &NodeDecl<'_>, spec: Option<&NodeSpec>) -> Member {
        let pool = node.pool.map(|pool| pool.name.clone());
        let address = spec.map_or(Ipv4Addr::UNSPECIFIED, |spec| spec.address);
        let range = spec.and_then(|spec| spec.network).map_or(self.roster.pod_cidr, |network| network.range);
        Member {
            joined: self.observed.is_joined(&node.name),
            ..Member::new(pool, address, range, PublicKey(String::new()))
        }
    }

    pub fn first_generation(&mut self, node: &NodeDecl<'_>) -> Result<Step, Refusal> {
        let release = if node.is_control_plane() { self.route.start() } else { self.route.target() };
        self.first_generation_at(node, release)
    }

    pub fn first_generation_at(&mut self, node: &NodeDecl<'_>, release: VersionRequest) -> Result<Step, Refusal> {
        let (binaries, arch) = (Binaries { release, part: Part::Whole }, self.observed.arch(&node.name));
        self.plan.releases.insert((release, arch));
        self.specs.started.insert(node.name.clone());
        // A new node gets a second generation only on the way to another release or another issuer of tokens.
        let changes_again = release != self.route.target()
            || tokens::starts_with_former_issuer(&self.desired.cluster, node, &self.api_servers_for(node));
        let like = self.observed.reports().next().filter(|_| changes_again);
        if let Some((_, report)) = like {
            let release = self.release(release, arch)?;
            let running = Running { own: None, api_servers: self.api_servers_for(node) };
            let spec =
                partial_spec(self.desired, &release, node, &self.member_like(node, None), Part::Whole, &running)?;
            let kind = self.add_kind(node, Cow::Owned(spec.redacted()), report.facts.clone());
            self.specs.nodes.insert(node.name.clone(), kind);
        }
        let role = if node.is_control_plane() { "a control-plane node" } else { "a worker" };
        Ok(Step::new(Operation::ConfigureNode { node: node.name.clone(), binaries }, format!("it becomes {role}")))
    }

    fn compare(
        &mut self,
        node: &NodeDecl<'_>,
        kind: usize,
        binaries: Binaries,
        member: Option<Member>,
    ) -> Result<Next, Refusal> {
        let arch = self.observed.arch(&node.name);
        let release = self.release(binaries.release, arch)?;
        let Kind { spec: old, facts, .. } = &self.specs.kinds[kind];
        let member = member.unwrap_or_else(|| self.member_like(node, Some(old)));
        let running = Running { own: Some(old), api_servers: self.api_servers_for(node) };
        let mut new = partial_spec(self.desired, &release, node, &member, binaries.part, &running)?.redacted();
        new.name = old.name.clone();
        if new == **old {
            return Ok(None);
        }
        let (mut changes, restarts) = diff::compare(old, &new, facts);
        for change in &mut changes {
            self.forecasts.hide_guesses(change, old, &new);
        }
        let reason = match old.api_version().zip(new.api_version()) {
            Some((from, to)) if from != to => {
                format!("its control plane goes from {} to {}", self.forecasts.known_of(from), binaries.release)
            }
            _ if old.kubernetes != new.kubernetes => {
                format!("its kubelet goes from {} to {}", self.forecasts.known_of(old.kubernetes), binaries.release)
            }
            _ if restarts == [Component::Etcd] && old.etcd_series() != new.etcd_series() => {
                "etcd takes its next minor, which cannot be undone".into()
            }
            _ if changes.iter().any(|change| change.setting.is_key_file()) => "its keys differ".into(),
            _ => "its configuration differs".into(),
        };
        let difference = Rc::new(Difference { reason, restarts, changes });
        Ok(Some((difference, self.add_kind(node, Cow::Owned(new), facts.clone()))))
    }

    /// Returns what these binaries and the file would change on a node, and what it would then run. Nothing is planned.
    fn next(&mut self, node: &NodeDecl<'_>, binaries: Binaries) -> Result<Next, Refusal> {
        let (member, running) = (self.roster.members.get(&node.name), self.observed.spec(&node.name));
        let is_elsewhere = |member: &&Member| {
            running.is_some_and(|spec| {
                spec.address != member.address || spec.network.is_some_and(|network| network.range != member.pod_range)
            })
        };
        let elsewhere = member.filter(is_elsewhere).filter(|_| !self.retired.contains(&node.name)).cloned();
        let Some(kind) = self.kind_of(node, elsewhere.is_some()) else { return Ok(None) };
        if let Some(known) = self.specs.known.get(&(kind, binaries)) {
            return Ok(known.clone());
        }
        let found = self.compare(node, kind, binaries, elsewhere)?;
        self.specs.known.insert((kind, binaries), found.clone());
        Ok(found)
    }

    pub fn peek(&mut self, node: &NodeDecl<'_>, binaries: Binaries) -> Result<Option<Rc<Difference>>, Refusal> {
        Ok(self.next(node, binaries)?.map(|(difference, _)| difference))
    }

    /// Returns the step for a node's next generation, if anything changes. The caller must put it into the plan.
    pub fn change(&mut self, node: &NodeDecl<'_>, binaries: Binaries) -> Result<Option<Step>, Refusal> {
        let Some((difference, kind)) = self.next(node, binaries)? else { return Ok(None) };
        let mut step = Step::new(Operation::ReconfigureNode { node: node.name.clone(), binaries }, &difference.reason)
            .restarting(difference.restarts.clone())
            .changing(difference.changes.clone());
        let is_first = self.specs.nodes.insert(node.name.clone(), kind).is_none();
        if node.is_control_plane() {
            // The next spec of each API server depends on what the others run.
            self.specs.known.clear();
        }
        if let Some(failure) =
            self.observed.report(&node.name).and_then(|report| report.failed.as_ref()).filter(|_| is_first)
        {
            step.reason += &format!("; the last change was not healthy in time: {}", failure.reason);
        }
        if step.changes.iter().any(|change| matches!(change.setting, Setting::Binary(_)))
            && !self.specs.started.contains(&node.name)
        {
            self.specs.staged.entry(node.name.clone()).or_default().push(binaries);
        }
        Ok(Some(step))
    }
}
