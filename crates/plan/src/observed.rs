//! What a run has seen. Each thing is present, provably absent, or unknown.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use jiff::Timestamp;
use kubestead_protocol::{EtcdMember, Report, RestoreState};
use kubestead_spec::cloud_state::{CloudState, Record, label};
use kubestead_spec::cluster::{Cluster, NodeDecl, ZoneId};
use kubestead_spec::lock::Arch;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::roster::Roster;
use kubestead_spec::survey::{Owner, Path, Survey};
use kubestead_spec::{ClusterId, Name, Version};
use serde_json::Value;

#[derive(Debug, Clone)]
pub struct Observed {
    pub at: Timestamp,
    /// The ID on what the provider holds under this cluster's name.
    pub owner: Option<ClusterId>,
    /// What the provider must make or mend before machines can run.
    pub provider_work: Option<String>,
    /// A machine that is not listed is absent: a provider that cannot list its machines fails the run.
    pub machines: BTreeMap<Name, Machine>,
    /// The newest that any node has.
    pub roster: Option<Roster>,
    /// The reason, if no API server answers.
    pub api: Result<Api, String>,
    /// etcd's members as a majority knows them, or why none answers.
    pub etcd: Result<Vec<EtcdMember>, String>,
    /// The locked binaries that the cache lacks.
    pub uncached: Vec<Name>,
    /// The ways between hosts that were tried and are closed.
    pub closed: Vec<Path>,
    /// Those of the file and those on record, as far as they have been compared.
    pub addons: BTreeMap<Name, crate::addons::AddonComparison>,
    /// What the add-ons of the file ask of the API, as far as their objects are known.
    pub addon_demands: BTreeMap<Name, crate::addons::Demands>,
    /// Where the machines are a cloud's.
    pub cloud_state: Option<CloudState>,
    /// That of the cloud's private network. An operator with no credentials knows it without a site.
    pub network_id: Option<String>,
    /// None where it has not been compared.
    pub operator: Option<crate::operator::ResourceComparison>,
    /// Those that the file's nodes would have on new machines there.
    pub arches: BTreeMap<Name, Arch>,
    /// Only for a plan.
    pub zones: BTreeMap<ZoneId, BTreeSet<Record>>,
    /// What was last applied. It is read only for a plan, and is None where no node that answers has a record.
    pub recorded: Option<crate::record::Recorded>,
    /// The hash of the add-ons' files in the folder at hand, where they have been read.
    pub addon_files: Option<kubestead_spec::Digest>,
}

#[derive(Debug, Clone)]
pub struct Machine {
    /// None for a borrowed host that has not answered, or has no address that fits.
    pub address: Option<Ipv4Addr>,
    pub arch: Arch,
    pub state: MachineState,
    /// Only for a borrowed host that has answered.
    pub survey: Option<Arc<Survey>>,
}

#[derive(Debug, Clone)]
pub enum MachineState {
    /// Off, so what is on its disk is unknown.
    Stopped,
    Unknown(String),
    /// It answers, and has never been a node.
    Blank,
    /// It answers, and holds an agent's or etcd's data, but no agent answers for it.
    AgentDown(String),
    Reporting(Box<Report>),
}

/// What the API server holds of ours.
#[derive(Debug, Clone, Default)]
pub struct Api {
    /// By their paths in the API.
    pub objects: BTreeMap<String, Value>,
    pub nodes: BTreeMap<String, Value>,
    pub namespaces: crate::pod_security::Namespaces,
    /// Whether the `default` namespace has what a pod needs: its service account and the CA bundle.
    pub takes_pods: bool,
}

impl Default for Observed {
    /// No trace of a cluster.
    fn default() -> Self {
        let api = Err(crate::NO_CLUSTER.into());
        Self {
            at: Timestamp::UNIX_EPOCH,
            owner: None,
            provider_work: None,
            machines: BTreeMap::new(),
            roster: None,
            etcd: Err(crate::NO_CLUSTER.into()),
            api,
            uncached: Vec::new(),
            closed: Vec::new(),
            addons: BTreeMap::new(),
            addon_demands: BTreeMap::new(),
            cloud_state: None,
            network_id: None,
            operator: None,
            arches: BTreeMap::new(),
            zones: BTreeMap::new(),
            recorded: None,
            addon_files: None,
        }
    }
}

