//! The defaults that limit a cluster's users, on new clusters and on those of an earlier release.

mod pod_security;

use kubestead_pki::KeyKind;
use kubestead_plan::addons::Demands;
use kubestead_plan::{Action, Disruption};
use kubestead_spec::node::{Component, Flags, NodeSpec};
use serde_json::{Value, json};

use crate::world::{FIVE, World, name, outline, server_facts};

const POLICY: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/kubestead-external-ips";

fn spec(world: &World) -> &NodeSpec {
    world.observed.spec(&name("demo-cp-1")).unwrap()
}

fn api_flags(world: &World) -> &Flags {
    &spec(world).components.api_server.as_ref().unwrap().flags
}

/// Returns the content of the file that a flag of the API server names.
fn named_file(world: &World, flag: &str) -> Option<Value> {
    Some(serde_json::from_str(spec(world).file(api_flags(world).get(flag)?.last()).unwrap()).unwrap())
}

fn with_api_server(settings: &str) -> World {
    World::running(&format!("controlPlane: {{apiServer: {{{settings}}}}}"))
}

/// Returns a cluster as the release before these defaults has left it.
fn of_earlier_release(file: &str) -> World {
    let mut world = World::running(file);
    world.desired.secrets.as_mut().unwrap().strict_defaults = false;
    world.converge();
    for node in world.desired.cluster.control_plane_nodes() {
        let spec = &mut world.report(node.as_str()).generation.as_mut().unwrap().spec;
        let flags = &mut spec.components.api_server.as_mut().unwrap().flags;
        flags.insert("enable-admission-plugins".into(), "NodeRestriction".into());
        for flag in ["admission-control-config-file", "authentication-config"] {
            spec.files.remove(flags.remove(flag).unwrap().last());
        }
    }
    world.api.as_mut().unwrap().objects.remove(kubestead_plan::pod_security::RECORD).unwrap();
    world.refresh();
    world
}

#[test]
fn only_a_new_cluster_gets_the_defaults_that_could_break_running_pods() {
    let strict_settings = |world: &World| {
        let config = &spec(world).components.kubelet.as_ref().unwrap().process.config;
        let tokens = api_flags(world).get("service-account-extend-token-expiration");
        json!([config["podPidsLimit"], config["seccompDefault"], tokens])
    };
    assert_eq!(strict_settings(&World::running("")), json!([16_384, true, "false"]));

    let mut world = of_earlier_release(FIVE);
    let plan = world.plan().unwrap();
    assert!(plan.steps().all(|step| step.disruption <= Disruption::Restart));
    let restarts: Vec<Component> = plan.steps().flat_map(|step| step.restarts.clone()).collect();
    assert_eq!(restarts, [Component::ApiServer; 3]);
    world.converge();
    assert_eq!(strict_settings(&world), json!([null, null, null]));

    let secrets = world.desired.secrets.unwrap();
    let rotated = secrets.begun(&KeyKind::ALL.into(), &secrets.draw_new_keys(None, jiff::Timestamp::now()).unwrap());
    assert!(!rotated.advanced().advanced().strict_defaults);
}

#[test]
fn turning_seccomp_off_drains_the_node() {
    let plan = World::running(FIVE).edit(&format!("{FIVE}, kubelet: {{config: {{seccompDefault: false}}}}")).plan();
    assert!(plan.unwrap().has(Action::DrainNode));
}

#[test]
fn only_root_reads_units_kubeconfigs_and_the_kubelets_configuration() {
    let rendered = kubestead_render::render(spec(&World::running("")), &server_facts()).unwrap();
    for path in [
        "/etc/systemd/system/kubestead-etcd.service",
        "/etc/kubernetes/scheduler.conf",
        "/etc/kubestead/kubelet.json",
        "/etc/kubestead/cni/10-kubestead.conflist",
    ] {
        assert!(rendered.files.contains_key(path) && rendered.root_only.contains(path), "{path}");
    }
    // Pods get this one.
    assert!(!rendered.root_only.contains("/etc/kubestead/resolv.conf"));
}

#[test]
fn anonymous_requests_reach_only_the_health_paths_where_the_api_server_can_do_that() {
    let paths = json!([{"path": "/healthz"}, {"path": "/livez"}, {"path": "/readyz"}]);
    for (version, format) in [("1.32.1", "v1beta1"), ("1.34.3", "v1")] {
        let config = named_file(&World::running(&format!("version: {version}")), "authentication-config").unwrap();
        assert_eq!(config["apiVersion"], format!("apiserver.config.k8s.io/{format}"));
        assert_eq!(config["anonymous"], json!({"enabled": true, "conditions": paths}));
    }
    assert_eq!(named_file(&World::running("version: 1.31.4"), "authentication-config"), None);
    // With any of these beside our file, the API server would not start.
    for settings in [
        "flags: {anonymous-auth: true}",
        "flags: {oidc-issuer-url: 'https://id.test', oidc-client-id: a}",
        "featureGates: {AnonymousAuthConfigurableEndpoints: false}",
    ] {
        assert_eq!(named_file(&with_api_server(settings), "authentication-config"), None, "{settings}");
    }
}

#[test]
fn external_ips_are_denied_by_the_plugin_or_kept_within_ranges_by_a_policy() {
    let guards = |world: &World| {
        let policy = world.api.as_ref().unwrap().objects.get(POLICY);
        let expression = policy.map(|policy| policy["spec"]["validations"][0]["expression"].to_string());
        (api_flags(world)["enable-admission-plugins"].joined(), expression.map(|text| text.matches("cidr(").count()))
    };
    let with_plugin = "NodeRestriction,DenyServiceExternalIPs".to_owned();
    let without = "NodeRestriction".to_owned();
    let mut world = World::running("");
    assert_eq!(guards(&world), (with_plugin.clone(), None));

    world.edit("network: {externalIPs: [192.0.2.0/28, '2001:db8::/64']}");
    assert_eq!(outline(&world.plan().unwrap()), ["publish-objects demo", "reconfigure-node cp-1"]);
    world.converge();
    assert_eq!(guards(&world), (without.clone(), Some(2)));

    world.edit("").converge();
    assert_eq!(guards(&world), (with_plugin, Some(0)));

    // An API server refuses a plugin that is in both lists.
    let world = with_api_server("flags: {disable-admission-plugins: DenyServiceExternalIPs}");
    assert_eq!(guards(&world), (without, None));
}

#[test]
fn an_add_on_with_a_denied_external_ip_is_refused_with_the_cure() {
    let ranges = "network: {externalIPs: [192.0.2.0/28, '2001:db8::/64']}";
    let no_plugin = "controlPlane: {apiServer: {flags: {disable-admission-plugins: DenyServiceExternalIPs}}}";
    for (fields, address, is_allowed) in [
        ("", "192.0.2.1", false),
        (ranges, "192.0.2.16", false),
        (ranges, "192.0.2.15", true),
        (ranges, "2001:db8::1", true),
        (no_plugin, "192.0.2.1", true),
    ] {
        let mut world = World::new(&format!("addons: [{{name: web, manifests: [a]}}], {fields}"));
        let new_external_ips = vec![("Service/shop/web".into(), address.parse().unwrap())];
        world.observed.addon_demands.insert(name("web"), Demands { new_external_ips, ..Demands::default() });
        let cure = world.plan().err().map(|refusal| refusal.why.cure);
        let expected = (!is_allowed).then_some("add a range with that address to network.externalIPs");
        assert_eq!(cure.as_deref(), expected, "{address} with {fields}");
    }
}
