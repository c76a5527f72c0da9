//! Builds the probe's image and pods, and tells a probe pod which connections to try.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use kubestead_providers::artifacts::Cache;
use kubestead_sys::files;
use serde_json::{Value, json};

use super::Protocol;
use crate::{Background, Cluster};

pub const PROBE_IMAGE: &str = "localhost/probe:1";
/// The TCP port that `probe pump` sends to.
pub const SINK_PORT: u16 = 9;

/// Returns the path of an image that holds only the `probe` program.
pub fn probe_image() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let path = Cache::from_environment().unwrap().folder("test-tools").join("probe.tar");
        let probe = include_bytes!(concat!(env!("OUT_DIR"), "/probe"));
        let archive =
            kubestead_sys::image::archive(PROBE_IMAGE, &[("bin/probe", probe)], &json!({"Env": ["PATH=/bin"]}));
        files::ensure(&path, archive.unwrap(), files::PUBLIC).unwrap();
        path
    })
}

/// Returns a pod with the label `app: NAME` that answers on these ports in every protocol. Its namespace must be
/// privileged.
pub fn probe_pod(namespace: &str, name: &str, node: &str, ports: &[u16]) -> Value {
    let command: Vec<_> =
        ["probe".into(), "serve".into()].into_iter().chain(ports.iter().map(u16::to_string)).collect();
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [{
            "name": "main", "image": PROBE_IMAGE, "imagePullPolicy": "Never", "command": command,
            "securityContext": {"capabilities": {"add": ["NET_RAW"]}},
        }]},
    })
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub protocol: Protocol,
    pub address: IpAddr,
    pub port: u16,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}/{}", self.protocol.name(), self.address, self.port)
    }
}

/// One `kubectl exec` session that serves many requests, because starting one costs more than hundreds of connections.
pub struct Prober(Background);

impl Prober {
    pub fn start(cluster: &Cluster, namespace: &str, pod: &str) -> Self {
        Self(cluster.start(&["kubectl", "--", "exec", "-i", "-n", namespace, pod, "-c", "main", "--", "probe", "try"]))
    }

    /// Tells the probe to try these targets, and returns at once so that many pods can work together. Targets that are
    /// marked true get several seconds to answer.
    pub fn order(&mut self, targets: impl Iterator<Item = (Target, bool)>) {
        let words = targets.map(|(target, expected)| format!("{}{target} ", if expected { "+" } else { "" }));
        self.0.send(&(words.collect::<String>() + "\n"));
    }

    /// Waits for the result of the last `order`, and returns the targets that answered, in their `Display` form.
    #[track_caller]
    pub fn answered(&mut self) -> BTreeSet<String> {
        let line = self.0.await_line("answered:");
        self.0.seen.clear();
        line.split_whitespace().skip(1).map(str::to_owned).collect()
    }
}
