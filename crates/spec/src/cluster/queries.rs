//! Answers that combine several fields of a cluster file, or that fill in a default.

use super::{Addon, Cluster, DnsProvider, NodeDecl, Pool, Provider, Rollout, Runtime, Strategy, Unavailable, ZoneId};
use crate::Cidr;

impl Cluster {
    pub fn has_charts(&self) -> bool {
        self.spec.network.plugin.addon().is_some() || self.spec.addons.iter().any(Addon::is_chart)
    }

    /// Returns the range of the private network that a cloud creates for the nodes.
    pub fn node_range(&self) -> Cidr {
        self.spec.network.node_cidr.unwrap_or(Cidr::around([10, 0, 0, 0], 16))
    }

    /// Returns the dotted path of a field of a node's pool, or of the control plane.
    pub fn field_of(&self, node: &NodeDecl<'_>, field: &str) -> String {
        let index = node.pool.and_then(|own| self.spec.pools.iter().position(|pool| pool.name == own.name));
        index.map_or(format!("spec.controlPlane.{field}"), |index| format!("spec.pools.{index}.{field}"))
    }

    /// Returns a node's machine type, or None where the cluster file sets none. A new machine then gets the cloud's
    /// default, and an existing one stays as it is.
    pub fn machine_type<'a>(&'a self, node: &NodeDecl<'a>) -> Option<&'a str> {
        node.pool.map_or(&self.spec.control_plane.machine_type, |pool| &pool.machine_type).as_deref()
    }

    /// Returns a node's image, or None where the cluster file sets none. A new machine then gets the cloud's default,
    /// and an existing one stays as it is.
    pub fn image<'a>(&'a self, node: &NodeDecl<'a>) -> Option<&'a str> {
        node.pool.map_or(&self.spec.control_plane.image, |pool| &pool.image).as_deref()
    }

    pub fn zone(&self) -> Option<ZoneId> {
        let dns = self.spec.dns.as_ref()?;
        let own = match self.spec.provider {
            Provider::Hetzner(_) => Some(DnsProvider::Hetzner),
            Provider::Aws(_) => Some(DnsProvider::Route53),
            _ => None,
        };
        Some(ZoneId { provider: dns.provider.or(own)?, name: dns.zone.clone() })
    }

    /// Returns the API's DNS name, relative to the zone.
    pub fn api_record(&self) -> Option<String> {
        Some(self.spec.dns.as_ref()?.api.clone().unwrap_or(format!("{}-api", self.name())))
    }

    /// Returns the rollout settings of a pool, or those of the control plane if `pool` is None.
    pub fn rollout(&self, pool: Option<&Pool>) -> Rollout {
        let all = &self.spec.rollout;
        let Some(own) = pool.map(|pool| &pool.rollout) else {
            return Rollout { max_unavailable: Unavailable::Nodes(1), strategy: Strategy::InPlace, ..all.clone() };
        };
        Rollout {
            max_unavailable: own.max_unavailable.unwrap_or(all.max_unavailable),
            drain_timeout: own.drain_timeout.unwrap_or(all.drain_timeout),
            health_timeout: own.health_timeout.unwrap_or(all.health_timeout),
            strategy: own.strategy.unwrap_or(all.strategy),
        }
    }

    /// Returns whether the runtime is containerd, the only one that can be given an image archive. An external runtime
    /// is assumed to be containerd unless its socket is named for another.
    pub fn takes_images(&self) -> bool {
        self.spec.runtime != Runtime::Crio
            && !self.runtime_socket().is_some_and(|socket| socket.contains("crio") || socket.contains("dockerd"))
    }

    /// Returns the path of the socket of the runtime `external`.
    pub fn runtime_socket(&self) -> Option<&str> {
        self.spec.runtime_socket.as_deref().map(|socket| socket.strip_prefix("unix://").unwrap_or(socket))
    }
}
