//! Runs the real `kubestead` program in a temporary folder, as a user would.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_sim::objects::merge;
use kubestead_spec::yaml;
use serde_json::{Value, json};

use crate::{Background, Output, Stranger, eventually, run, unique, workload};

/// A user's folder and the cluster that it describes. Dropping this destroys the cluster, even after a failure.
pub struct Cluster {
    pub name: String,
    pub program: PathBuf,
    pub environment: BTreeMap<&'static str, PathBuf>,
    spec: Value,
    folder: tempfile::TempDir,
}

pub(crate) fn open_secrets(file: &Path, age_key: &Path) -> Secrets {
    let mut keyring = Keyring::default();
    keyring.add(&fs::read(age_key).unwrap()).unwrap();
    let root = yaml::parse(&fs::read_to_string(file).unwrap()).unwrap();
    Secrets::from_value(sops::decrypt(&root, &keyring).unwrap()).unwrap()
}

impl Cluster {
    /// Writes a cluster file for one offline local node with binaries from `packages`, and applies `patch` to its
    /// `spec`. The cluster is not created yet.
    pub fn new(program: impl Into<PathBuf>, patch: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let environment = [
            ("SOPS_AGE_KEY_FILE", folder.path().join("age.key")),
            ("KUBECONFIG", folder.path().join("user-kubeconfig")),
            ("XDG_STATE_HOME", folder.path().join("state")),
        ]
        .into();
        let spec =
            json!({"version": "1.34.3", "artifacts": {"source": "packages"}, "provider": {"local": {"offline": true}}});
        let mut cluster = Self { name: unique("t"), program: program.into(), environment, spec, folder };
        cluster.edit(patch);
        cluster
    }

    pub fn edit(&mut self, patch: Value) {
        merge(&mut self.spec, patch);
        let file = json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": self.name}, "spec": self.spec});
        fs::write(self.path("cluster.yaml"), yaml::to_string(&file)).unwrap();
    }

    /// Reads the cluster file again after a command has written to it, so that later edits start from its new content.
    pub fn reread(&mut self) -> &Value {
        let root = yaml::parse(&fs::read_to_string(self.path("cluster.yaml")).unwrap()).unwrap();
        self.spec = yaml::typed::<Value>(&root).unwrap()["spec"].take();
        &self.spec
    }

