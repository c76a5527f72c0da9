//! The level of Pod Security, the labels on namespaces, and the pods of add-ons.

use std::collections::BTreeMap;

use kubestead_k8s::{Namespace, read};
use kubestead_plan::addons::{Demands, declared};
use kubestead_plan::pod_security::{Namespaces, Needs, RECORD, departed_addons, needs_survey};
use kubestead_sim::objects;
use kubestead_sim::pod_security::{cases, idle_host_deployment};
use kubestead_spec::cluster::PodSecurity::{Baseline, Privileged, Restricted};
use serde_json::{Value, json};

use super::{named_file, of_earlier_release, with_api_server};
use crate::world::{World, name, outline};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
const ADDON: &str = "addons: [{name: agent, manifests: [a], namespace: tools}]";
const PRIVILEGED_ADDON: &str = "addons: [{name: agent, manifests: [a], namespace: tools, privileged: true}]";

fn namespaces(world: &mut World) -> &mut Namespaces {
    &mut world.api.as_mut().unwrap().namespaces
}

/// Adds a namespace, with this label of its owner's and with these workloads.
fn add_namespace(world: &mut World, name: &str, level: Option<&str>, workloads: &[Value]) {
    let labels = level.map_or(json!({}), |level| json!({ENFORCE: level}));
    namespaces(world).objects.insert(name.into(), read(&json!({"metadata": {"labels": labels}})));
    for object in workloads {
        namespaces(world).needs.add(object["kind"].as_str().unwrap(), name, object, 34);
    }
    world.refresh();
}

/// Returns the level of each namespace that has a label, as `name=level`.
fn labels(world: &mut World) -> Vec<String> {
    let label = |(name, object): (&String, &Namespace)| Some(format!("{name}={}", object.metadata.label(ENFORCE)?));
    namespaces(world).objects.iter().filter_map(label).collect()
}

fn is_surveyed(world: &World) -> bool {
    needs_survey(&world.desired.cluster, &world.observed, world.api.as_ref().unwrap())
}

fn ordinary_pod() -> Value {
    objects::pod("web", None, "true")
}

/// Gives the add-on `agent` a workload in this namespace that needs the host.
fn give_host_pods(world: &mut World, namespace: &str) {
    let mut demands = Demands::default();
    demands.pods.needs.add("Deployment", namespace, &idle_host_deployment(namespace), 34);
    world.observed.addon_demands = [(name("agent"), demands)].into();
}

#[test]
fn each_pod_gets_the_strictest_level_that_admits_it() {
    for (pod, level) in cases() {
        let mut needs = Needs::default();
        needs.add("Pod", "a", &pod, 34);
        assert_eq!(needs.0.get("a").map_or(Restricted, |need| need.level), level, "{}", pod["metadata"]["name"]);
    }
}

#[test]
fn the_standards_are_those_of_the_clusters_minor() {
    let cases: BTreeMap<String, Value> =
        cases().into_iter().map(|(pod, _)| (pod["metadata"]["name"].as_str().unwrap().to_owned(), pod)).collect();
    for (case, minor, level) in
        [("probe-host", 33, None), ("safe-sysctl", 31, Some(Privileged)), ("unmasked", 35, Some(Baseline))]
    {
        let mut needs = Needs::default();
        needs.add("Pod", "a", &cases[case], minor);
        assert_eq!(needs.0.get("a").map(|need| need.level), level, "{case}");
    }
}

#[test]
fn templates_count_but_not_those_of_former_revisions() {
    let mut needs = Needs::default();
    let spec = idle_host_deployment("")["spec"].take();
    let former = json!({"metadata": {"name": "old", "ownerReferences": [{"kind": "Deployment"}]}, "spec": spec});
    needs.add("ReplicaSet", "a", &former, 34);
    needs.add("Pod", "b", &ordinary_pod(), 34);
    needs.add("CronJob", "b", &json!({"metadata": {"name": "nightly"}, "spec": {"jobTemplate": {"spec": spec}}}), 34);
    needs.add("Pod", "b", &ordinary_pod(), 34);
    let reasons: Vec<&str> = needs.0.values().map(|need| need.reason.as_str()).collect();
    assert_eq!(reasons, ["CronJob/b/nightly uses the host's PID or IPC namespace"]);
}

#[test]
fn the_api_servers_enforce_the_files_level_outside_kube_system() {
    for (file, level) in [("", "baseline"), ("podSecurity: restricted", "restricted")] {
        let world = World::running(file);
        let config = &named_file(&world, "admission-control-config-file").unwrap()["plugins"][0]["configuration"];
        assert_eq!(config["defaults"], json!({"enforce": level, "warn": level}));
        assert_eq!(config["exemptions"], json!({"namespaces": ["kube-system"]}));
        assert!(!is_surveyed(&world));
    }
    assert!(!is_surveyed(&with_api_server("flags: {admission-control-config-file: /etc/own}")));
}

