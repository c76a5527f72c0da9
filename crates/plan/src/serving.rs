//! Works out whether a cluster serves, and if not, what it waits for.

use kubestead_k8s::{Node, Workload};
use kubestead_spec::cluster::Plugin;
use kubestead_spec::survey::numbers;
use kubestead_spec::{Name, Version};

use crate::{Observed, objects};

/// Returns what a node waits for. The list is empty if its components are healthy and Kubernetes will schedule pods on
/// it.
pub fn node_waits(observed: &Observed, name: &Name) -> Vec<String> {
    if observed.is_barred(name) {
        return vec![
            "it has been revoked: take it out of the file, which with `count` means listing the other `ids`".into(),
        ];
    }
    let Some(machine) = observed.machines.get(name) else { return vec!["the machine does not exist".into()] };
    if observed.is_revoked(name) {
        return vec!["it has been revoked: take it out of the file, or wipe it to have it join anew".into()];
    }
    let Some(report) = machine.report() else {
        return vec![machine.why_unreachable().unwrap_or("the machine is blank".into())];
    };
    match &observed.api {
        _ if !report.is_healthy() => report.status.waiting.clone(),
        Ok(api) if awaits_users_network(observed, api.node(name.as_str())) => Vec::new(),
        Ok(api) => unready(api.node(name.as_str())).into_iter().collect(),
        Err(reason) => vec![format!("no API server answers: {reason}")],
    }
}

/// Returns what the cluster as a whole waits for, once its nodes wait for nothing.
pub fn cluster_waits(observed: &Observed) -> Option<String> {
    match &observed.api {
        _ if observed.is_full() => Some("etcd has reached its quota, and takes no writes".into()),
        Ok(api) if api.takes_pods => {
            let lacks_network = api.nodes.values().any(|node| awaits_users_network(observed, Some(node)));
            if lacks_network {
                return None;
            }
            let dns = api.object::<Workload>(objects::dns::DEPLOYMENT)?;
            (dns.status.available_replicas == 0).then(|| "no pod of CoreDNS is ready".into())
        }
        Ok(_) => Some("the controller manager has not set up the default namespace yet".into()),
        Err(reason) => Some(format!("no API server answers: {reason}")),
    }
}

/// Returns whether a node waits for the user's own network plugin. With the plugin `none`, such a node is as ready as
/// Kubestead can make it.
pub fn awaits_users_network(observed: &Observed, node: Option<&Node>) -> bool {
    observed.roster.as_ref().is_some_and(|roster| roster.fixed.plugin == Plugin::None)
        && unready(node).is_some_and(|why| why.contains("NetworkPluginNotReady"))
}

/// Returns what a node waits for after its kubelet has just started. `version` is the version that the kubelet should
/// report.
pub fn kubelet_waits(node: Option<&Node>, version: Option<Version>) -> Option<String> {
    let reported = node.and_then(Node::kubelet_version).map(numbers).unwrap_or_default();
    let is_old = version.is_some_and(|version| !reported.starts_with(&[1, version.minor.into(), version.patch.into()]));
    unready(node).or(is_old.then(|| "its new kubelet has not reported yet".into()))
}

/// Returns whether the cluster has a pod network. One Ready node proves that, since no node is Ready before a network
/// plugin runs on it.
pub fn has_pod_network(observed: &Observed) -> bool {
    observed.api.as_ref().is_ok_and(|api| api.nodes.values().any(|node| unready(Some(node)).is_none()))
}

fn unready(node: Option<&Node>) -> Option<String> {
    let Some(node) = node else { return Some("its Node object does not exist".into()) };
    let taints = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
    match node.ready_condition() {
        None => Some("its kubelet has not reported yet".into()),
        Some(ready) if !ready.is_true() => Some(format!("its Node is not Ready: {}", ready.message())),
        Some(_) if taints.iter().any(|key| node.has_no_schedule_taint(key)) => {
            Some("its Node is still tainted as not ready".into())
        }
        Some(_) => None,
    }
}
