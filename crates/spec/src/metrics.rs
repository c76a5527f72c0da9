//! The metrics that a node's agent serves on its TLS port, for itself and for the components that stay on loopback.

/// A process whose metrics the agent serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetricsSource {
    Agent,
    Etcd,
    ControllerManager,
    Scheduler,
    KubeProxy,
    CoreDns,
    Containerd,
    /// The pod of the built-in network's DaemonSet.
    Network,
}

impl MetricsSource {
    pub const ALL: [Self; 8] = [
        Self::Agent,
        Self::Etcd,
        Self::ControllerManager,
        Self::Scheduler,
        Self::KubeProxy,
        Self::CoreDns,
        Self::Containerd,
        Self::Network,
    ];

    /// Returns the path at which the agent serves these metrics.
    pub fn path(self) -> &'static str {
        match self {
            Self::Agent => "/metrics",
            Self::Etcd => "/metrics/etcd",
            Self::ControllerManager => "/metrics/kube-controller-manager",
            Self::Scheduler => "/metrics/kube-scheduler",
            Self::KubeProxy => "/metrics/kube-proxy",
            Self::CoreDns => "/metrics/coredns",
            Self::Containerd => "/metrics/containerd",
            Self::Network => "/metrics/network",
        }
    }

    pub fn at(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|source| source.path() == path)
    }
}