#[test]
fn an_existing_cluster_gets_its_labels_before_an_api_server_enforces_anything() {
    let mut world = of_earlier_release("");
    for (namespace, level) in [("kube-system", None), ("tools", None), ("theirs", Some("baseline"))] {
        add_namespace(&mut world, namespace, level, &[idle_host_deployment(namespace)]);
    }
    add_namespace(&mut world, "shop", None, &[ordinary_pod()]);
    let plan = world.plan().unwrap();
    assert_eq!(outline(&plan), ["publish-objects demo", "reconfigure-node cp-1"]);
    let shown = "privileged, since Deployment/tools/idle uses the host's PID or IPC namespace";
    assert!(plan.stages[0][0].changes.iter().any(|change| change.new.as_deref() == Some(shown)), "{plan:#?}");

    // The run is killed, and another workload arrives before the next one.
    world.execute(&plan, 1);
    assert!(is_surveyed(&world));
    add_namespace(&mut world, "late", None, &[idle_host_deployment("late")]);
    world.converge();
    assert_eq!(labels(&mut world), ["late=privileged", "theirs=baseline", "tools=privileged"]);
    assert!(!is_surveyed(&world));
}

#[test]
fn a_workload_that_is_refused_earns_its_namespace_nothing() {
    let mut world = World::running("");
    add_namespace(&mut world, "tenant", None, &[idle_host_deployment("tenant")]);
    assert!(world.plan().unwrap().is_empty());
    world.edit("podSecurity: restricted").converge();
    assert_eq!(labels(&mut world), ["tenant=baseline"]);
}

#[test]
fn data_from_before_the_labels_gets_them_again() {
    let mut world = World::running("");
    world.api.as_mut().unwrap().objects.remove(RECORD).unwrap();
    add_namespace(&mut world, "tools", None, &[idle_host_deployment("tools")]);
    assert!(is_surveyed(&world));
    world.converge();
    assert_eq!(labels(&mut world), ["tools=privileged"]);
}

#[test]
fn a_namespace_is_privileged_for_as_long_as_its_add_on_is() {
    let mut world = World::running(ADDON);
    add_namespace(&mut world, "tools", None, &[]);
    world.edit(PRIVILEGED_ADDON).converge();
    assert_eq!(labels(&mut world), ["tools=privileged"]);
    world.edit(ADDON).converge();
    assert_eq!(namespaces(&mut world).objects["tools"], Namespace::default());

    // An add-on that has left the file may stay for its data.
    world.edit(PRIVILEGED_ADDON).converge();
    world.edit("");
    let departed = departed_addons(&world.desired.cluster, &world.observed, world.api.as_ref().unwrap());
    namespaces(&mut world).remaining_addons = departed;
    world.refresh();
    world.converge();
    assert_eq!(labels(&mut world), ["tools=privileged"]);
    namespaces(&mut world).remaining_addons.clear();
    world.refresh();
    world.converge();
    assert_eq!(labels(&mut world), [""; 0]);
}

#[test]
fn the_network_and_the_presets_that_use_the_host_are_privileged() {
    let world = World::new("network: {plugin: flannel}, addons: [{preset: local-path}, {preset: ingress}]");
    let addons = declared(&world.desired.cluster, &world.observed);
    let privileged: Vec<&str> =
        addons.iter().filter(|addon| addon.privileged).map(|addon| addon.name.as_str()).collect();
    assert_eq!(privileged, ["flannel", "local-path"]);
}

#[test]
fn an_add_on_whose_pods_would_be_refused_is_refused_with_the_cure() {
    for mut world in [World::new(ADDON), World::running(ADDON)] {
        give_host_pods(&mut world, "tools");
        let refusal = world.plan().unwrap_err();
        assert_eq!(refusal.field.as_deref(), Some("spec.addons.0"));
        assert!(
            refusal.why.cause.contains("`baseline` would refuse")
                && refusal.why.cause.contains("Deployment/tools/idle")
        );
        assert!(refusal.why.cure.starts_with("give the add-on `privileged: true`"), "{refusal}");
        world.edit(&format!("{ADDON}, podSecurity: privileged")).plan().unwrap();
        world.edit(PRIVILEGED_ADDON).plan().unwrap();

        give_host_pods(&mut world, "default");
        assert!(world.plan().unwrap_err().why.cure.contains("a `namespace` of its own"));
        give_host_pods(&mut world, "other");
        assert!(world.plan().unwrap_err().why.cure.contains("`namespace: other` and `privileged: true`"));
        let labelled = json!({"metadata": {"labels": {ENFORCE: "privileged"}}});
        world.observed.addon_demands.get_mut(&name("agent")).unwrap().pods.add_namespace("other", &read(&labelled));
        world.plan().unwrap();
        give_host_pods(&mut world, "kube-system");
        world.plan().unwrap();
    }
}

#[test]
fn an_add_on_that_runs_today_needs_no_edit() {
    let mut world = of_earlier_release(ADDON);
    add_namespace(&mut world, "tools", None, &[idle_host_deployment("tools")]);
    give_host_pods(&mut world, "tools");
    world.converge();
    assert_eq!(labels(&mut world), ["tools=privileged"]);
}

#[test]
fn a_label_of_the_namespaces_owner_stands_and_gets_a_warning() {
    let mut world = World::running(PRIVILEGED_ADDON);
    add_namespace(&mut world, "tools", Some("baseline"), &[]);
    give_host_pods(&mut world, "tools");
    let plan = world.plan().unwrap();
    assert!(plan.is_empty() && plan.notes.iter().any(|note| note.contains("by its own label")), "{plan:#?}");
}
