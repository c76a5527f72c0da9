//! What runs on every node: the balancer, the kubelet, kube-proxy and DNS.

use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{
    Authority, Component, Configured, CoreDns, Flags, Kubelet, Leaf, NodeSpec, Process, Resources,
};
use serde_json::json;

use super::{configured, flags, kubeconfig, tuned};

pub(super) fn add(spec: &mut NodeSpec, cluster: &Cluster, node: &NodeDecl<'_>) {
    spec.components.api_balancer = Some(Process::default());

    spec.components.kubelet = Some(kubelet(spec, cluster, node));
    spec.components.kube_proxy = Some(kube_proxy(spec, cluster, node));
    let dns = cluster.tuning(node, Component::CoreDns);
    spec.components.coredns = Some(CoreDns {
        domain: layout::CLUSTER_DOMAIN.into(),
        kubeconfig: kubeconfig(spec, "coredns", port::API_BALANCER, Leaf::CoreDns),
        service: cluster.spec.network.dns_service(),
        flags: tuned(Flags::new(), &dns),
        server_blocks: dns.config.get("serverBlocks").and_then(|text| text.as_str()).unwrap_or_default().into(),
    });
}

fn kubelet(spec: &mut NodeSpec, cluster: &Cluster, node: &NodeDecl<'_>) -> Kubelet {
    let ours = json!({
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": Authority::Kubernetes.trust_path()},
        },
        "authorization": {"mode": "Webhook"},
        "clusterDNS": [cluster.spec.network.dns_address],
        "clusterDomain": layout::CLUSTER_DOMAIN,
        "containerRuntimeEndpoint": format!("unix://{}", layout::CONTAINERD_SOCKET),
        "enableDebugFlagsHandler": false,
        "enableProfilingHandler": false,
        "healthzPort": port::KUBELET_HEALTH,
        "readOnlyPort": 0,
        "registerWithTaints": node.taints(cluster),
        "rotateCertificates": true,
        "serverTLSBootstrap": true,
        "volumePluginDir": layout::VOLUME_PLUGINS,
    });

    let flags = flags! {
        "cert-dir" => layout::KUBELET_PKI,
        "kubeconfig" => kubeconfig(spec, "kubelet", port::API_BALANCER, Leaf::KubeletClient),
    };
    let (millicores, memory_mib) = if node.is_control_plane() { (500, 1024) } else { (100, 384) };
    Kubelet {
        process: configured(flags, ours, cluster.tuning(node, Component::Kubelet)),
        reserve: Resources { millicores, memory_mib },
    }
}

fn kube_proxy(spec: &mut NodeSpec, cluster: &Cluster, node: &NodeDecl<'_>) -> Configured {
    let config = json!({
        "clientConnection": {"kubeconfig": kubeconfig(spec, "kube-proxy", port::API_BALANCER, Leaf::KubeProxy)},
        "clusterCIDR": cluster.spec.network.pod_cidr,
        "mode": "nftables",
        // It writes only what has changed, so a new endpoint need not wait a second for company.
        "nftables": {"minSyncPeriod": "100ms"},
        "nodePortAddresses": ["primary"],
    });
    configured(Flags::new(), config, cluster.tuning(node, Component::KubeProxy))
}
