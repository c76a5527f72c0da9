//! Manages the machines' shared resources: the network, the firewall and an SSH key. The same comparison produces both
//! the plan and the requests.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use base64::prelude::*;
use kubestead_spec::cloud_state::{Edit, stamp};
use kubestead_spec::{ClusterId, Digest};
use reqwest::Method;
use serde_json::{Value, json};

use super::Hetzner;
use super::catalogue::Offers;
use super::client::Tries;
use super::found::{BORROWED, Found};
use super::model::address_in;

/// The largest number of rounds in `converge`. A round can create resources that depend on those of the round before.
const ROUNDS: usize = 5;

/// A request, and how the plan shows it.
pub(super) struct Work {
    pub edits: Vec<Edit>,
    method: Method,
    path: String,
    body: Value,
}

impl Work {
    pub fn post(edits: impl IntoIterator<Item = Edit>, path: impl Into<String>, body: Value) -> Self {
        Self { edits: edits.into_iter().collect(), method: Method::POST, path: path.into(), body }
    }

    pub fn delete(what: String, old: String, path: String) -> Self {
        Self { method: Method::DELETE, ..Self::post([Edit::new(what, Some(old), None)], path, Value::Null) }
    }
}

pub(super) fn made(what: impl Into<String>, new: impl ToString) -> Edit {
    Edit::new(what, None, Some(new.to_string()))
}

fn rule_title(rule: &Value) -> (String, String) {
    let ranges = rule["source_ips"].as_array().into_iter().flatten().filter_map(Value::as_str).collect::<BTreeSet<_>>();
    let [direction, port, protocol] = ["direction", "port", "protocol"].map(|key| rule[key].as_str().unwrap_or("any"));
    (format!("firewall {direction} {port}/{protocol}"), Vec::from_iter(ranges).join(", "))
}

/// Returns a public SSH key that nobody can log in with: it is a hash, so nobody has its private key. Without a key, a
/// server would get a root password, sent by email. The real keys are in the user data, and the agent later takes them
/// over.
fn no_key(id: ClusterId) -> String {
    let blob =
        [b"\0\0\0\x0bssh-ed25519\0\0\0\x20".as_slice(), &Digest::of(format!("no key {id}").as_bytes()).0].concat();
    format!("ssh-ed25519 {} none", BASE64_STANDARD.encode(blob))
}

impl Hetzner {
    pub(super) fn shared_name(&self) -> String {
        format!("{}-kubestead", self.cluster.name())
    }

    fn firewall_work(&self, found: &Found, id: ClusterId) -> Vec<Work> {
        let rule = |open: kubestead_spec::cluster::OpenPort| json!({"direction": "in", "protocol": open.protocol, "port": open.port, "source_ips": BTreeSet::from_iter(open.from)});
        let rules: Vec<Value> = self.cluster.spec.firewall.openings().into_iter().map(rule).collect();
        let titles = |rules: &[Value]| rules.iter().map(rule_title).collect::<BTreeSet<_>>();
        let old = titles(found.firewall.as_ref().map_or(&[], |firewall| &firewall.own.rules));
        let new = titles(&rules);
        let closed = old.difference(&new).map(|(what, from)| Edit::new(what, Some(from.clone()), None));
        let edits: Vec<Edit> = closed.chain(new.difference(&old).map(|(what, from)| made(what, from))).collect();
        let borrowed = self.settings.network_id.map(|id| id.to_string());
        let Some(firewall) = &found.firewall else {
            let mut labels = stamp(id, self.cluster.name());
            labels.extend(borrowed.map(|id| (BORROWED.into(), id)));
            return vec![Work::post(
                edits,
                "firewalls",
                json!({"name": self.shared_name(), "labels": labels, "rules": rules}),
            )];
        };
        let path = format!("firewalls/{}", firewall.id);
        let mut work = Vec::new();
        if firewall.label(BORROWED) != borrowed.as_deref() && found.servers.is_empty() {
            let mut labels = firewall.labels.clone();
            let edit = Edit::new("borrowed network", labels.remove(BORROWED), borrowed.clone());
            labels.extend(borrowed.map(|id| (BORROWED.into(), id)));
            work.push(Work { method: Method::PUT, ..Work::post([edit], &path, json!({"labels": labels})) });
        }
        work.extend(
            (!edits.is_empty())
                .then(|| Work::post(edits, format!("{path}/actions/set_rules"), json!({"rules": rules}))),
        );
        for (node, server) in found
            .servers
            .iter()
            .filter(|(_, server)| firewall.own.applied_to.iter().all(|to| to["server"]["id"] != server.id))
        {
            let body = json!({"apply_to": [{"type": "server", "server": {"id": server.id}}]});
            work.push(Work::post(
                [made(format!("firewall of {node}"), &firewall.name)],
                format!("{path}/actions/apply_to_resources"),
                body,
            ));
        }
        work
    }

