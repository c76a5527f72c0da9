//! Signing policy: what each certificate says. A requester supplies a public key and nothing else.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use kubestead_spec::Name;
use kubestead_spec::node::Leaf;

/// The administrators' group, which is bound to `cluster-admin`. Unlike `system:masters`, it loses its rights when its
/// binding is removed.
pub const ADMIN_GROUP: &str = "kubestead:admins";
pub const PROXY_GROUP: &str = "kubestead:proxies";
pub const DNS_GROUP: &str = "kubestead:dns";
/// The group of the control plane's agents.
pub const AGENT_GROUP: &str = "kubestead:agents";
pub const NODE_GROUP: &str = "system:nodes";
/// The prefix of a kubelet's user name. The node's name follows it.
pub const NODE_USER: &str = "system:node:";
/// The prefix of the user name of a node's kube-proxy and pod network. The node's name follows it.
pub const PROXY_USER: &str = "kubestead:proxy:";
/// The prefix of the user name of a node's CoreDNS. The node's name follows it.
pub const DNS_USER: &str = "kubestead:dns:";
/// The user name with which API servers authenticate to kubelets.
pub const KUBELET_CALLER: &str = "kube-apiserver-kubelet-client";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Profile {
    pub user: String,
    /// The subject's group, or several groups separated by commas.
    pub group: Option<String>,
    pub client: bool,
    /// The names and addresses that the certificate may serve. The set is empty for a certificate that is only a
    /// client's.
    pub serves: BTreeSet<String>,
}

impl Profile {
    pub fn client(user: impl Into<String>, group: Option<&str>) -> Self {
        Self { user: user.into(), group: group.map(str::to_owned), client: true, serves: BTreeSet::new() }
    }

    fn serving(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        // Addresses are normalized, because a certificate stores them as bytes and they are read back in one spelling.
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
            // etcd's gateway calls etcd with the server's certificate, so that certificate must be valid for a client
            // too.
            Leaf::EtcdServer => Self::client(node.as_str(), None).serving(own).serving(loopback),
            Leaf::EtcdPeer => Self::client(node.as_str(), None).serving(own),
            Leaf::EtcdAdmin => Self::client("kube-etcd-healthcheck-client", None),
            Leaf::ApiServer => {
                Self::client("kube-apiserver", None).serving(own).serving(loopback).serving(api_names).server_only()
            }
            Leaf::ApiServerEtcdClient => Self::client("kube-apiserver-etcd-client", None),
            Leaf::ApiServerKubeletClient => Self::client(KUBELET_CALLER, None),
            Leaf::FrontProxyClient => Self::client("front-proxy-client", None),
            // The certificates of the controller manager and the scheduler do not name 127.0.0.1, or those components
            // could pose as the API server.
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
