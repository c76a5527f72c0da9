//! The probes with which the agent checks running components.

use std::net::{Ipv4Addr, SocketAddr};

use kubestead_spec::layout::port;
use kubestead_spec::node::{Authority, Component, Leaf, NodeSpec};

use crate::Unit;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// Passes if a GET request is answered with status 200.
    Http {
        address: SocketAddr,
        path: String,
        tls: Option<Tls>,
    },
    /// Passes if the container runtime at this Unix socket says that it is ready. A connection alone would prove
    /// nothing, since the kernel accepts it for a daemon that is stopped.
    Runtime(String),
    Exists(String),
    /// Passes if the name server resolves the name.
    Dns {
        server: SocketAddr,
        name: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tls {
    pub server_name: String,
    pub trust: String,
    pub client: Option<Leaf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check {
    /// Names what the check waits for, as a phrase that can follow "waits for".
    pub what: String,
    pub probe: Probe,
}

pub(crate) fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

impl Probe {
    pub(crate) fn http(port: u16, path: &str) -> Self {
        Self::Http { address: loopback(port), path: path.into(), tls: None }
    }

    pub fn https(address: SocketAddr, server_name: &str, path: &str, client: Option<Leaf>) -> Self {
        let tls = Tls { server_name: server_name.into(), trust: Authority::Kubernetes.trust_path(), client };
        Self::Http { address, path: path.into(), tls: Some(tls) }
    }

    pub fn api_ready(address: SocketAddr) -> Self {
        Self::https(address, "localhost", "/readyz", None)
    }

    pub(crate) fn for_(self, what: &str) -> Check {
        Check { what: what.into(), probe: self }
    }
}

impl Unit {
    /// Returns the health check that asks the component itself. The others go through what it depends on.
    pub fn own_check(&self, component: Component) -> Option<&Check> {
        // The kubelet's checks begin with the runtime, if that is not ours.
        if component == Component::Kubelet { self.health.last() } else { self.health.first() }
    }

    /// Returns a probe that the process can answer even when all that it depends on is away.
    pub fn liveness(&self, component: Component) -> Option<Probe> {
        let mut probe = self.own_check(component)?.probe.clone();
        match (&mut probe, component) {
            // A serializable read needs neither a leader nor a quorum.
            (Probe::Http { path, .. }, Component::Etcd) => *path = "/health?serializable=true&exclude=NOSPACE".into(),
            (Probe::Http { path, .. }, Component::ApiServer) => *path = "/livez?exclude=etcd".into(),
            _ => {}
        }
        Some(probe)
    }
}

/// Returns the gates for a client of the API balancer: first that an API server is ready, then that the client's own
/// certificate may read a path.
pub(crate) fn api_gates(spec: &NodeSpec, access: Option<(Leaf, String)>) -> Vec<Check> {
    if spec.components.api_balancer.is_none() {
        return Vec::new();
    }
    let balancer = loopback(port::API_BALANCER);
    let access = access
        .filter(|(leaf, _)| spec.has_leaf(*leaf))
        .map(|(leaf, path)| Probe::https(balancer, "localhost", &path, Some(leaf)).for_("its access to the API"));
    [Probe::api_ready(balancer).for_("a ready API server")].into_iter().chain(access).collect()
}
