//! Tries the user's settings on the binaries that will get them, without starting any component.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::cluster::{NodeDecl, Tuning};
use kubestead_spec::lock::{Arch, Artifact};
use kubestead_spec::node::{self, Component, FlagValue, Flags};
use kubestead_spec::{Name, Version};
use serde_json::json;

use crate::nodespec::{configured, scheduler_config, tuned};
use crate::{Action, Desired, Observed, Part, Plan, Refusal};

/// The kubelet and the scheduler have no dry run. So each is given a deliberately invalid setting, this one or the
/// next, which stops it after it has checked the user's settings.
const BAD_SCORE: i32 = 9999;
const NO_KUBECONFIG: &str = "/dev/null/kubestead-trial";
const PLUGIN_FLAGS: [&str; 2] = ["enable-admission-plugins", "disable-admission-plugins"];

/// One run of a binary.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trial {
    pub component: Component,
    /// The binary's version. This field comes before `binary` so that sorting puts an upgrade's first hop first.
    version: String,
    pub binary: Artifact,
    pub arguments: Vec<String>,
    /// The content of a configuration file, which is passed with `--config` after the other arguments.
    pub config: Option<String>,
    /// The words that must appear in the binary's help output.
    listed: Vec<String>,
    paths: Vec<String>,
}

fn arguments(flags: &Flags, last: &[&str]) -> Vec<String> {
    node::arguments(flags).into_iter().chain(last.iter().map(|word| (*word).into())).collect()
}

/// Returns the runs that check one component's settings. Each has its arguments, its configuration file, and the words
/// that its output must contain.
fn runs(component: Component, mut tuning: Tuning, minor: u16) -> Vec<(Vec<String>, Option<String>, Vec<String>)> {
    let flags = tuned(Flags::new(), &tuning);
    let plain = (arguments(&flags, &["--version"]), None, Vec::new());
    match component {
        Component::Kubelet => {
            // The trial sets its own OOM score, and `config-dir` names a folder that exists only on the node.
            tuning.flags.retain(|name, _| !["oom-score-adj", "config-dir"].contains(&name.as_str()));
            tuning.config.insert("oomScoreAdj".into(), BAD_SCORE.into());
            if minor >= 35 {
                tuning.config.insert("failCgroupV1".into(), false.into());
            }
            let kind = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"});
            let process = configured(Flags::new(), kind, tuning);
            vec![(arguments(&process.flags, &[]), Some(process.config.to_string()), Vec::new())]
        }
        Component::KubeProxy => {
            let kind = json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables"});
            let process = configured(Flags::new(), kind, tuning);
            vec![(
                arguments(&process.flags, &["--write-config-to=/dev/null"]),
                Some(process.config.to_string()),
                Vec::new(),
            )]
        }
        Component::Scheduler => {
            let config = scheduler_config(&tuning, NO_KUBECONFIG).map(|config| config.to_string());
            let reading = config.map(|config| (vec!["--secure-port=0".into()], Some(config), Vec::new()));
            [plain].into_iter().chain(reading).collect()
        }
        Component::ApiServer => {
            let lists = PLUGIN_FLAGS.iter().filter_map(|flag| flags.get(*flag)).flat_map(FlagValue::values);
            let plugins = lists.flat_map(|list| list.split(','));
            let plugins: Vec<String> = plugins.filter(|name| !name.is_empty()).map(String::from).collect();
            let help = (!plugins.is_empty()).then(|| (vec!["--help".into()], None, plugins));
            [plain].into_iter().chain(help).collect()
        }
        _ => vec![plain],
    }
}

/// Returns whether a plan's steps would give any of the user's settings to a binary.
pub fn are_at_stake(desired: &Desired, plan: &Plan) -> bool {
    let starts =
        |step: &crate::Step| step.restarts.iter().any(|component| component.binary() != Component::Agent.binary());
    desired.cluster.is_tuned() && plan.steps().any(|step| step.action() == Action::ConfigureNode || starts(step))
}

