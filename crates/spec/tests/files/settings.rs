//! The settings of components, the cluster's domain, and the limits on a file's size.

use kubestead_spec::cluster::{self, Cluster, tuning_field};
use kubestead_spec::node::settings::{self, Access};
use kubestead_spec::node::{Component, arguments};
use kubestead_spec::{Problems, yaml};
use serde_json::{Value, json};

const OWN_RUNTIME: &str = "runtime: external, runtimeSocket: /run/c.sock";

fn load(fields: &str) -> Result<Cluster, Problems> {
    let text = format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{version: 1.34, provider: {{local: {{}}}}, {fields}}}"
    );
    cluster::load("cluster.yaml", text.as_bytes()).map(|loaded| loaded.cluster)
}

#[track_caller]
fn refused(fields: &str, words: &[&str]) {
    let problem = load(fields).map(drop).expect_err("the file is bad").list.remove(0);
    let message = format!("{}\n{}", problem.cause, problem.cure);
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

/// Returns a block of `config` that sets the field at a dotted path.
fn config_with(path: &str) -> Value {
    path.rsplit('.').fold(json!("x"), |value, key| json!({key: value}))
}

#[test]
fn a_flag_is_reserved_exactly_where_its_field_is() {
    for component in Component::ALL {
        for setting in settings::of(component).filter(|setting| setting.access != Access::FieldOnly) {
            let Some((flag, field)) = setting.flag.zip(setting.field) else { continue };
            let blocks = [json!({"flags": {flag.replace('*', "x"): "x"}}), json!({"config": config_with(field)})];
            for block in blocks {
                let fields = format!("controlPlane: {{{}: {block}}}", tuning_field(component));
                assert_eq!(load(&fields).is_ok(), setting.access == Access::Open, "{fields}");
            }
        }
    }
}

#[test]
fn etcd_keeps_its_json_gateway_on_the_client_port() {
    for flag in ["enable-grpc-gateway: false", "listen-client-http-urls: 'https://127.0.0.1:2382'"] {
        refused(&format!("controlPlane: {{etcd: {{flags: {{{flag}}}}}}}"), &["depends on our value"]);
    }
    load("controlPlane: {etcd: {flags: {enable-grpc-gateway: true}}}").unwrap();
}

#[test]
fn the_cgroup_driver_is_the_users_only_with_an_external_runtime() {
    for block in ["flags: {cgroup-driver: systemd}", "config: {cgroupDriver: systemd}"] {
        refused(&format!("kubelet: {{{block}}}"), &["depends on our value"]);
        load(&format!("{OWN_RUNTIME}, kubelet: {{{block}}}")).unwrap();
    }
}

#[test]
fn a_flag_that_its_component_would_ignore_is_refused_with_its_field() {
    refused("kubeProxy: {flags: {conntrack-min: 7}}", &["ignores --conntrack-min", "kubeProxy.config.conntrack.min"]);
    load("kubeProxy: {flags: {v: 2}}").unwrap();

    let scheduler = |block: &str| format!("controlPlane: {{scheduler: {{{block}}}}}");
    load(&scheduler("flags: {kube-api-qps: 9}")).unwrap();
    refused(&scheduler("flags: {kube-api-qps: 9}, config: {parallelism: 4}"), &["config.clientConnection.qps"]);
    refused(&scheduler("flags: {config: /own}, config: {parallelism: 4}"), &["would ignore scheduler.config"]);
}

#[test]
fn a_field_that_a_wider_flag_would_hide_is_refused() {
    for (flag, field) in [
        ("max-pods: 9", "maxPods: 8"),
        ("pod-max-pids: 9", "podPidsLimit: 8"),
        ("sync-frequency: 9s", "syncFrequency: 8s"),
        ("eviction-soft: a<1", "evictionSoft: {a: '2'}"),
    ] {
        let wide = format!("kubelet: {{flags: {{{flag}}}}}");
        let narrow = format!("kubelet: {{config: {{{field}}}}}");
        let node = format!("nodes: {{demo-w-1: {{{narrow}}}}}");
        refused(&format!("{wide}, pools: [{{name: w, {narrow}}}]"), &["no effect", "spec.kubelet.flags"]);
        refused(&format!("pools: [{{name: w, {wide}}}], {node}"), &["no effect", "spec.pools.0.kubelet.flags"]);
        load(&format!("{narrow}, pools: [{{name: w, {wide}}}]")).unwrap();
        load(&format!("pools: [{{name: w}}, {{name: other, {wide}}}], {node}")).unwrap();
    }
    let with_gate = |gate: &str| {
        format!(
            "kubelet: {{flags: {{feature-gates: A=true}}}}, controlPlane: {{kubelet: {{featureGates: {{{gate}: false}}}}}}"
        )
    };
    refused(&with_gate("A"), &["A would have no effect"]);
    load(&with_gate("B")).unwrap();
}

#[test]
fn a_flag_takes_a_list_and_keeps_each_value_as_typed() {
    let cluster = load("kubelet: {flags: {a: [1.10, no, 'x,y'], b: 1.10, c: [off]}}").unwrap();
    assert_eq!(arguments(&cluster.spec.kubelet.flags), ["--a=1.10", "--a=no", "--a=x,y", "--b=1.10", "--c=off"]);
    assert_eq!(json!(cluster.spec.kubelet.flags), json!({"a": ["1.10", "no", "x,y"], "b": "1.10", "c": "off"}));
    assert_eq!(serde_json::from_str::<Cluster>(&json!(cluster).to_string()).unwrap(), cluster);
    assert_eq!(cluster::load("", yaml::to_string(&cluster).as_bytes()).unwrap().cluster, cluster);

    refused("kubelet: {flags: {a: []}}", &["empty list"]);
    refused("kubelet: {flags: {a: [[b]]}}", &["expected text"]);
    refused(&format!("kubelet: {{flags: {{a: {}}}}}", "x".repeat(128 << 10)), &["limit of 128 KiB"]);
}

#[test]
fn the_kubelets_domain_must_be_the_one_that_is_served() {
    for block in ["flags: {cluster-domain: corp.test}", "config: {clusterDomain: corp.test}"] {
        let kubelet = format!("kubelet: {{{block}}}");
        refused(&kubelet, &["no Service", "set network.domain"]);
        refused(&format!("{kubelet}, network: {{domain: other.test, dns: {{runAs: off}}}}"), &["set network.domain"]);
        load(&format!("{kubelet}, network: {{domain: corp.test}}")).unwrap();
        // A cluster with a DNS of its own may have been adopted with such a file.
        load(&format!("{kubelet}, network: {{dns: {{runAs: off}}}}")).unwrap();
    }
}

#[test]
fn a_domain_is_a_dns_name_that_is_no_other_zone() {
    for domain in ["Corp.test", "corp.test.", "10.0.0.1", "''"] {
        refused(&format!("network: {{domain: {domain}}}"), &["is not a domain"]);
    }
    refused("network: {domain: in-addr.arpa}", &["reverse lookups"]);
    refused(&format!("network: {{domain: {}a}}", "a.".repeat(60)), &["limit of 120"]);
    refused("network: {domain: corp.test, dns: {zones: {corp.test: [192.0.2.1]}}}", &["the cluster's own"]);
    load("network: {domain: corp.test, dns: {zones: {cluster.local: [192.0.2.1]}}}").unwrap();
    assert!(json!(load("network: {domain: cluster.local}").unwrap())["spec"]["network"]["domain"].is_null());
}

#[test]
fn a_file_that_the_cluster_could_not_record_is_refused() {
    let inline = |kibibytes: usize| format!("files: {{big: {{content: {}}}}}", "x".repeat(kibibytes << 10));
    load(&inline(990)).unwrap();
    refused(&inline(1200), &["limit of 1000 KiB", "`from`"]);
    refused(&format!("operator: {{enabled: true}}, {}", inline(300)), &["limit of 255 KiB", "operator"]);
}

#[test]
fn every_node_of_the_largest_cluster_may_have_an_entry() {
    let file = |prefix: &str| {
        let entries: String =
            (1..10_000).map(|id| format!("{prefix}-{id}: {{kubelet: {{flags: {{v: 2}}}}}}, ")).collect();
        format!("network: {{podCIDR: 10.128.0.0/10}}, pools: [{{name: w, count: 9999}}], nodes: {{{entries}}}")
    };
    assert_eq!(load(&file("demo-w")).unwrap().spec.nodes.len(), 9999);
    refused(&file("w"), &["the file has no node w-1", "did you mean demo-w-1?"]);
    refused(&file("demo-x"), &["the file has no node demo-x-1"]);
}