impl Machine {
    pub fn new(address: Option<Ipv4Addr>, state: MachineState) -> Self {
        Self { address, arch: Arch::OURS, state, survey: None }
    }

    /// The stamp on a borrowed host.
    pub fn owner(&self) -> Option<&Owner> {
        self.survey.as_ref()?.owner.as_ref()
    }

    pub fn report(&self) -> Option<&Report> {
        match &self.state {
            MachineState::Reporting(report) => Some(report),
            _ => None,
        }
    }

    /// Why nothing can be said of what is on this machine, if so.
    pub fn why_unreachable(&self) -> Option<String> {
        match &self.state {
            MachineState::Stopped => Some("the machine is stopped".into()),
            MachineState::Unknown(reason) => Some(format!("the machine cannot be reached: {reason}")),
            MachineState::AgentDown(reason) => Some(format!("the agent does not answer: {reason}")),
            MachineState::Blank | MachineState::Reporting(_) => None,
        }
    }
}

impl Observed {
    pub fn report(&self, node: &Name) -> Option<&Report> {
        self.machines.get(node)?.report()
    }

    pub fn reports(&self) -> impl Iterator<Item = (&Name, &Report)> {
        self.machines.iter().filter_map(|(name, machine)| Some((name, machine.report()?)))
    }

    /// What a node runs, with hashes for its secrets.
    pub fn spec(&self, node: &Name) -> Option<&NodeSpec> {
        self.report(node)?.generation.as_ref().map(|running| &running.spec)
    }

    pub fn specs(&self) -> impl Iterator<Item = &NodeSpec> {
        self.reports().filter_map(|(_, report)| Some(&report.generation.as_ref()?.spec))
    }

