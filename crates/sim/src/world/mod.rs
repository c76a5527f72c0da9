//! A cluster in memory. Each step does to it what the executor and the agents do to a real one.

mod cloud;
mod steps;

use std::collections::BTreeMap;

use jiff::Timestamp;
use kubestead_pki::KeyKind;
use kubestead_plan::{Api, Desired, Machine, MachineState, Observed, Plan, Refusal, Step, checker};
use kubestead_protocol::{EtcdMember, Report, Running};
use kubestead_spec::cluster::{self, Cluster, Source};
use kubestead_spec::facts::Facts;
use kubestead_spec::lock::{Arch, Artifact, Lock, Package, Release};
use kubestead_spec::node::Binary;
use kubestead_spec::{Digest, Name, Version};

pub use self::cloud::server;
pub use self::steps::blank_report;

pub const FIVE: &str = "controlPlane: {count: 3}, pools: [{name: web, count: 2}]";

/// Returns a cluster named `demo`. `rest` holds the fields of its `spec` in YAML's flow style, and may omit the version
/// and the provider.
pub fn cluster(rest: &str) -> Cluster {
    let version = if rest.contains("version:") { "" } else { "version: 1.34.3," };
    let provider = if rest.contains("provider:") { "" } else { "provider: {local: {}}," };
    let text = format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{{version} {provider} {rest}}}"
    );
    cluster::load("cluster.yaml", text.as_bytes()).unwrap().cluster
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn artifact(content: &str) -> Artifact {
    Artifact { sha256: Digest::of(content.as_bytes()), size: 1 }
}

pub fn release(kubernetes: Version) -> Release {
    let packages = [
        (
            "kubernetes",
            kubernetes.to_string(),
            "kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl",
        ),
        ("etcd", "3.5.32".into(), "etcd etcdctl etcdutl"),
        ("containerd", "2.1.5".into(), "containerd containerd-shim-runc-v2 ctr"),
        ("others", "1.0.0".into(), "runc coredns ptp host-local loopback portmap bridge"),
    ];
    let package = |(package, version, binaries): (&str, String, &str)| {
        let binaries =
            binaries.split(' ').map(|binary| (name(binary), artifact(&format!("{binary} {version}")))).collect();
        (name(package), Package { version, binaries })
    };
    Release { kubernetes, arch: Arch::OURS, source: Source::Upstream, packages: packages.map(package).into() }
}

pub fn server_facts() -> Facts {
    Facts {
        arch: Arch::OURS,
        cgroup_v2: true,
        may_raise_limits: true,
        max_open_files: 524_288,
        shared_kernel: false,
        cpus: 4,
        memory_mib: 8192,
        mtu: Some(1500),
        resolvers: vec![[192, 0, 2, 53].into()],
    }
}

#[derive(Clone)]
pub struct World {
    pub desired: Desired,
    pub observed: Observed,
    /// The real state of the machines that do not answer, which `come_back` restores.
    pub away: BTreeMap<Name, Machine>,
    /// etcd's members and the API's objects, whether or not they can be seen.
    pub members: Vec<EtcdMember>,
    pub api: Option<Api>,
    /// The generation that each node would revert to if its trial failed.
    confirmed: BTreeMap<Name, Running>,
    /// A counter that makes addresses, identities and tokens distinct.
    counter: u32,
}

impl World {
    pub fn new(rest: &str) -> Self {
        let agent = Binary { version: "0.1.0".into(), file: artifact("agent") };
        let desired = Desired {
            cluster: cluster(rest),
            secrets: None,
            recipients: Vec::new(),
            lock: Lock::default(),
            bundled: Vec::new(),
            agents: [(Arch::OURS, agent)].into(),
            agents_glibc: BTreeMap::new(),
            files: Default::default(),
            faults: Vec::new(),
            orders: Default::default(),
            learned: Default::default(),
        };
        let observed = Observed { provider_work: Some("it has no network".into()), ..Observed::default() };
        let (away, members, api, confirmed, counter) = Default::default();
        let mut world = Self { desired, observed, away, members, api, confirmed, counter };
        world.observe_cloud();
        world
    }

    pub fn running(rest: &str) -> Self {
        let mut world = Self::new(rest);
        world.converge();
        world
    }

    pub fn edit(&mut self, rest: &str) -> &mut Self {
        self.desired.cluster = cluster(rest);
        self.observe_cloud();
        self
    }

    /// Orders a rotation, and generates its new keys as the engine does.
    pub fn order_rotation(&mut self, kinds: &[KeyKind]) {
        let secrets = self.desired.secrets.as_ref();
        self.desired.orders.rotate = kinds.iter().copied().collect();
        self.desired.orders.new_keys = secrets.map(|secrets| secrets.draw_new_keys(None, Timestamp::now()).unwrap());
    }