    /// Applies `patch` to the cluster file, runs `work`, and then undoes the edit.
    pub fn with_edit<T>(&mut self, patch: Value, work: impl FnOnce(&Self) -> T) -> T {
        let before = self.spec.clone();
        self.edit(patch);
        let result = work(self);
        self.spec = before;
        self.edit(json!({}));
        result
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Puts a file into the user's folder.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Returns the path in the cache of a binary that the lock file names.
    pub fn locked(&self, binary: &str) -> PathBuf {
        let lock = kubestead_spec::lock::Lock::parse("", &fs::read(self.path("cluster.lock")).unwrap()).unwrap();
        let (_, file) = lock.releases.iter().find_map(|release| release.binary(binary)).unwrap();
        kubestead_providers::artifacts::Cache::from_environment().unwrap().store().path(&binary.parse().unwrap(), &file)
    }

    /// Runs the Helm that the lock file names, as the cluster's administrator. `words` is split at spaces.
    pub fn helm(&self, words: &str) -> Output {
        if !self.path("helm-kubeconfig").exists() {
            self.run(&["kubeconfig", "--to", "helm-kubeconfig"]).ok();
        }
        let mut helm = self.as_user(&self.locked("helm"));
        helm.envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "KUBECACHEDIR"].map(|name| (name, self.path(name))));
        run(helm.env("KUBECONFIG", self.path("helm-kubeconfig")).env("NO_PROXY", "*").args(words.split(' ')), &[])
    }

    /// Returns the full name of the node with a suffix such as `cp-1`.
    pub fn node(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }

    /// Returns a command that runs any program in this user's folder and environment.
    pub fn as_user(&self, program: &Path) -> Command {
        let mut command = Command::new(program);

        command.env("KUBESTEAD_TIMEOUT", std::env::var("KUBESTEAD_TIMEOUT").unwrap_or("4m".into()));
        command.current_dir(&self.folder).envs(&self.environment).env_remove("SOPS_AGE_KEY");
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.as_user(&self.program);
        command.args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Output {
        run(&mut self.command(arguments), &[])
    }

    pub fn start(&self, arguments: &[&str]) -> Background {
        Background::start(&mut self.command(arguments))
    }

    /// Returns the steps in a command's JSON result as `action target`, without the cluster's name in node names.
    pub fn describe(&self, result: &Value) -> Vec<String> {
        let describe =
            |step: &Value| format!("{} {}", step["action"].as_str().unwrap(), step["target"].as_str().unwrap());
        let short = |text: String| text.replace(&self.node(""), "").replace(&self.name, "cluster");
        result["steps"].as_array().unwrap().iter().map(describe).map(short).collect()
    }

    #[track_caller]
    pub fn plan(&self) -> Vec<String> {
        self.describe(&self.run(&["plan", "-o", "json"]).json())
    }

    #[track_caller]
    pub fn apply(&self) -> Vec<String> {
        self.describe(&self.run(&["apply", "--yes", "-o", "json"]).json())
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "-o", "json"]).json()
    }

    #[track_caller]
    pub fn await_healthy(&self) -> Value {
        eventually("a healthy cluster", || {
            let status = self.status();
            if status["healthy"] == true && status["underWay"][0].is_null() {
                Ok(status)
            } else {
                Err(self.run(&["status"]).stdout)
            }
        })
    }

    pub fn nodes(&self) -> Vec<Value> {
        self.status()["nodes"].as_array().unwrap().clone()
    }

    pub fn address(&self, suffix: &str) -> String {
        self.nodes().iter().find(|node| node["name"] == self.node(suffix)).unwrap()["address"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Returns every component's process ID, keyed by node suffix and component.
    pub fn pids(&self) -> BTreeMap<(String, String), u64> {
        let mut pids = BTreeMap::new();
        for node in self.nodes() {
            let suffix = node["name"].as_str().unwrap().replace(&self.node(""), "");
            for component in node["components"].as_array().unwrap() {
                pids.insert(
                    (suffix.clone(), component["name"].as_str().unwrap().to_owned()),
                    component["pid"].as_u64().unwrap_or(0),
                );
            }
        }
        pids
    }

    /// Returns the components whose process ID has changed since `before`, each as `node component`.
    pub fn restarted_since(&self, before: &BTreeMap<(String, String), u64>) -> Vec<String> {
        let after = self.pids();
        let changed = before.iter().filter(|(unit, pid)| after.get(*unit) != Some(pid));
        changed.map(|((node, component), _)| format!("{node} {component}")).collect()
    }

    /// Returns the value of one metric of a node's agent, such as `repairs_total{kind="file"}`.
    pub fn metric(&self, suffix: &str, name: &str) -> u64 {
        let text = self.on(suffix, "curl -fsS --noproxy '*' 127.0.0.1:6448/metrics").ok();
        let sample = text.lines().find_map(|line| line.strip_prefix(&format!("kubestead_{name} ")));
        sample.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    /// Waits until a script succeeds on a node. Waiting sends no request to the agent, so it triggers no early repair.
    #[track_caller]
    pub fn await_on(&self, suffix: &str, script: &str) -> String {
        eventually(script, || self.on(suffix, script).result())
    }

    /// Runs a script on a node, with this input.
    #[track_caller]
    pub fn feed(&self, suffix: &str, script: &str, input: &str) {
        run(&mut self.command(&["exec", &self.node(suffix), "--", "sh", "-ec", script]), input.as_bytes()).ok();
    }

    /// Runs kubectl against the cluster. `words` is split at spaces.
    pub fn kubectl(&self, words: &str) -> Output {
        self.kubectl_with(&words.split(' ').collect::<Vec<_>>(), "")
    }

    pub fn kubectl_with(&self, arguments: &[&str], input: &str) -> Output {
        run(self.command(&["kubectl", "--"]).args(arguments), input.as_bytes())
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) {
        self.kubectl_with(
            &["apply", "-f", "-"],
            &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
        .ok();
    }

    /// Lets a namespace have pods that Pod Security `baseline` refuses, such as those with a hostPath or a hostPort.
    #[track_caller]
    pub fn allow_privileged_pods(&self, namespace: &str) {
        let labels = "pod-security.kubernetes.io/enforce=privileged pod-security.kubernetes.io/warn=privileged";
        self.kubectl(&format!("label --overwrite namespace {namespace} {labels}")).ok();
    }

    /// Runs a script as root on a node.
    pub fn on(&self, suffix: &str, script: &str) -> Output {
        self.run(&["exec", &self.node(suffix), "--", "sh", "-ec", script])
    }

    /// Runs a script in a pod.
    pub fn in_pod(&self, pod: &str, script: &str) -> Output {
        self.kubectl_with(&["exec", pod, "--", "busybox", "sh", "-ec", script], "")
    }

    #[track_caller]
    pub fn power(&self, verb: &str, suffixes: &[&str]) {
        run(self.command(&["machine", verb, "--yes"]).args(suffixes.iter().map(|suffix| self.node(suffix))), &[]).ok();
    }

    #[track_caller]
    pub fn load_image(&self) {
        self.run(&["image", "load", "--yes", workload::image().to_str().unwrap()]).ok();
    }

    /// Recreates the test workload on two nodes, and returns once the client pod has fetched the server pod's page.
    #[track_caller]
    pub fn serve(&self, server: &str, client: &str) {
        self.kubectl("delete pod web client --ignore-not-found --force").ok();
        workload::serve(&self.node(server), &self.node(client), |arguments, input| self.kubectl_with(arguments, input));
    }

    pub fn secrets(&self) -> Secrets {
        open_secrets(&self.path("secrets.sops.yaml"), &self.environment["SOPS_AGE_KEY_FILE"])
    }

    /// Connects a host that is not a node to the network of a local cluster.
    pub fn stranger(&self) -> Stranger {
        let switch = format!("/run/kubestead-local/{}/switch", self.secrets().cluster_id);
        Stranger::beside(switch.into(), self.address("cp-1").parse().unwrap())
    }

    /// Lists every process, mount, link, nftables rule, cgroup and folder that contains the cluster's ID or name.
    pub fn leftovers(&self) -> String {
        let id = self.secrets().cluster_id.short();
        let name = &self.name;
        // A process in a deleted cgroup has ended, and only waits for init to reap it.
        let everything = "grep -hv deleted /proc/[0-9]*/cgroup; cat /proc/self/mountinfo; ip -o link; nft list ruleset; find /sys/fs/cgroup /run/kubestead-local -maxdepth 6; ls -a /var/lib/kubestead-local";
        crate::shell(&format!("(set +e; {everything}) 2>/dev/null | grep -e {id} -e {name} || true")).ok()
    }

    fn explain_failure(&self) {
        let status = self.run(&["status"]);
        eprintln!("{}{}", status.stdout, status.stderr);
        for node in status.stdout.lines().filter(|line| line.contains("not healthy") && !line.starts_with("The")) {
            eprintln!("{}", self.run(&["logs", node.split(' ').next().unwrap(), "agent", "-n", "15"]).stdout);
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !self.path("secrets.sops.yaml").exists() {
            return;
        }
        if std::thread::panicking() {
            self.explain_failure();
            if crate::keeps_failed() {
                self.folder.disable_cleanup(true);
                return eprintln!("the cluster is kept in {}", self.folder.path().display());
            }
        }
        // The hosts of a `pull` cluster are removed with their `Lab`.
        if self.spec["provider"]["pull"].is_object() {
            return;
        }
        let mut destroyed = self.run(&["destroy", "--yes", "--delete-volumes", "--unprotect", "--overwrite"]);
        if destroyed.code == Some(2) {
            // The program may be an earlier release, which has no `--overwrite`.
            destroyed = self.run(&["destroy", "--yes", "--delete-volumes", "--unprotect"]);
        }
        let destroyed = destroyed.result();
        assert!(destroyed.is_ok() || std::thread::panicking(), "{destroyed:?}");
    }
}