    /// Those of the kubelets and of the API servers.
    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.specs().flat_map(|spec| spec.api_version().into_iter().chain([spec.kubernetes]))
    }

    /// A node's entry in etcd. One that has not started yet is known by its address.
    pub fn etcd_member(&self, node: &Name) -> Option<&EtcdMember> {
        let recorded = self.roster.as_ref().and_then(|roster| roster.members.get(node)).map(|member| member.address);
        let is_its = |member: &&EtcdMember| match member.name.as_str() {
            "" => member.address.is_some() && member.address == recorded,
            name => name == node.as_str(),
        };
        self.etcd.as_ref().ok()?.iter().find(is_its)
    }

    /// The control plane of the file, and that of the roster.
    pub fn control_plane_nodes(&self, cluster: &Cluster) -> BTreeSet<Name> {
        let recorded = self.roster.iter().flat_map(Roster::control_plane).map(|(name, _)| name.clone());
        cluster.control_plane_nodes().into_iter().chain(recorded).collect()
    }

    /// Why a machine that is to go can be neither drained nor wiped, if so.
    pub fn out_of_reach(&self, cluster: &Cluster, node: &Name) -> Option<String> {
        let (machine, borrows) = (self.machines.get(node)?, cluster.spec.provider.borrows());
        match &machine.state {
            MachineState::Blank => None,
            MachineState::Stopped if self.is_revoked(node) => None,
            MachineState::Reporting(_) if borrows && machine.survey.is_none() && !cluster.is_pulled() => {
                Some("its login does not work".into())
            }
            _ if machine.survey.is_some() && self.is_revoked(node) => None,
            _ => machine.why_unreachable(),
        }
    }

    /// The control-plane node that has the most images from `image load`, with their names.
    pub fn loaded_images(&self, cluster: &Cluster) -> Option<(Name, &[String])> {
        let holders = self
            .control_plane_nodes(cluster)
            .into_iter()
            .filter_map(|name| self.report(&name).map(|report| (name, report.images.as_slice())));
        holders.max_by_key(|(_, images)| images.len())
    }

    pub fn node_object(&self, node: &Name) -> Option<&Value> {
        self.api.as_ref().ok()?.nodes.get(node.as_str())
    }

    /// What the file says of a node: one of its own, one that has joined, or a stand-in for one of its own.
    pub fn describe<'a>(&self, cluster: &'a Cluster, name: &Name) -> Option<NodeDecl<'a>> {
        let (nodes, original) = (self.nodes(cluster), name.stands_in_for());
        let own = nodes.iter().find(|node| node.name == *name);
        let found = own.or_else(|| nodes.iter().find(|node| Some(&node.name) == original.as_ref()))?;
        Some(NodeDecl { name: name.clone(), ..found.clone() })
    }

    /// Whether a node joined by a token. No provider knows its machine, and the control plane speaks for it.
    pub fn is_joined(&self, node: &Name) -> bool {
        self.roster.as_ref().and_then(|roster| roster.members.get(node)).is_some_and(|member| member.joined)
    }

    /// Whether `kubestead revoke` has shut a node out. What its machine says of itself then counts for nothing.
    pub fn is_barred(&self, node: &Name) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.barred(node, self.at).is_some())
    }

    /// Whether a machine is a former member, or may be. One that has been wiped since is a new one, unless it is barred.
    pub fn is_revoked(&self, node: &Name) -> bool {
        if self.is_barred(node) {
            return true;
        }
        let Some((roster, machine)) = self.roster.as_ref().zip(self.machines.get(node)) else { return false };
        match machine.report() {
            Some(report) => {
                report.other_identity.iter().chain([&report.identity]).any(|key| roster.revocation(key).is_some())
            }
            None => machine.why_unreachable().is_some() && roster.banned().contains(node),
        }
    }

    /// The control-plane nodes on which a restore has come this far.
    pub fn restoring(&self, cluster: &Cluster, state: RestoreState) -> Vec<Name> {
        cluster
            .control_plane_nodes()
            .into_iter()
            .filter(|name| self.report(name).is_some_and(|report| report.restore == Some(state)))
            .collect()
    }

    /// Whether etcd takes no writes, for want of room.
    pub fn is_full(&self) -> bool {
        self.reports().any(|(_, report)| report.upkeep.space.is_some_and(|space| space.alarm))
    }

    /// Whether a node's server was the user's before it was the cluster's.
    pub fn is_claimed(&self, node: &Name) -> bool {
        self.cloud_state
            .as_ref()
            .and_then(|cloud_state| cloud_state.servers.get(node))
            .is_some_and(|server| server.labels.contains_key(label::CLAIMED))
    }

    pub fn is_paused(&self, node: &Name) -> bool {
        self.report(node).is_some_and(|report| report.status.paused)
    }

    /// The file's nodes that are not revoked, and then those that have joined its pools.
    pub fn nodes<'a>(&self, cluster: &'a Cluster) -> Vec<NodeDecl<'a>> {
        let joined = self
            .roster
            .iter()
            .flat_map(Roster::joined)
            .filter(|(name, member)| !cluster.has_dropped(name, member))
            .filter_map(|(name, member)| cluster.describe(name, member));
        cluster.nodes().into_iter().filter(|node| !self.is_revoked(&node.name)).chain(joined).collect()
    }

    /// Whether any node shows that this cluster has been started.
    pub fn has_served(&self) -> bool {
        self.reports().any(|(_, report)| report.has_served())
    }

    pub fn may_have_pods(&self) -> bool {
        self.api.is_ok() || self.reports().any(|(_, report)| report.proven)
    }

    /// The address that a node has been given, which its machine may no longer have.
    pub fn recorded_address(&self, node: &Name) -> Option<Ipv4Addr> {
        self.spec(node).map(|spec| spec.address).or_else(|| Some(self.roster.as_ref()?.members.get(node)?.address))
    }

    pub fn arch(&self, node: &Name) -> Arch {
        let planned = || self.arches.get(node).or_else(|| self.arches.get(&node.stands_in_for()?)).copied();
        self.machines.get(node).map(|machine| machine.arch).or_else(planned).unwrap_or(Arch::OURS)
    }

    /// The machines take their addresses from it.
    pub fn set_cloud_state(&mut self, cluster: &Cluster, cloud_state: CloudState) {
        for (name, server) in &cloud_state.servers {
            let Some(machine) = self.machines.get_mut(name) else { continue };
            (machine.address, machine.arch, machine.survey) = (server.private.or(machine.address), server.arch, None);
        }
        let offer = |node: &NodeDecl<'_>| {
            cloud_state.catalogue.types.get(cluster.machine_type(node).unwrap_or(&cloud_state.catalogue.default_type))
        };
        self.arches = cluster.nodes().iter().filter_map(|node| Some((node.name.clone(), offer(node)?.arch))).collect();
        self.network_id.clone_from(&cloud_state.network_id);
        self.cloud_state = Some(cloud_state);
    }
}