    /// Returns the next plan. Panics if the checker rejects it, so every plan that a test sees has passed the checker.
    pub fn plan(&self) -> Result<Plan, Refusal> {
        let plan = kubestead_plan::plan(&self.desired, &self.observed)?;
        if let Err(violation) = checker::check(&plan, &self.desired.cluster, &self.observed) {
            panic!("{violation}\n{:#?}", outline(&plan));
        }
        Ok(plan)
    }

    /// Runs at most `stages` stages of a plan, and none that are only a forecast.
    pub fn execute(&mut self, plan: &Plan, stages: usize) {
        for stage in plan.stages.iter().take(plan.certain.unwrap_or(usize::MAX).min(stages)) {
            self.run_stage(plan, stage);
        }
        if stages >= plan.stages.len() {
            self.desired.orders.strike(
                &Plan { stages: plan.stages[..plan.certain.unwrap_or(plan.stages.len())].into(), ..plan.clone() },
                &self.observed,
            );
        }
    }

    /// Plans and executes until the cluster matches the file. Up to two plans may end in a forecast. The plan after
    /// them must finish the work, and this panics if one more plan has any steps.
    #[track_caller]
    pub fn converge(&mut self) {
        let mut plan = self.plan().unwrap();
        for _ in 0..2 {
            if plan.certain.is_some() {
                self.execute(&plan, usize::MAX);
                plan = self.plan().unwrap();
            }
        }
        self.execute(&plan, usize::MAX);
        assert_eq!(outline(&self.plan().unwrap()), [""; 0], "after {:#?}", outline(&plan));
    }

    pub fn state(&mut self, node: &str) -> &mut MachineState {
        &mut self.observed.machines.get_mut(&name(node)).unwrap().state
    }

    pub fn report(&mut self, node: &str) -> &mut Report {
        let MachineState::Reporting(report) = self.state(node) else { panic!("{node} has no agent") };
        report
    }

    fn votes(&self, member: &EtcdMember) -> bool {
        let report = member.name.parse().ok().and_then(|name| self.observed.report(&name));
        !member.learner && report.is_some_and(|report| report.has_etcd_data)
    }

    /// Returns how many more of etcd's voters may go down without losing the quorum. The result is negative if the
    /// quorum is already lost.
    pub fn margin(&self) -> isize {
        let voters = self.members.iter().filter(|member| !member.learner);
        let up = self.members.iter().filter(|member| self.votes(member));
        up.count() as isize - (voters.count() / 2 + 1) as isize
    }

    /// Updates what is observed of etcd and the API, which answer only while etcd has a quorum.
    pub fn refresh(&mut self) {
        let quorum = if self.margin() >= 0 { Ok(()) } else { Err("no quorum".to_owned()) };
        self.observed.etcd = quorum.clone().map(|()| self.members.clone());
        self.observed.api = quorum.and_then(|()| self.api.clone().ok_or("nothing is published".into()));
    }

    pub fn drop_out(&mut self, node: &str) {
        self.away.insert(name(node), self.observed.machines[&name(node)].clone());
        *self.state(node) = MachineState::Unknown("no route".into());
        self.refresh();
    }

    pub fn come_back(&mut self) {
        self.observed.machines.append(&mut self.away);
        self.refresh();
    }

    pub fn wipe(&mut self, node: &str) {
        *self.state(node) = MachineState::Blank;
        self.refresh();
    }

    /// Runs one step and leaves its node's generation on trial, as a run that is killed may.
    pub fn interrupt(&mut self, step: &Step, plan: &Plan) {
        let node = step.node().unwrap();
        let before = self.report(node.as_str()).generation.clone().unwrap();
        self.run_stage(plan, std::slice::from_ref(step));
        self.report(node.as_str()).generation.as_mut().unwrap().confirmed = false;
        self.confirmed.entry(node.clone()).insert_entry(before);
    }

    /// Ends the trial on each node that has one. The node confirms its generation if `healthy` is true, and otherwise
    /// reverts to the previous confirmed generation, if it has one.
    pub fn end_trials(&mut self, healthy: bool) {
        let on_trial: Vec<Name> = self
            .observed
            .reports()
            .filter(|(_, report)| report.trial().is_some())
            .map(|(name, _)| name.clone())
            .collect();
        for node in on_trial {
            let back = self.confirmed.remove(&node).filter(|back| !healthy && back.confirmed);
            let running = self.report(node.as_str()).generation.as_mut().unwrap();
            *running = back.unwrap_or(Running { confirmed: true, ..running.clone() });
        }
    }
}

/// Returns one line for each stage of a plan, with the action and the target of each step.
pub fn outline(plan: &Plan) -> Vec<String> {
    let step = |step: &Step| format!("{} {}", step.action(), step.target().to_string().trim_start_matches("demo-"));
    plan.stages.iter().map(|stage| stage.iter().map(step).collect::<Vec<_>>().join(", ")).collect()
}
