//! The certificates of a node and their files, under kubeadm's names where it has one.

use serde::{Deserialize, Serialize};

use super::Component;
use crate::layout::{KUBELET_PKI, PKI};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Authority {
    Kubernetes,
    Etcd,
    FrontProxy,
}

impl Authority {
    pub const ALL: [Self; 3] = [Self::Kubernetes, Self::Etcd, Self::FrontProxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "ca",
            Self::Etcd => "etcd/ca",
            Self::FrontProxy => "front-proxy-ca",
        }
    }

    /// Returns the path of the file that holds every trusted CA certificate, with that of the signing CA first.
    pub fn trust_path(self) -> String {
        format!("{PKI}/{}.crt", self.name())
    }

    pub fn key_path(self) -> String {
        format!("{PKI}/{}.key", self.name())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Leaf {
    EtcdServer,
    EtcdPeer,
    EtcdAdmin,
    ApiServer,
    ApiServerEtcdClient,
    ApiServerKubeletClient,
    FrontProxyClient,
    ControllerManager,
    Scheduler,
    /// A control-plane agent uses this certificate to approve certificate signing requests and to maintain Node
    /// objects.
    Agent,
    KubeletClient,
    KubeletServer,
    KubeProxy,
    CoreDns,
}

impl Leaf {
    /// Every node has these certificates, and a worker may ask for no others.
    pub const EVERY_NODE: [Self; 4] = [Self::KubeletClient, Self::KubeletServer, Self::KubeProxy, Self::CoreDns];

    pub const CONTROL_PLANE: [Self; 10] = [
        Self::EtcdServer,
        Self::EtcdPeer,
        Self::EtcdAdmin,
        Self::ApiServer,
        Self::ApiServerEtcdClient,
        Self::ApiServerKubeletClient,
        Self::FrontProxyClient,
        Self::ControllerManager,
        Self::Scheduler,
        Self::Agent,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::EtcdServer => "etcd/server",
            Self::EtcdPeer => "etcd/peer",
            Self::EtcdAdmin => "etcd/healthcheck-client",
            Self::ApiServer => "apiserver",
            Self::ApiServerEtcdClient => "apiserver-etcd-client",
            Self::ApiServerKubeletClient => "apiserver-kubelet-client",
            Self::FrontProxyClient => "front-proxy-client",
            Self::ControllerManager => "controller-manager",
            Self::Scheduler => "scheduler",
            Self::Agent => "agent",
            Self::KubeletClient => "kubelet-client",
            Self::KubeletServer => "kubelet-server",
            Self::KubeProxy => "kube-proxy",
            Self::CoreDns => "coredns",
        }
    }

    pub fn authority(self) -> Authority {
        match self {
            Self::EtcdServer | Self::EtcdPeer | Self::EtcdAdmin | Self::ApiServerEtcdClient => Authority::Etcd,
            Self::FrontProxyClient => Authority::FrontProxy,
            _ => Authority::Kubernetes,
        }
    }

    /// Returns whether the kubelet rotates this certificate itself. Such a certificate shares one file with its key,
    /// behind a symbolic link.
    pub fn is_kubelets(self) -> bool {
        matches!(self, Self::KubeletClient | Self::KubeletServer)
    }

    /// Returns the component that is slow to notice a renewal of this certificate, because it rereads the file every
    /// five minutes or never. etcd and the API server read their certificates for each new connection.
    pub fn slow_reader(self) -> Option<Component> {
        match self {
            Self::ControllerManager => Some(Component::ControllerManager),
            Self::Scheduler => Some(Component::Scheduler),
            Self::KubeletClient | Self::KubeletServer => Some(Component::Kubelet),
            Self::KubeProxy => Some(Component::KubeProxy),
            Self::CoreDns => Some(Component::CoreDns),
            _ => None,
        }
    }

    fn path(self, extension: &str) -> String {
        if self.is_kubelets() {
            format!("{KUBELET_PKI}/{}-current.pem", self.name())
        } else {
            format!("{PKI}/{}.{extension}", self.name())
        }
    }

    pub fn cert_path(self) -> String {
        self.path("crt")
    }

    pub fn key_path(self) -> String {
        self.path("key")
    }
}
