//! A cluster in memory. Each step does to it what the executor and the agents do to a real one.

use kubestead_pki::Secrets;
use kubestead_plan::objects::{self, Method};
use kubestead_plan::{
    Action, Api, Desired, Machine, MachineState, Observed, Plan, Refusal, Step, checker, founding, node_spec, roster,
};
use kubestead_protocol::{Enrolment, Report, Running, Status};
use kubestead_spec::cluster::{self, Cluster, Source};
use kubestead_spec::facts::Facts;
use kubestead_spec::lock::{Arch, Artifact, Lock, Package, Release};
use kubestead_spec::node::Binary;
use kubestead_spec::{Digest, Name, PublicKey, Version};

pub const FIVE: &str = "controlPlane: {count: 3}, pools: [{name: web, count: 2}]";

/// `rest` is more of `spec`, in flow style.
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
        ("others", "1.0.0".into(), "runc coredns ptp host-local loopback portmap"),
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
    /// Makes addresses, identities and tokens distinct.
    counter: u32,
}

impl World {
    pub fn new(rest: &str) -> Self {
        let agent = Binary { version: "0.1.0".into(), file: artifact("agent") };
        let desired = Desired {
            cluster: cluster(rest),
            secrets: None,
            lock: Lock::default(),
            bundled: Vec::new(),
            agents: [(Arch::OURS, agent)].into(),
            files: Default::default(),
            faults: Vec::new(),
        };
        Self {
            desired,
            observed: Observed { provider_work: Some("it has no network".into()), ..Observed::default() },
            counter: 0,
        }
    }

    pub fn running(rest: &str) -> Self {
        let mut world = Self::new(rest);
        world.converge();
        world
    }

    /// Every plan that a test sees has passed the checker.
    pub fn plan(&self) -> Result<Plan, Refusal> {
        let plan = kubestead_plan::plan(&self.desired, &self.observed)?;
        checker::check(&plan, &self.observed).unwrap();
        Ok(plan)
    }

    /// One plan must be enough, and one more pass must change nothing.
    pub fn converge(&mut self) {
        self.plan().unwrap().steps().for_each(|step| self.run(step));
        assert_eq!(self.plan().unwrap().stages, Vec::<Vec<Step>>::new());
    }

    pub fn state(&mut self, node: &str) -> &mut MachineState {
        &mut self.observed.machines.get_mut(&name(node)).unwrap().state
    }

    pub fn report(&mut self, node: &str) -> &mut Report {
        let MachineState::Reporting(report) = self.state(node) else { panic!("{node} has no agent") };
        report
    }

    fn enrolled(&self, node: &str) -> Report {
        let enrolment = Enrolment {
            cluster: self.desired.secrets.as_ref().unwrap().cluster_id,
            name: name(node),
            signers: Vec::new(),
        };
        Report {
            identity: PublicKey(self.counter.to_string()),
            enrolment: Some(enrolment),
            facts: server_facts(),
            roster: None,
            founding: None,
            has_etcd_data: false,
            had_etcd_data: false,
            generation: None,
            last_generation: 0,
            proven: false,
            failed: None,
            revision: 0,
            status: Status::default(),
        }
    }

    /// Records the founding on the first `limit` members only, as a run that is killed may.
    pub fn found(&mut self, limit: usize) {
        self.counter += 1;
        let record = founding(&self.desired.cluster, &self.observed, self.counter.to_string());
        for member in record.members.keys().take(limit) {
            let report = self.report(member.as_str());
            assert!(!report.has_served(), "{member} would refuse a founding");
            report.founding = Some(record.clone());
        }
    }

    pub fn configure(&mut self, node: &str) {
        let (desired, roster) = (&self.desired, roster::next(&self.desired.cluster, &self.observed));
        let declared =
            self.observed.nodes(&desired.cluster).into_iter().find(|declared| declared.name.as_str() == node).unwrap();
        let release = desired.release(&self.observed, Arch::OURS).unwrap();
        let spec = node_spec(desired, release, &declared, &roster.members[&declared.name]).unwrap();
        let report = self.report(node);
        assert!(
            report.roster.is_some() && (spec.components.etcd.is_none() || report.founding.is_some()),
            "{node} is configured too early"
        );
        (report.last_generation, report.proven) = (report.last_generation + 1, true);
        report.has_etcd_data = spec.components.etcd.is_some();
        report.generation = Some(Running { number: report.last_generation, confirmed: true, spec: spec.redacted() });
    }

    fn publish(&mut self) {
        let mut api: Api = self.observed.api.clone().unwrap_or_default();
        for write in
            objects::writes(&self.desired, &self.observed, &roster::next(&self.desired.cluster, &self.observed), &api)
                .unwrap()
        {
            match write.method {
                Method::Apply => api.objects.insert(write.path, write.body),
                Method::Create => api.nodes.insert(write.body["metadata"]["name"].as_str().unwrap().into(), write.body),
                Method::Delete => {
                    api.objects.remove(&write.path).or(api.nodes.remove(write.path.rsplit('/').next().unwrap()))
                }
                Method::Merge => api.nodes.insert(write.path.rsplit('/').next().unwrap().into(), write.body),
            };
        }
        self.observed.api = Ok(api);
    }

    pub fn run(&mut self, step: &Step) {
        self.counter += 1;
        let target = step.target.as_str();
        match step.action {
            Action::GenerateSecrets => {
                self.desired.secrets = Secrets::generate(&name("demo"), jiff::Timestamp::now()).ok()
            }
            Action::LockArtifacts => {
                let request = self.desired.version(&self.observed);
                self.desired.lock.releases =
                    vec![release(request.exact().unwrap_or(Version { minor: request.minor, patch: 9 }))];
            }
            Action::PrepareProvider => {
                (self.observed.owner, self.observed.provider_work) =
                    (self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id), None);
            }
            Action::CreateMachine => {
                let machine = Machine::new(Some((0xc612_0000 + self.counter).into()), MachineState::Blank);
                assert!(self.observed.machines.insert(name(target), machine).is_none());
            }
            Action::InstallAgent => *self.state(target) = MachineState::Reporting(self.enrolled(target).into()),
            Action::UpdateRoster => {
                let roster = roster::next(&self.desired.cluster, &self.observed);
                self.report(target).roster = Some((roster.serial, roster.digest()));
                self.observed.roster = Some(roster);
            }
            Action::FoundCluster => self.found(usize::MAX),
            Action::ConfigureNode | Action::ReconfigureNode | Action::MoveNode => self.configure(target),
            Action::PublishObjects => self.publish(),
            other => panic!("the model has no {other}"),
        }
    }
}
