//! Builds the `kube-dns` Service, CoreDNS's role, and the CoreDNS Deployment if CoreDNS runs as one.

use kubestead_render::{Place, corefile};
use kubestead_spec::Digest;

use kubestead_spec::layout::port;
use kubestead_spec::node::{BuiltImage, arguments};
use kubestead_spec::survey::numbers;
use serde_json::{Value, json};

use super::object;
use super::rbac::account;
use crate::{Desired, Observed, nodespec};

pub const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
pub(super) const ROLE: &str = "kubestead:dns";
const NAME: &str = "coredns";
const READY: u16 = 8181;

fn deployment(desired: &Desired, observed: &Observed, labels: &Value) -> Vec<Value> {
    let cluster = &desired.cluster;
    let dns = nodespec::coredns(cluster, &cluster.spec.coredns);
    // CoreDNS does not start with a `resolv.conf` that lists no resolver.
    let has_resolvers = !cluster.spec.system.resolvers.is_empty()
        || observed.reports().all(|(_, report)| !report.facts.resolvers.is_empty());
    let upstreams = if has_resolvers { vec!["/etc/resolv.conf".into()] } else { Vec::new() };
    let text = corefile(&dns, Place::Pod { ready: READY }, &upstreams);
    // The oldest version is used, so the pods restart only once every node has the new binary, and thus the new image.
    let versions = observed.specs().filter_map(|spec| Some(spec.binary(NAME)?.version.as_str()));
    let version = versions.min_by_key(|version| numbers(version)).unwrap_or_default();
    let (image, pull) = if cluster.takes_images() {
        (BuiltImage::CoreDns.name().into(), "Never")
    } else {
        // conda's versions end in `=build`.
        (format!("registry.k8s.io/coredns/coredns:v{}", version.split('=').next().unwrap_or(version)), "IfNotPresent")
    };
    let flags = arguments(&dns.flags).into_iter();
    let container = json!({
        "name": NAME,
        "image": image,
        "imagePullPolicy": pull,
        "args": flags.chain(["--conf=/etc/coredns/Corefile".into()]).collect::<Vec<_>>(),
        "ports": [
            {"name": "dns", "containerPort": port::DNS, "protocol": "UDP"},
            {"name": "dns-tcp", "containerPort": port::DNS, "protocol": "TCP"},
            {"name": "metrics", "containerPort": port::DNS_METRICS, "protocol": "TCP"},
        ],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": READY}, "periodSeconds": 2},
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
            "readOnlyRootFilesystem": true,
        },
        "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
    });
    let pod = json!({
        "serviceAccountName": NAME,
        "dnsPolicy": "Default",
        "priorityClassName": "system-cluster-critical",
        "securityContext": {
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
            "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": port::DNS.to_string()}],
        },
        "tolerations": [{"key": kubestead_spec::cluster::CONTROL_PLANE_LABEL, "operator": "Exists", "effect": "NoSchedule"}],
        "topologySpreadConstraints": [{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }],
        "containers": [container],
        "volumes": [{"name": "config", "configMap": {"name": NAME}}],
    });
    let inputs = json!({"kubestead.dev/inputs": Digest::of(format!("{version} {text}").as_bytes()).short()});
    let template = json!({"metadata": {"labels": labels, "annotations": inputs}, "spec": pod});
    let content = json!({"metadata": {"labels": labels}, "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}});
    let own = [
        object("ConfigMap", Some("kube-system"), NAME, json!({"data": {"Corefile": text}})),
        object("Deployment", Some("kube-system"), NAME, content),
    ];
    [account(NAME, ROLE), own].concat()
}

pub(super) fn objects(desired: &Desired, observed: &Observed) -> Vec<Value> {
    if desired.cluster.spec.network.dns_is_off() {
        return Vec::new();
    }
    let network = &desired.cluster.spec.network;
    let watch = ["list", "watch"];
    let labels = json!({"k8s-app": "kube-dns"});
    let rules = json!({"rules": [
        {"apiGroups": [""], "resources": ["endpoints", "namespaces", "services"], "verbs": watch},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": watch},
    ]});
    let mut service =
        json!({"metadata": {"labels": labels}, "spec": {"clusterIP": network.dns_service(), "ports": ports()}});
    let mut objects = vec![object("ClusterRole", None, ROLE, rules)];
    if network.dns_is_deployment() {
        objects.extend(deployment(desired, observed, &labels));
        service["spec"]["selector"] = labels;
    } else {
        service["spec"]["internalTrafficPolicy"] = "Local".into();
    }
    objects.push(object("Service", Some("kube-system"), "kube-dns", service));
    objects
}

pub(super) fn ports() -> Value {
    json!([
        {"name": "dns", "port": port::DNS, "protocol": "UDP"},
        {"name": "dns-tcp", "port": port::DNS, "protocol": "TCP"},
    ])
}