    pub(super) fn shared_work(&self, found: &Found, offers: &Offers, id: ClusterId) -> Vec<Work> {
        let name = self.shared_name();
        let labels = stamp(id, self.cluster.name());
        let range = self.cluster.node_range();
        let mut work = Vec::new();
        let subnet =
            json!({"type": "cloud", "ip_range": range, "network_zone": offers.network_zone(&self.settings.location)});
        match found.network.as_ref() {
            _ if self.settings.network_id.is_some() => {}
            None => work.push(Work::post(
                [made("network", range)],
                "networks",
                json!({"name": name, "labels": labels, "ip_range": range, "subnets": [subnet]}),
            )),
            Some(own) if own.own.subnets.is_empty() => work.push(Work::post(
                [made("subnet", range)],
                format!("networks/{}/actions/add_subnet", own.id),
                subnet,
            )),
            Some(_) => {}
        }
        work.extend(self.firewall_work(found, id));
        if found.key.is_none() {
            let edit = made("SSH key", "one that opens nothing, so that root gets no password");
            work.push(Work::post(
                [edit],
                "ssh_keys",
                json!({"name": name, "labels": labels, "public_key": no_key(id)}),
            ));
        }
        if let Some(network) = self.network_id(found) {
            for (node, server) in
                found.servers.iter().filter(|(_, server)| address_in(&server.own.private_net, Some(network)).is_none())
            {
                let path = format!("servers/{}/actions/attach_to_network", server.id);
                work.push(Work::post([made(format!("network of {node}"), network)], path, json!({"network": network})));
            }
        }
        // Empty placement groups are deleted only once every node has a server, because a group that a killed run
        // created may be about to get its first one.
        let is_complete = self.cluster.nodes().iter().all(|node| found.servers.contains_key(&node.name));
        let unused = found.groups.iter().filter(|group| is_complete && group.own.servers.is_empty());
        work.extend(unused.map(|group| {
            Work::delete(
                format!("placement group {}", group.name),
                "empty".into(),
                format!("placement_groups/{}", group.id),
            )
        }));
        work
    }

    /// Compares and changes the resources until nothing differs. After a lost response, it therefore reads the state
    /// before it sends a request again.
    pub(super) async fn converge(
        &self,
        id: ClusterId,
        compare: impl Fn(&Found, &Offers) -> Result<Vec<Work>> + Sync,
    ) -> Result<Found> {
        let offers = self.offers().await?;
        let mut tries = Tries::new();
        let mut rounds = 0;
        let mut asked = BTreeSet::new();
        loop {
            let found = self.find(Some(id), true).await?;
            let all = compare(&found, offers)?;
            let Some(first) = all.first() else { return Ok(found) };
            // Failures are counted for each request, not for all requests together.
            if asked.insert((first.path.clone(), first.body.to_string())) {
                tries = Tries::new();
            }
            ensure!(rounds < ROUNDS, "{} is needed again and again, so something undoes it", first.path);
            let round = async {
                for Work { method, path, body, .. } in &all {
                    self.client
                        .change(method.clone(), path, body)
                        .await
                        .map_err(|error| error.context(format!("{method} {path}")))?;
                }
                Ok(())
            };
            rounds += usize::from(tries.judge(round.await).await?.is_some());
        }
    }

    /// Returns the requests that delete the shared resources. The load balancer is deleted first, and the network last,
    /// since the others are in it.
    pub(super) fn release_work(&self, found: &Found) -> Result<Vec<Work>> {
        ensure!(found.servers.is_empty(), "the cluster {} still has servers", self.cluster.name());
        let reasons = found.undeletable();
        ensure!(reasons.is_empty(), "{}", reasons.join("; "));
        let paths = [
            ("load_balancers", found.balancer.as_ref().map(|one| one.id)),
            ("ssh_keys", found.key.as_ref().map(|one| one.id)),
        ];
        let last = [
            ("firewalls", found.firewall.as_ref().map(|one| one.id)),
            ("networks", found.network.as_ref().map(|one| one.id)),
        ];
        let all =
            paths.into_iter().chain(found.groups.iter().map(|group| ("placement_groups", Some(group.id)))).chain(last);
        Ok(all
            .filter_map(|(kind, id)| Some(Work::delete(kind.into(), "present".into(), format!("{kind}/{}", id?))))
            .collect())
    }
}