/// Returns the trials for each component that a plan starts with the user's settings. Trials run on this machine, so
/// they use each release's build for this machine's architecture.
pub fn trials(desired: &Desired, observed: &Observed, plan: &Plan) -> BTreeSet<Trial> {
    let cluster = &desired.cluster;
    let mut seen = BTreeSet::new();
    let mut trials = BTreeSet::new();
    let nodes: BTreeMap<Name, NodeDecl<'_>> =
        observed.nodes(cluster).into_iter().map(|node| (node.name.clone(), node)).collect();
    for (step, binaries) in plan.steps().filter_map(|step| Some((step, step.operation.binaries()?))) {
        let node = step.node().and_then(|name| nodes.get(name).or_else(|| nodes.get(&name.stands_in_for()?)));
        let Some((node, release)) = node.zip(desired.locked(binaries.release, Arch::OURS)) else { continue };
        let own = cluster.node_settings(&node.name).map(|(name, _)| name);
        for component in if step.action() == Action::ConfigureNode { Component::ALL.as_slice() } else { &step.restarts }
        {
            // A node that keeps its old binaries is skipped, since the trial would run another minor's binary.
            let is_held = binaries.part == Part::Agent
                && observed.spec(&node.name).is_some_and(|old| old.kubernetes.minor != binaries.release.minor);
            if is_held || !seen.insert((node.pool.map(|pool| &pool.name), own, binaries.release, *component)) {
                continue;
            }
            let paths = cluster.tuning_paths(node, *component);
            let runs_it = node.is_control_plane() || !component.is_control_plane();
            if !runs_it || paths.is_empty() {
                continue;
            }
            let Some((version, binary)) = release.binary(component.binary()) else { continue };
            let version = version.split('=').next().unwrap_or(version);
            let Version { minor, .. } = release.kubernetes;
            trials.extend(runs(*component, cluster.tuning(node, *component), minor).into_iter().map(
                |(arguments, config, listed)| Trial {
                    component: *component,
                    binary,
                    version: version.into(),
                    arguments,
                    config,
                    listed,
                    paths: paths.clone(),
                },
            ));
        }
    }
    trials
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').map(|word| word.trim_start_matches('-'))
}

/// Returns the error in a line that klog has written, or on the next line if the error is a multi-line block.
fn logged_error(text: &str) -> Option<String> {
    let (_, rest) = text.split_once(" err=")?;
    match rest.strip_prefix("<\n") {
        Some(block) => block.lines().next().map(|line| line.trim().into()),
        None => rest.lines().next().map(|line| serde_json::from_str(line).unwrap_or_else(|_| line.into())),
    }
}

impl Trial {
    fn objection(&self, succeeded: bool, said: &str) -> Option<String> {
        // The kubelet and kube-proxy only log a field that they do not know, and do not fail on it.
        if let Some(line) = said.lines().find(|line| line.contains("strict decoding error")) {
            return logged_error(line).map(|error| error.replace("strict decoding error: ", ""));
        }
        if succeeded {
            let unknown = self.listed.iter().find(|name| !words(said).any(|word| word == *name));
            return unknown.map(|name| format!("it has no admission plugin {name}"));
        }
        let marks = ["panic: ", "Error: ", "flag provided", "invalid ", "Incorrect Usage"];
        let error = said.find("\"command failed\"").and_then(|at| logged_error(&said[at..]));
        // Without any of these marks, the binary failed before it read the settings, as it does on a machine that lacks
        // its libraries.
        let error = error
            .or_else(|| said.lines().find(|line| marks.iter().any(|mark| line.starts_with(mark))).map(Into::into))?;
        let Some((_, faults)) = error.split_once("failed to validate kubelet configuration, error: ") else {
            if error.contains(NO_KUBECONFIG) {
                return None;
            }
            return error.trim_start_matches("Error: ").rsplit("error: ").next().map(String::from);
        };
        let faults =
            faults.split(", path: ").next().unwrap_or(faults).trim_matches(['[', ']']).split("invalid configuration: ");
        // Complaints about cgroups are ignored, since this machine cannot tell which cgroup version the nodes have.
        let is_theirs =
            |fault: &&str| !fault.is_empty() && !fault.contains(&BAD_SCORE.to_string()) && !fault.contains("cgroup v");
        let faults: Vec<&str> = faults.map(|fault| fault.trim_end_matches([',', ' '])).filter(is_theirs).collect();
        (!faults.is_empty()).then(|| faults.join("; "))
    }

    /// Returns a refusal if the binary's output, `said`, shows that it rejects the user's settings.
    pub fn verdict(&self, succeeded: bool, said: &str) -> Result<(), Refusal> {
        let Some(objection) = self.objection(succeeded, said) else { return Ok(()) };
        let key = |path: &String| path.rsplit('.').next().unwrap_or_default().to_owned();
        let named = self.paths.iter().find(|path| words(&objection).any(|word| word == key(path)));
        let likely = |path: &&String| {
            if objection.contains("admission plugin") {
                PLUGIN_FLAGS.contains(&key(path).as_str())
            } else {
                objection.contains("feature gate") && key(path).to_lowercase().starts_with("feature")
            }
        };
        let path = named.or(self.paths.iter().find(likely)).or(self.paths.first()).cloned().unwrap_or_default();
        let cure = "nothing was changed; correct it or remove it. In an upgrade it must suit each release on the way";
        Err(Refusal::new(format!("{} {} refuses this: {objection}", self.component, self.version), cure).at(path))
    }
}
