//! What a run would read of a kubeadm cluster with three control-plane nodes and a worker.

use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;
use kubestead_k8s::{Node, Whole};
use kubestead_pki::{Key, Profile, Secrets};
use kubestead_plan::adoption::{self, Host, Hosts, Unsaved};
use kubestead_plan::{Api, Machine, MachineState, Plan, Refusal, checker};
use kubestead_protocol::EtcdMember;
use kubestead_spec::kubeadm::{KUBELET_CONFIG, Reading, manifest};
use kubestead_spec::layout::PKI;
use kubestead_spec::node::{Authority, Component, Leaf};
use kubestead_spec::survey::{Port, Survey};
use kubestead_spec::{Secret, cluster, yaml};
use serde_json::{Value, json};

use crate::preflight::server;
use crate::world::{World, name, release};

const NAMES: [&str; 4] = ["a", "b", "c", "w.example.com"];
const FILE: &str = "provider: {ssh: {}}, controlPlane: {hosts: [{address: a, name: a}, {address: b, name: b}, {address: c, name: c}]}, \
    pools: [{name: w, hosts: [{address: w, name: w.example.com}]}]";

pub struct Found {
    pub world: World,
    pub readings: Vec<Reading>,
    /// The cluster file. `plan` completes it.
    pub file: Value,
    pub etcd: &'static str,
}

fn address(host: usize) -> Ipv4Addr {
    [192, 0, 2, 10 + host as u8].into()
}

fn control_plane(keys: &Secrets, host: usize) -> Vec<(String, String)> {
    let own = NAMES[host];
    let at = address(host);
    let pods = [
        (Component::Etcd, format!("--name={own} --advertise-client-urls=https://{at}:2379 --data-dir=/var/lib/etcd")),
        (
            Component::ApiServer,
            format!(
                "--advertise-address={at} --etcd-servers=https://127.0.0.1:2379 --service-cluster-ip-range=10.32.0.0/16 \
                --service-account-issuer=https://kubernetes.default.svc.cluster.local"
            ),
        ),
        (Component::ControllerManager, "--allocate-node-cidrs=true --cluster-cidr=10.200.0.0/16".into()),
        (Component::Scheduler, "--leader-elect=true".into()),
    ];
    let pod = |(component, flags): (Component, String)| {
        let command: Vec<&str> = [component.binary()].into_iter().chain(flags.split(' ')).collect();
        (manifest(component), json!({"spec": {"containers": [{"command": command}]}}).to_string())
    };
    let authority = |own: Authority| {
        [(own.trust_path(), keys.trust(own)), (own.key_path(), keys.pairs(own)[0].key.expose().into())]
    };
    let profile = Profile::of(Leaf::ApiServer, &name(own), at, &["k8s.example.com".into()]);
    let signer = keys.signer(Authority::Kubernetes).unwrap();
    let served = signer.sign(&profile, &Key::generate().unwrap().public(), Timestamp::now(), Duration::from_secs(3600));
    let others = [
        (format!("{PKI}/sa.key"), keys.service_account_keys[0].expose().into()),
        (format!("{PKI}/sa.pub"), keys.service_account_trust().unwrap()),
        (Leaf::ApiServer.cert_path(), served.unwrap()),
    ];
    pods.map(pod).into_iter().chain(Authority::ALL.into_iter().flat_map(authority)).chain(others).collect()
}

