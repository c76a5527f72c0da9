//! Runs a cluster's commands against the stand-in for Hetzner, and injects faults into them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::mpsc::channel;

use serde_json::{Value, json};

use crate::hetzner::{Call, Fault, Hetzner};
use crate::{Cluster, shell};

pub const ZONE: &str = "example.com";

/// A cluster and the Hetzner stand-in that it runs in. The cluster is dropped first, while its cloud still exists.
pub struct Project {
    pub cluster: Cluster,
    pub cloud: Hetzner,
    /// The cloud's resources at the last call of `mark_baseline`.
    baseline: Option<Value>,
}

impl Project {
    /// A public key for `sshKeys`, without which no cluster is founded in a cloud. Nobody has its private half.
    pub const OWN_LOGIN: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJ";

    /// Writes a cluster file for Hetzner, and creates an empty DNS zone. `patch` is applied to the file's `spec`.
    pub fn new(program: impl Into<PathBuf>, cloud: Hetzner, patch: Value) -> Self {
        let mut cluster =
            Cluster::new(program, json!({"provider": {"local": null, "hetzner": {"sshKeys": [Self::OWN_LOGIN]}}}));
        cluster.edit(patch);
        cluster.environment.extend([
            ("HCLOUD_ENDPOINT", cloud.endpoint().into()),
            ("HCLOUD_TOKEN", cloud.token().into()),
            ("SSH_AUTH_SOCK", "".into()),
        ]);
        cloud.call("POST", "/zones", json!({"name": ZONE, "mode": "primary"}));
        Self { cluster, cloud, baseline: None }
    }

    /// Remembers the cloud's present resources as those that must be left after `destroy`.
    pub fn mark_baseline(&mut self) {
        self.baseline = Some(self.cloud.snapshot());
    }

    #[track_caller]
    pub fn assert_at_baseline(&self) {
        assert_eq!(&self.cloud.snapshot(), self.baseline.as_ref().expect("a baseline has been marked"));
    }

    /// Returns the names of the resources in a collection, without the cluster's name as their prefix.
    pub fn names(&self, collection: &str) -> BTreeSet<String> {
        self.cloud
            .all(collection)
            .iter()
            .map(|one| one["name"].as_str().unwrap().replace(&self.cluster.node(""), ""))
            .collect()
    }

    pub fn server(&self, suffix: &str) -> Value {
        self.cloud.all(&format!("servers?name={}", self.cluster.node(suffix))).remove(0)
    }

    /// Returns the sorted values of the DNS records with this name and type.
    pub fn records(&self, name: &str, kind: &str) -> Vec<String> {
        let sets = self
            .cloud
            .all(&format!("zones/{ZONE}/rrsets"))
            .into_iter()
            .filter(|set| set["name"] == name && set["type"] == kind);
        let values = sets
            .flat_map(|set| set["records"].as_array().unwrap().clone())
            .map(|record| record["value"].as_str().unwrap().to_owned());
        values.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn writes(&self) -> Vec<Call> {
        self.cloud.calls().into_iter().filter(|call| call.method != "GET").collect()
    }

    /// Kills a command after the cloud has performed the first call that `is_last` accepts, and before the command gets
    /// the reply. Returns the exit status and all output if the command has ended by itself.
    pub fn kill_after(
        &self,
        arguments: &[&str],
        mut is_last: impl FnMut(&Call) -> bool + Send + 'static,
    ) -> Option<(i32, String)> {
        let (tell, pid) = channel::<u32>();
        let mut pid = Some(pid);
        self.cloud.intercept(move |call| match pid.take_if(|_| is_last(call)) {
            Some(pid) => Fault::Then(Box::new(move || drop(shell(&format!("kill -9 {}", pid.recv().unwrap()))))),
            // Calls that arrive while the signal is on its way are refused, or one kill would cover several writes.
            None if pid.is_none() => Fault::Refuse(503, "unavailable"),
            None => Fault::None,
        });
        let run = self.cluster.start(arguments);
        tell.send(run.id()).unwrap();
        let (code, said) = run.finish();
        self.cloud.intercept(|_| Fault::None);
        code.map(|code| (code, said))
    }

    /// Runs a command repeatedly, and kills each run after its first write. Returns the exit status and output of the
    /// last run, and the number of kills.
    pub fn kill_after_each_write(&self, arguments: &[&str]) -> ((i32, String), usize) {
        for kills in 0..200 {
            if let Some(end) = self.kill_after(arguments, |call| call.method != "GET") {
                return (end, kills);
            }
        }
        panic!("{arguments:?} gets no further: {:?}", self.writes().last())
    }

    /// Makes each write first get a transient error, and then lose its reply when it is retried. Some reads fail too.
    pub fn make_unreliable(&self) {
        let mut seen = Vec::new();
        let mut reads = 0;
        let refusals = [(429, "rate_limit_exceeded"), (423, "locked"), (409, "conflict"), (502, ""), (504, "timeout")];
        self.cloud.intercept(move |call| {
            let own = (call.method.clone(), call.path.clone(), call.body["name"].clone());
            reads += usize::from(call.method == "GET");
            match seen.iter().filter(|past| **past == own).count() {
                _ if call.method == "GET" && reads % 23 == 0 => Fault::LoseReply,
                _ if call.method == "GET" => Fault::None,
                times => {
                    seen.push(own);
                    let (status, code) = refusals[seen.len() % refusals.len()];
                    match times {
                        0 => Fault::Refuse(status, code),
                        1 => Fault::LoseReply,
                        _ => Fault::None,
                    }
                }
            }
        });
    }
}
