//! Creates, starts, stops and deletes servers. After a lost response, each operation reads the current state before it
//! sends its request again.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_spec::cloud_state::{self, Labels, label, stamp};
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use kubestead_spec::{ClusterId, Diagnostic};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::Hetzner;
use super::client::{Tries, read};
use super::model::{Group, Resource, Server, address_in};
use crate::Order;

/// The largest number of servers in one placement group.
const SPREAD: usize = 10;
const SHUTDOWN: Duration = Duration::from_secs(120);

/// The last listing of the cluster's servers, and when it began.
#[derive(Default)]
pub(super) struct Listing(Option<(Instant, BTreeMap<u64, Resource<Server>>)>);

impl Hetzner {
    pub(super) fn describe(&self, server: &Resource<Server>) -> cloud_state::Server {
        let own = &server.own;
        cloud_state::Server {
            id: server.id.to_string(),
            name: server.name.clone(),
            provider_id: format!("hcloud://{}", server.id),
            kind: own.server_type.name.clone(),
            arch: own.server_type.arch(),
            disk: Some(own.primary_disk_size),
            running: own.status != "off",
            public: own.public_net.ipv4.as_ref().and_then(|address| address.ip),
            keeps_address: true,
            private: address_in(&own.private_net, self.known().network),
            protected: server.protection.delete,
            labels: server.labels.clone(),
        }
    }

    pub(super) async fn server(&self, id: &str) -> Result<Resource<Server>> {
        self.client.one(&format!("servers/{id}"), "server").await?.with_context(|| format!("the server {id} has gone"))
    }

    /// Returns a server from a listing that began after this call. Servers that become ready together share one
    /// listing.
    async fn listed(&self, id: u64) -> Result<Resource<Server>> {
        let asked = Instant::now();
        sleep(Duration::from_millis(50)).await;
        let mut listing = self.listing.lock().await;
        if listing.0.as_ref().is_none_or(|(begun, _)| *begun < asked) {
            listing.0 = Some((
                Instant::now(),
                self.named("servers").await?.into_iter().map(|server| (server.id, server)).collect(),
            ));
        }
        listing
            .0
            .as_ref()
            .and_then(|(_, all)| all.get(&id).cloned())
            .with_context(|| format!("the server {id} has gone"))
    }

    /// Finds a resource by its name, which is unique in the project. Fails if the resource is not this cluster's.
    pub(super) async fn look_up<T: serde::de::DeserializeOwned>(
        &self,
        id: ClusterId,
        kind: &str,
        name: &str,
    ) -> Result<Option<Resource<T>>> {
        let found = self.client.list::<Resource<T>>(kind, Some(("name", name))).await?.pop();
        ensure!(
            found.as_ref().is_none_or(|found| found.cluster() == Some(id)),
            Diagnostic::new(format!("among the project's {kind}, the name {name} is taken"), "rename that one")
        );
        Ok(found)
    }

    /// Reserves a slot in one of the pool's placement groups, and returns the group's ID. It creates a group if none
    /// has room.
    async fn place(&self, id: ClusterId, pool: &str) -> Result<u64> {
        let mut groups = self.groups.lock().await;
        let has_room =
            |group: &Resource<Group>| group.label(label::GROUP) == Some(pool) && group.own.servers.len() < SPREAD;
        if !groups.iter().any(has_room) {
            let mut names = (1..).map(|number| format!("{}-{pool}-{number}", self.shared_name()));
            let name = names.find(|name| groups.iter().all(|group| group.name != *name)).unwrap_or_default();
            let mut labels = stamp(id, self.cluster.name());
            labels.insert(label::GROUP.into(), pool.into());
            groups.push(
                self.make(id, "placement_groups", &json!({"name": name, "labels": labels, "type": "spread"})).await?.0,
            );
        }
        let group = groups.iter_mut().find(|group| has_room(group)).context("no placement group has room")?;
        group.own.servers.push(0);
        Ok(group.id)
    }

    /// Creates a resource. Returns the resource, and whether all its actions are known to have finished.
    pub(super) async fn make<T: serde::de::DeserializeOwned>(
        &self,
        id: ClusterId,
        kind: &str,
        body: &Value,
    ) -> Result<(Resource<T>, bool)> {
        let key = kind.trim_end_matches('s');
        let mut tries = Tries::new();
        loop {
            if tries.count > 0
                && let Some(found) = self.look_up(id, kind, body["name"].as_str().unwrap_or_default()).await?
            {
                return Ok((found, false));
            }
            if let Some(mut answer) = tries.judge(self.client.change(Method::POST, kind, body).await).await? {
                return Ok((read(answer[key].take(), key)?, true));
            }
        }
    }

