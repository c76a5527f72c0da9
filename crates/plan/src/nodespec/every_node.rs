//! What runs on every node: the balancer, the runtime, the kubelet, kube-proxy and DNS.

use kubestead_spec::cluster::{Cluster, NodeDecl, Provider};
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Authority, Configured, Containerd, CoreDns, Kubelet, Leaf, NodeSpec, Process, Resources};
use serde_json::json;

use super::{flags, kubeconfig};

pub(super) fn add(spec: &mut NodeSpec, cluster: &Cluster, node: &NodeDecl<'_>) {
    spec.components.api_balancer = Some(Process::default());
    spec.components.containerd = Some(Containerd { sandbox_image: layout::SANDBOX_IMAGE.into() });
    spec.components.kubelet = Some(kubelet(spec, cluster, node));
    spec.components.kube_proxy = Some(kube_proxy(spec, cluster));
    spec.components.coredns = Some(CoreDns {
        domain: layout::CLUSTER_DOMAIN.into(),
        kubeconfig: kubeconfig(spec, "coredns", port::API_BALANCER, Leaf::CoreDns),
        service: cluster.spec.network.dns_service(),
    });
}

fn kubelet(spec: &mut NodeSpec, cluster: &Cluster, node: &NodeDecl<'_>) -> Kubelet {
    let mut config = json!({
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": Authority::Kubernetes.trust_path()},
        },
        "authorization": {"mode": "Webhook"},
        "clusterDNS": [spec.address],
        "clusterDomain": layout::CLUSTER_DOMAIN,
        "containerRuntimeEndpoint": format!("unix://{}", layout::CONTAINERD_SOCKET),
        "enableDebugFlagsHandler": false,
        "enableProfilingHandler": false,
        "healthzPort": port::KUBELET_HEALTH,
        "readOnlyPort": 0,
        "registerWithTaints": node.taints(cluster),
        "tlsCertFile": Leaf::KubeletServer.cert_path(),
        "tlsPrivateKeyFile": Leaf::KubeletServer.key_path(),
    });
    if matches!(cluster.spec.provider, Provider::Local(_)) {
        // The disk and the swap are the user's machine's. By percentages, a large and fairly full
        // disk would evict every pod, and collect images that cannot be pulled again.
        config["evictionHard"] =
            json!({"memory.available": "100Mi", "nodefs.available": "256Mi", "imagefs.available": "256Mi"});
        config["imageGCHighThresholdPercent"] = 100.into();
        config["failSwapOn"] = false.into();
    }
    let flags = flags! {
        "hostname-override" => spec.name,
        "kubeconfig" => kubeconfig(spec, "kubelet", port::API_BALANCER, Leaf::KubeletClient),
        "node-ip" => spec.address,
    };
    let (millicores, memory_mib) = if node.is_control_plane() { (500, 1024) } else { (100, 384) };
    Kubelet { process: Configured { flags, config }, reserve: Resources { millicores, memory_mib } }
}

fn kube_proxy(spec: &mut NodeSpec, cluster: &Cluster) -> Configured {
    let config = json!({
        "bindAddress": spec.address,
        "clientConnection": {"kubeconfig": kubeconfig(spec, "kube-proxy", port::API_BALANCER, Leaf::KubeProxy)},
        "clusterCIDR": cluster.spec.network.pod_cidr,
        "hostnameOverride": spec.name,
        "mode": "nftables",
        "nodePortAddresses": ["primary"],
    });
    Configured { flags: Default::default(), config }
}
