//! Signing policy: what each certificate says. A requester supplies a public key and nothing else.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use kubestead_spec::Name;
use kubestead_spec::node::Leaf;

/// Bound to `cluster-admin`. Unlike `system:masters`, it loses its power with its binding.
pub const ADMIN_GROUP: &str = "kubestead:admins";
pub const PROXY_GROUP: &str = "kubestead:proxies";
pub const DNS_GROUP: &str = "kubestead:dns";
/// The agents of the control plane.
pub const AGENT_GROUP: &str = "kubestead:agents";
pub const NODE_GROUP: &str = "system:nodes";
/// A kubelet's user is this, and then its node's name.
pub const NODE_USER: &str = "system:node:";
/// The user of a node's kube-proxy and pod network is this, and then the node's name.
pub const PROXY_USER: &str = "kubestead:proxy:";
/// The user of a node's CoreDNS is this, and then the node's name.
pub const DNS_USER: &str = "kubestead:dns:";
/// The user that API servers are to kubelets.
pub const KUBELET_CALLER: &str = "kube-apiserver-kubelet-client";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Profile {
    pub user: String,
    /// Several have commas between them.
    pub group: Option<String>,
    pub client: bool,
    /// The names and addresses that it may serve; none for a client alone.
    pub serves: BTreeSet<String>,
}

impl Profile {
    pub fn client(user: impl Into<String>, group: Option<&str>) -> Self {
        Self { user: user.into(), group: group.map(str::to_owned), client: true, serves: BTreeSet::new() }
    }

    fn serving(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        // An address has one spelling in a certificate.
        let canonical = |name: &str| name.parse::<IpAddr>().map_or_else(|_| name.to_owned(), |ip| ip.to_string());
        self.serves.extend(names.into_iter().map(|name| canonical(name.as_ref())));
        self
    }

    fn server_only(self) -> Self {
        Self { client: false, ..self }
    }

    pub fn of(leaf: Leaf, node: &Name, address: Ipv4Addr, api_names: &[String]) -> Self {
        let own = [node.to_string(), address.to_string()];
        let loopback = ["localhost", "127.0.0.1"];
        let kubelet = || Self::client(format!("{NODE_USER}{node}"), Some(NODE_GROUP));
        match leaf {
            // etcd's gateway calls etcd with the server's certificate, so that one is a client too.
            Leaf::EtcdServer => Self::client(node.as_str(), None).serving(own).serving(loopback),
            Leaf::EtcdPeer => Self::client(node.as_str(), None).serving(own),
            Leaf::EtcdAdmin => Self::client("kube-etcd-healthcheck-client", None),
            Leaf::ApiServer => {
                Self::client("kube-apiserver", None).serving(own).serving(loopback).serving(api_names).server_only()
            }
            Leaf::ApiServerEtcdClient => Self::client("kube-apiserver-etcd-client", None),
            Leaf::ApiServerKubeletClient => Self::client(KUBELET_CALLER, None),
            Leaf::FrontProxyClient => Self::client("front-proxy-client", None),
            // Not for 127.0.0.1, or these two could pose as the API server.
            Leaf::ControllerManager => {
                Self::client("system:kube-controller-manager", None).serving(["kube-controller-manager"])
            }
            Leaf::Scheduler => Self::client("system:kube-scheduler", None).serving(["kube-scheduler"]),
            Leaf::Agent => Self::client(format!("kubestead:agent:{node}"), Some(AGENT_GROUP)),
            Leaf::KubeletClient => kubelet(),
            Leaf::KubeletServer => kubelet().serving(own).server_only(),
            Leaf::KubeProxy => Self::client(format!("{PROXY_USER}{node}"), Some(PROXY_GROUP)),
            Leaf::CoreDns => Self::client(format!("{DNS_USER}{node}"), Some(DNS_GROUP)),
        }
    }
}