impl Found {
    pub fn new() -> Self {
        let mut world = World::new(FILE);
        let keys = Secrets::generate(&name("theirs"), Timestamp::now()).unwrap();
        let mut api = Api::default();
        let mut members = Vec::new();
        let mut readings = Vec::new();
        for (host, own) in NAMES.into_iter().enumerate() {
            let config =
                json!({"cgroupDriver": "cgroupfs", "clusterDNS": ["10.32.0.10"], "clusterDomain": "cluster.local"});
            let mut files = vec![
                (KUBELET_CONFIG.into(), config.to_string()),
                (Authority::Kubernetes.trust_path(), keys.trust(Authority::Kubernetes)),
            ];
            if host < 3 {
                files.extend(control_plane(&keys, host));
                members.push(EtcdMember {
                    id: host as u64,
                    name: own.into(),
                    address: Some(address(host)),
                    learner: false,
                });
            }
            let files = files.into_iter().map(|(path, text)| (path, Secret::new(text))).collect();
            readings.push(Reading {
                hostname: own.into(),
                kubelet: Some(Vec::new()),
                files,
                cgroup_v2: true,
                max_open_files: 1 << 20,
                cpus: 4,
            });
            let node = json!({"metadata": {"name": own}, "spec": {"podCIDR": format!("10.200.{}.0/24", 9 - host)}, "status": {
                "addresses": [{"type": "InternalIP", "address": address(host)}],
                "conditions": [{"type": "Ready", "status": "True"}],
                "nodeInfo": {"kubeletVersion": "v1.34.3"},
            }});
            api.nodes.insert(own.into(), Whole::new(node));
            let survey = Survey {
                occupied: vec![KUBELET_CONFIG.into()],
                rivals: ["kubelet", "containerd"].map(Into::into).into(),
                listeners: [(Port::Tcp(10250), Ipv4Addr::UNSPECIFIED)].into(),
                ..server(&[(&address(host).to_string(), "eth0")])
            };
            let machine =
                Machine { survey: Some(survey.into()), ..Machine::new(Some(address(host)), MachineState::Blank) };
            world.observed.machines.insert(name(own), machine);
        }
        world.observed.api = Ok(api);
        world.observed.etcd = Ok(members);
        world.observed.at = Timestamp::now();
        world.desired.lock.releases.push(release("1.34.3".parse().unwrap()));
        let spec: Value = yaml::typed(&yaml::parse(&format!("{{version: 1.34.3, {FILE}}}")).unwrap()).unwrap();
        let file =
            json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "demo"}, "spec": spec});
        Self { world, readings, file, etcd: "3.5.21" }
    }

    pub fn edit(&mut self, host: usize, path: &str, change: impl FnOnce(&mut Value)) {
        let mut document = serde_json::from_str(self.readings[host].file(path).unwrap()).unwrap();
        change(&mut document);
        self.readings[host].files.insert(path.into(), Secret::new(document.to_string()));
    }

    /// Sets a flag of a component's static pod, and replaces the flag if the pod has it already.
    pub fn flag(&mut self, host: usize, component: Component, name: &str, value: &str) {
        self.edit(host, &manifest(component), |pod| {
            let words = pod["spec"]["containers"][0]["command"].as_array_mut().unwrap();
            words.retain(|word| !word.as_str().unwrap().starts_with(&format!("--{name}=")));
            words.push(format!("--{name}={value}").into());
        });
    }

    pub fn encrypt(&mut self, resources: Value) {
        for host in 0..3 {
            self.flag(host, Component::ApiServer, "encryption-provider-config", "/etc/keys");
            self.readings[host]
                .files
                .insert("/etc/keys".into(), Secret::new(json!({"resources": resources}).to_string()));
        }
    }

    pub fn node(&mut self, name: &str) -> &mut Whole<Node> {
        self.world.observed.api.as_mut().unwrap().nodes.entry(name.into()).or_default()
    }

    fn load(&mut self) {
        self.world.desired.cluster =
            cluster::load("cluster.yaml", yaml::to_string(&self.file).as_bytes()).unwrap().cluster;
    }

    /// In the order in which a run asks.
    pub fn plan(&mut self) -> Result<Plan, Refusal> {
        let mut hosts = Hosts::new();
        for (own, reading) in NAMES.into_iter().zip(&self.readings) {
            let mut host = Host::parse(reading.clone())?;
            host.etcd_version = host.is_control_plane().then(|| self.etcd.into());
            hosts.insert(name(own), host);
        }
        let mut secrets = adoption::secrets(&name("demo"), None, &hosts, Timestamp::now())?;
        secrets.adopted.as_mut().unwrap().etcd = adoption::newest_etcd(&hosts).unwrap().clone();
        self.world.desired.secrets = Some(secrets);
        self.load();
        let api = self.world.observed.api.as_ref().unwrap();
        self.file = adoption::complete(self.file.clone(), &self.world.desired.cluster, &hosts, api, None);
        self.load();
        let World { desired, observed, .. } = &self.world;
        let unsaved = Unsaved { secrets: true, ..Unsaved::default() };
        let plan = adoption::plan(desired, observed, &hosts, adoption::version(&hosts, observed)?, &unsaved)?;
        checker::check(&plan, &desired.cluster, observed).unwrap();
        Ok(plan)
    }
}
