//! What nodes end up running, on the kinds of host that the real tests do not have.

mod sizes;

use kubestead_render::{Rendered, render};
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, File, NodeSpec};

use crate::world::{FIVE, World, name, server_facts};

fn spec(node: &str) -> NodeSpec {
    World::running(FIVE).observed.spec(&name(node)).unwrap().clone()
}

fn file<'a>(rendered: &'a Rendered, path: &str) -> &'a str {
    rendered.files[path].content()
}

#[test]
fn a_worker_on_a_server_renders_as_recorded() {
    let mut spec = spec("demo-web-1");
    spec.files.insert("/etc/kubernetes/pki/ca.crt".into(), File::Text("the authority\n".into()));
    let rendered = render(&spec, &server_facts()).unwrap();
    let files: String = rendered.files.iter().map(|(path, file)| format!("==> {path}\n{}\n", file.content())).collect();
    insta::assert_snapshot!("worker", files);
}

#[test]
fn no_unit_is_ordered_or_limited_and_etcd_is_never_told_to_found() {
    let rendered = render(&spec("demo-cp-1"), &server_facts()).unwrap();
    for component in rendered.units.keys() {
        let unit = file(&rendered, &kubestead_render::unit_path(*component));
        let forbidden = ["After=", "Before=", "Requires=", "Wants=", "Condition", "initial-cluster"];
        assert!(
            !forbidden.iter().any(|word| unit.contains(word)) && unit.contains("StartLimitIntervalSec=0"),
            "{unit}"
        );
    }
}

#[test]
fn a_unit_restarts_for_its_own_inputs_only() {
    let spec = spec("demo-cp-1");
    let facts = server_facts();
    let changed = |new: &NodeSpec, new_facts: &Facts| -> Vec<Component> {
        let before = render(&spec, &facts).unwrap();
        let after = render(new, new_facts).unwrap();
        before
            .units
            .iter()
            .filter(|(component, unit)| after.units[component].fingerprint != unit.fingerprint)
            .map(|(component, _)| *component)
            .collect()
    };
    let with = |path: &str| {
        let mut new = spec.clone();
        new.files.insert(path.into(), File::Text("other".into()));
        changed(&new, &facts)
    };
    assert_eq!(with("/etc/kubestead/audit-policy.yaml"), [Component::ApiServer]);
    assert_eq!(with("/etc/kubernetes/pki/etcd/ca.crt"), [Component::Etcd, Component::ApiServer]);
    assert_eq!(with("/etc/kubernetes/kube-proxy.conf"), [Component::KubeProxy]);
    assert_eq!(
        changed(&spec, &Facts { resolvers: Vec::new(), mtu: Some(1400), ..facts.clone() }),
        [Component::CoreDns]
    );
}

#[test]
fn a_small_host_keeps_half_for_pods_and_its_mtu_reaches_them() {
    let rendered =
        render(&spec("demo-cp-1"), &Facts { cpus: 1, memory_mib: 1000, mtu: Some(1280), ..server_facts() }).unwrap();
    assert!(file(&rendered, "/etc/kubestead/kubelet.json").contains(r#""memory": "500Mi""#));
    assert!(file(&rendered, "/etc/kubestead/cni/10-kubestead.conflist").contains(r#""mtu": 1170"#));
    let private = render(&NodeSpec { address: [10, 0, 0, 1].into(), ..spec("demo-cp-1") }, &server_facts()).unwrap();
    assert!(file(&private, "/etc/kubestead/cni/10-kubestead.conflist").contains(r#""mtu": 1450"#));
}
