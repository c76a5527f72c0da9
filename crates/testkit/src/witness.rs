//! Two clients that keep running while a cluster changes: one writes to the API, and one fetches pages from a Service.

use serde_json::{Value, json};

use crate::writer::{Access, Record, Writer};
use crate::{Cluster, Kubeadm, Lab, Output, eventually, workload};

pub struct Witness {
    writer: Writer,
    /// The number of lines in the fetcher pod's log that have been checked.
    fetched: usize,
}

/// Returns a Deployment of three replicas, a PodDisruptionBudget that keeps two available, and their Service.
pub fn replicas() -> [Value; 3] {
    let mut pod = workload::web_pod("three", None);
    // The pod ignores SIGTERM, so it keeps serving for the whole grace period.
    pod["spec"]["terminationGracePeriodSeconds"] = 2.into();
    pod["spec"]["containers"][0]["readinessProbe"] =
        json!({"tcpSocket": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 5});
    let selector = json!({"matchLabels": {"app": "three"}});
    let metadata = json!({"name": "three"});
    let template = json!({"metadata": {"labels": {"app": "three"}}, "spec": pod["spec"]});
    [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"replicas": 3, "selector": selector, "template": template}}),
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": {"minAvailable": 2, "selector": selector}}),
        workload::service("three", "three", "ClusterIP"),
    ]
}

impl Witness {
    /// Starts both clients. The fetcher is a pod on `node`, which must stay in the cluster. The workload's image must
    /// be loaded already.
    pub fn start(cluster: &Cluster, node: &str) -> Self {
        let kubectl = |arguments: &[&str], input: &str| cluster.kubectl_with(arguments, input);
        Self::begin(Access::of(cluster), cluster.address(node), &cluster.node(node), kubectl)
    }

    /// Starts both clients on a kubeadm cluster. The writer uses kubeadm's credential, and the fetcher runs on the
    /// first host.
    pub fn of_kubeadm(kubeadm: &Kubeadm) -> Self {
        let kubectl = |arguments: &[&str], input: &str| kubeadm.kubectl(arguments, input);
        Self::begin(Access::of_kubeadm(kubeadm), kubeadm.servers.address(0), &Lab::hostname(0), kubectl)
    }

    fn begin(access: Access, server: String, node: &str, kubectl: impl Fn(&[&str], &str) -> Output) -> Self {
        let create = |items: &[Value]| {
            kubectl(&["apply", "-f", "-"], &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())
                .ok()
        };
        create(&replicas());
        kubectl(&["rollout", "status", "deployment/three", "--timeout=240s"], "").ok();
        let script = "get() { busybox timeout 3 busybox wget -qO- $THREE_SERVICE_HOST 2>/why; }
            until get >/dev/null; do :; done; while :; do get || get || echo failed $(busybox date +%T; busybox cat /why); busybox usleep 300000; done";
        create(&[workload::pod("fetcher", Some(node), script)]);
        eventually("a first page", || {
            kubectl(&["logs", "fetcher"], "").result().and_then(|log| log.find("served").ok_or(log))
        });
        Self { writer: Writer::start(access, vec![server]), fetched: 0 }
    }

    /// Ends the writes to the API. The fetcher is a pod, and runs on.
    pub fn stop_writing(&mut self) {
        self.writer.stop();
    }

    /// Asserts that since the last call no acknowledged write was lost and no page request failed. A write may have
    /// failed only if it had fewer than `servers` API servers to choose from.
    #[track_caller]
    pub fn assert_unharmed(&mut self, cluster: &Cluster, servers: usize) {
        self.assert_unharmed_by(|arguments| cluster.kubectl_with(arguments, ""), servers)
    }

    /// Asserts the same as `assert_unharmed`, and reads the cluster through the given kubectl.
    #[track_caller]
    pub fn assert_unharmed_by(&mut self, kubectl: impl Fn(&[&str]) -> Output, servers: usize) {
        let Record { acknowledged, retried, mut failures } = self.writer.take();
        let lost = crate::writer::lost(&acknowledged, &kubectl);
        let log = kubectl(&["logs", "fetcher"]).ok();
        let pages: Vec<&str> = log.lines().skip(std::mem::replace(&mut self.fetched, log.lines().count())).collect();
        eprintln!(
            "   {} writes, {retried} retried, {} failed; {} pages",
            acknowledged.len(),
            failures.len(),
            pages.len()
        );
        failures.retain(|(known, _)| *known >= servers);
        assert!(
            !acknowledged.is_empty() && lost.is_empty() && failures.is_empty(),
            "lost {lost:?}, failed {failures:#?}"
        );
        let failed: Vec<&&str> = pages.iter().filter(|page| **page != "served").collect();
        assert!(!pages.is_empty() && failed.is_empty(), "{} pages failed: {failed:#?}", failed.len());
    }
}