    /// Repeatedly reads a server and runs the action that `next` returns for it, until `next` returns `None`.
    pub(super) async fn bring(
        &self,
        id: &str,
        next: impl Fn(&Resource<Server>) -> Option<(&'static str, Value)>,
    ) -> Result<cloud_state::Server> {
        let mut tries = Tries::new();
        let mut done = Vec::new();
        loop {
            let server = self.server(id).await?;
            let Some((action, body)) = next(&server) else { return Ok(self.describe(&server)) };
            ensure!(
                done.iter().filter(|past| **past == action).count() < 3,
                "{action} has no effect on {}",
                server.name
            );
            done.extend(
                tries.judge(self.client.act(&format!("servers/{id}"), action, &body).await).await?.map(|()| action),
            );
        }
    }

    pub(super) async fn create_server(&self, id: ClusterId, order: &Order) -> Result<cloud_state::Server> {
        let known = self.known();
        let ((network, firewall), key) = known
            .network
            .zip(known.firewall)
            .zip(known.key)
            .context("the network, the firewall or the key has gone")?;
        let body = json!({
            "name": order.node, "labels": order.labels, "server_type": order.kind, "image": order.image, "location": self.settings.location,
            "networks": [network], "firewalls": [{"firewall": firewall}], "ssh_keys": [key], "user_data": order.user_data.expose(),
            "placement_group": self.place(id, order.labels.get(label::GROUP).map_or(CONTROL_PLANE_GROUP, String::as_str)).await?,
            "public_net": {"enable_ipv4": true, "enable_ipv6": self.cluster.spec.network.ipv6.is_some()},
        });
        let (made, is_done) = self.make::<Server>(id, "servers", &body).await?;
        ensure!(made.node().as_ref() == Some(&order.node), "the server {} is another node of this cluster", made.name);
        let started = Instant::now();
        // If the response that named the server's actions was lost, they may still be running, so wait for the address.
        loop {
            let server = self.describe(&self.listed(made.id).await?);
            if server.private.is_some() {
                return Ok(server);
            }
            ensure!(
                !is_done && started.elapsed() < SHUTDOWN,
                Diagnostic::new(format!("{} has no address in the network", server.name), "run this again")
            );
            sleep((started.elapsed() / 2).min(Duration::from_secs(5))).await;
        }
    }

    /// Replaces Kubestead's labels on a server. Hetzner replaces all labels at once, so the other labels are copied
    /// from `server` as it was last read.
    pub(super) async fn put_labels(&self, server: &cloud_state::Server, ours: &Labels) -> Result<cloud_state::Server> {
        let mut labels = server.labels.clone();
        labels.retain(|key, _| !key.starts_with(label::PREFIX));
        labels.extend(ours.clone());
        let path = format!("servers/{}", server.id);
        let body = json!({"labels": labels});
        let mut tries = Tries::new();
        while tries.judge(self.client.change(Method::PUT, &path, &body).await).await?.is_none() {}
        Ok(cloud_state::Server { labels, ..server.clone() })
    }

    pub(super) async fn power_on(&self, id: &str) -> Result<cloud_state::Server> {
        self.bring(id, |server| (server.own.status == "off").then_some(("poweron", Value::Null))).await
    }

    pub(super) async fn power_off(&self, id: &str, gently: bool) -> Result<()> {
        let started = Instant::now();
        let mut tries = Tries::new();
        if gently {
            while self.server(id).await?.own.status != "off"
                && tries
                    .judge(self.client.act(&format!("servers/{id}"), "shutdown", &Value::Null).await)
                    .await?
                    .is_none()
            {}
            // The shutdown action finishes as soon as the operating system has been signalled, so wait until the server
            // is off.
            while started.elapsed() < SHUTDOWN && self.server(id).await?.own.status != "off" {
                sleep((started.elapsed() / 3).clamp(Duration::from_millis(200), Duration::from_secs(5))).await;
            }
        }
        self.bring(id, |server| (server.own.status != "off").then_some(("poweroff", Value::Null))).await.map(drop)
    }

    /// Changes a server's type and starts it. The disk keeps its size, so that the type can be changed back.
    pub(super) async fn change_type(&self, id: &str, kind: &str) -> Result<cloud_state::Server> {
        let change = |server: &Resource<Server>| {
            (server.own.server_type.name != kind)
                .then(|| ("change_type", json!({"server_type": kind, "upgrade_disk": false})))
        };
        let changed = self.bring(id, change).await;
        changed.and(self.power_on(id).await)
    }

    /// Deletes the resource at `path`. `key` is the field of a response that holds the resource. Its labels are read
    /// again first, since someone may have taken it out of the cluster.
    pub(super) async fn remove(&self, id: ClusterId, path: &str, key: &str) -> Result<()> {
        let mut tries = Tries::new();
        while let Some(found) = self.client.one::<Resource<Value>>(path, key).await? {
            ensure!(
                found.cluster() == Some(id),
                "the {key} {} does not bear this cluster's ID, so it stays",
                found.name
            );
            if tries.judge(self.client.change(Method::DELETE, path, &Value::Null).await).await?.is_some() {
                break;
            }
        }
        Ok(())
    }
}
