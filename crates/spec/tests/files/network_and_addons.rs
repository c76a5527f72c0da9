//! The fields for the network, the runtime and add-ons.

use kubestead_spec::cluster::{self, Cluster};
use kubestead_spec::{Cidr6, Problems, yaml};

fn load(fields: &str) -> Result<Cluster, Problems> {
    let text = format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{version: 1.34, provider: {{local: {{}}}}, {fields}}}"
    );
    cluster::load("cluster.yaml", text.as_bytes()).map(|loaded| loaded.cluster)
}

#[test]
fn every_field_survives_being_written_and_read() {
    let network = "ipv6: {}, runAs: daemonset, routing: direct, isolateNamespaces: yes, kubeProxy: off, loadBalancers: off, \
        dns: {runAs: deployment, upstreams: [192.0.2.1], zones: {corp.test: ['192.0.2.2:5353']}}";
    let addons = "{preset: ingress}, {name: a, manifests: [a], wait: true, timeout: 1m, adopt: true, dependsOn: [ingress, k]}, \
        {name: k, kustomize: k}, {name: h, helm: {chart: c, repository: 'https://r.test/x', version: 1.10.0, values: {a: null}}}";
    let cluster = load(&format!(
        "network: {{{network}}}, addons: [{addons}], runtime: external, runtimeSocket: 'unix:///run/c.sock'"
    ))
    .unwrap();
    assert_eq!(
        (cluster.runtime_socket(), cluster.spec.network.service_ranges().as_str()),
        (Some("/run/c.sock"), "10.96.0.0/12,fd00:10:96::/112")
    );
    for text in [yaml::to_string(&cluster), serde_json::to_string(&cluster).unwrap()] {
        assert_eq!(cluster::load("", text.as_bytes()).unwrap().cluster, cluster);
    }
}

#[test]
fn a_file_without_them_is_recorded_as_earlier_agents_read_it() {
    let recorded = serde_json::json!(load("").unwrap());
    let keys: Vec<&String> = recorded["spec"]["network"].as_object().unwrap().keys().collect();
    assert_eq!(keys, ["podCIDR", "serviceCIDR", "plugin", "runAs", "isolateNamespaces", "dnsAddress"]);
    assert!(recorded["spec"]["addons"].is_null() && load("").unwrap().fixed().is_default());
}

#[test]
fn a_nodes_ipv6_range_has_the_place_of_its_ipv4_range() {
    let all: Cidr6 = "fd00:10:244::/48".parse().unwrap();
    assert_eq!(
        all.for_node("10.128.0.0/9".parse().unwrap(), "10.129.2.0/24".parse().unwrap()).to_string(),
        "fd00:10:244:102::/64"
    );
}

#[test]
fn what_cannot_work_is_refused_with_its_cure() {
    let chart = |settings: &str| format!("addons: [{{name: a, helm: {{{settings}}}}}]");
    for (fields, cause, cure) in [
        ("network: {podCIDR: 'fd00::/48'}", "must be IPv4", "network.ipv6"),
        ("network: {ipv6: {podCIDR: 'fd00::/60'}}", "lacks a /64 for each node", "/56 or larger"),
        ("network: {ipv6: {podCIDR: 'fd00::1/48'}}", "not the start", "fd00::/48"),
        ("network: {ipv6: {podCIDR: 'fe80::/48'}}", "cannot be routed", "fd00::/8"),
        ("network: {ipv6: {serviceCIDR: 'fd01::/64'}}", "too large", "/108"),
        ("network: {plugin: calico, isolateNamespaces: true}", "only the built-in", "builtin"),
        ("network: {plugin: cilium, runAs: daemonset}", "for the built-in", "remove"),
        ("network: {plugin: flannel, kubeProxy: off}", "needs kube-proxy", "nftables"),
        ("network: {plugin: calico, kubeProxy: off}", "another way to the API", "api.address"),
        ("network: {helm: {version: 1.2.3}}", "has no chart", "addons"),
        ("network: {dns: {upstreams: [dns.test]}}", "by its name", "its address"),
        ("network: {dns: {zones: {'a { b': [192.0.2.1]}}}", "not a domain", "lower case"),
        ("network: {dns: {zones: {cluster.local: [192.0.2.1]}}}", "the cluster's own", "another domain"),
        ("runtime: external", "needs `runtimeSocket`", "add it"),
        ("runtime: external, runtimeSocket: '/run/a b'", "not the path", "/run/containerd"),
        ("runtimeSocket: /run/c.sock", "for the runtime `external`", "remove"),
        ("runtime: crio, artifacts: {source: packages}", "has no CRI-O", "upstream"),
        ("runtime: crio, containerd: {flags: {log-level: debug}}", "no containerd", "remove"),
        ("kubelet: {config: {cgroupDriver: cgroupfs}}", "our value of cgroupDriver", "remove"),
        ("addons: [{manifests: [a]}]", "has no name", "name:"),
        ("addons: [{name: a}]", "one source", "manifests"),
        ("addons: [{name: a, manifests: [a], kustomize: a}]", "one source", "manifests"),
        ("addons: [{name: a, manifests: ['https://a.test/a.yaml']}]", "from this disk", "a path"),
        ("addons: [{preset: ingress}, {preset: ingress}]", "two add-ons are named ingress", "name of its own"),
        ("addons: [{preset: metric-server}]", "unknown choice", "metrics-server"),
        ("addons: [{name: cilium, manifests: [a]}], network: {plugin: cilium}", "the network's add-on", "network.helm"),
        (
            "addons: [{preset: ingress}, {name: a, manifests: [a], dependsOn: [ingres]}]",
            "no add-on ingres",
            "mean ingress",
        ),
        (
            "addons: [{name: a, manifests: [a], dependsOn: [b]}, {name: b, manifests: [b], dependsOn: [a]}]",
            "circle",
            "remove one",
        ),
        (&chart("values: {}"), "`chart` is missing", "a folder"),
        (&chart("chart: 'oci://r.test/c'"), "needs `version`", "exact"),
        (&chart("chart: c, repository: 'https://r.test', version: 1.2"), "not an exact version", "three numbers"),
        (&chart("chart: c, repository: 'https://a:b@r.test', version: 1.2.3"), "not a plain URL", "passwordFile"),
        (
            &chart("chart: --post-renderer, repository: 'https://r.test', version: 1.2.3"),
            "not the name of a chart",
            "only its name",
        ),
    ] {
        let message = load(fields).expect_err(fields).to_string();
        assert!(
            message.split_once("\nhelp: ").is_some_and(|(first, rest)| first.contains(cause) && rest.contains(cure)),
            "{fields}: {message}"
        );
    }
}
