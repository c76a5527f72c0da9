//! The choices of network and runtime: what nodes then run, and what cannot change.

use kubestead_render::{Rendered, render};
use kubestead_spec::Secret;
use kubestead_spec::node::Component;

use crate::plans::refused;
use crate::world::{World, name, outline, server_facts};

fn rendered(world: &World) -> Rendered {
    render(world.observed.spec(&name("demo-cp-1")).unwrap(), &server_facts()).unwrap()
}

#[test]
fn crio_renders_as_recorded() {
    let registries = "registries: {docker.io: {mirrors: ['https://cache.test/v2/hub']}, r.test: {plainHTTP: true, username: me, passwordFile: p}}";
    let mut world = World::new(&format!("runtime: crio, {registries}"));
    world.desired.files.insert("p".into(), Secret::new("word"));
    world.converge();
    let rendered = rendered(&world);
    assert!(
        !rendered.units.contains_key(&Component::Containerd)
            && !rendered.links.keys().any(|link| link.contains("containerd"))
    );
    assert!(rendered.files["/etc/kubestead/kubelet.json"].content().contains("unix:///run/kubestead-crio/crio.sock"));
    let own = rendered.files.iter().filter(|(path, _)| path.contains("crio"));
    insta::assert_snapshot!(
        "crio",
        own.map(|(path, file)| format!("==> {path}\n{}\n", file.content())).collect::<String>()
    );
}

#[test]
fn containerd_finds_the_plugins_in_each_of_its_formats() {
    let mut spec = World::running("network: {plugin: none}").observed.spec(&name("demo-cp-1")).unwrap().clone();
    for (version, lines) in [
        ("1.7.24", ["version = 2", "bin_dir = \"/opt/cni/bin\"", "sandbox_image ="]),
        ("2.0.6", ["version = 3", "bin_dir = \"/opt/cni/bin\"", "sandbox ="]),
        ("2.1.5", ["version = 3", "bin_dirs = [\"/opt/cni/bin\"]", "conf_dir = \"/etc/cni/net.d\""]),
    ] {
        spec.binaries.get_mut(&name("containerd")).unwrap().version = version.into();
        let rendered = render(&spec, &server_facts()).unwrap();
        let config = rendered.files["/etc/kubestead/containerd.toml"].content();
        assert!(
            lines.iter().all(|line| config.contains(line)) && rendered.tools.contains_key("/opt/cni/bin/bridge"),
            "{config}"
        );
        assert!(!rendered.files.keys().any(|path| path.ends_with(".conflist")));
    }
}

#[test]
fn an_external_runtime_gets_the_built_in_network_in_the_usual_folders_and_no_unit() {
    let rendered = rendered(&World::running("runtime: external, runtimeSocket: /run/theirs.sock"));
    assert!(
        rendered.files.contains_key("/etc/cni/net.d/00-kubestead.conflist")
            && rendered.tools.contains_key("/opt/cni/bin/kubestead")
    );
    assert!(!rendered.units.contains_key(&Component::Containerd) && !rendered.tools.contains_key("/usr/local/bin/ctr"));
    assert!(rendered.files["/etc/kubestead/kubelet.json"].content().contains("unix:///run/theirs.sock"));
}

#[test]
fn what_running_pods_depend_on_is_immutable() {
    let mut world = World::running("");
    for (edit, field) in [
        ("network: {plugin: none}", "network.plugin"),
        ("network: {ipv6: {}}", "network.ipv6"),
        ("network: {dns: {runAs: deployment}}", "network.dns.runAs"),
        ("runtime: crio", "runtime"),
    ] {
        assert_eq!(world.edit(edit).plan().unwrap_err().field, Some(format!("spec.{field}")));
    }
}

#[test]
fn the_daemon_set_comes_before_the_nodes_change_and_goes_after() {
    let has_pods = |world: &World| world.api.as_ref().unwrap().objects.keys().any(|path| path.contains("daemonsets"));
    let mut world = World::running("pools: [{name: w}]");
    let plan = world.edit("pools: [{name: w}], network: {runAs: daemonset, isolateNamespaces: true}").plan().unwrap();
    assert_eq!(outline(&plan), ["publish-objects demo", "reconfigure-node cp-1", "reconfigure-node w-1"]);
    assert!(plan.steps().all(|step| step.restarts.is_empty()));
    world.converge();
    let plan = world.edit("pools: [{name: w}]").plan().unwrap();
    world.execute(&plan, usize::MAX);
    assert!(has_pods(&world));
    world.converge();
    assert!(!has_pods(&world));
}

#[test]
fn a_domain_of_the_users_takes_the_place_of_cluster_local_everywhere() {
    for dns in ["host", "deployment"] {
        let world = World::running(&format!(
            "network: {{domain: corp.test, dns: {{runAs: {dns}}}}}, system: {{proxy: {{http: 'http://p.test'}}}}, pools: [{{name: a}}]"
        ));
        let spec = serde_json::json!(world.observed.spec(&name("demo-cp-1")));
        let all = format!("{spec} {:?} {:?}", rendered(&world), world.api);
        assert!(!all.contains("cluster.local"));
        for words in [
            r#""clusterDomain":"corp.test""#,
            r#""service-account-issuer":"https://kubernetes.default.svc.corp.test""#,
            r#","kubernetes.default.svc.corp.test","#,
            r#"".corp.test""#,
            "kubernetes corp.test in-addr.arpa",
        ] {
            assert!(all.contains(words), "{words}");
        }
    }
}

#[test]
fn the_domain_is_immutable() {
    for dns in ["host", "deployment", "off"] {
        let file = |domain: &str| format!("network: {{domain: {domain}, dns: {{runAs: {dns}}}}}");
        for (old, new) in [("cluster.local", "corp.test"), ("corp.test", "cluster.local")] {
            let words = format!("network.domain is immutable: the cluster has {old}");
            refused(World::running(&file(old)).edit(&file(new)), &words);
        }
    }
}

#[test]
fn a_domain_that_only_the_kubelets_were_given_may_be_taken_over_or_dropped() {
    let mut start = World::running("pools: [{name: a}]");
    for node in ["demo-cp-1", "demo-a-1"] {
        let components = &mut start.report(node).generation.as_mut().unwrap().spec.components;
        components.kubelet.as_mut().unwrap().process.config["clusterDomain"] = "corp.test".into();
    }
    for (domain, drains) in [("corp.test", false), ("cluster.local", true)] {
        let mut world = start.clone();
        world.edit(&format!("pools: [{{name: a}}], network: {{domain: {domain}}}"));
        assert_eq!(world.plan().unwrap().has(kubestead_plan::Action::DrainNode), drains);
        world.converge();
        assert!(world.observed.specs().all(|spec| spec.components.coredns.as_ref().unwrap().domain == domain));
    }
}
