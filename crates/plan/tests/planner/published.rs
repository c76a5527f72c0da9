//! What the objects that are no Secrets say of the cluster file.

use kubestead_plan::objects::{APPLIED, Write, complete_file, nodes};
use kubestead_spec::applied::COMPLETE;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::Arch;
use serde_json::json;

use crate::world::{World, artifact, name, outline};

const PRIVATE: &str = "prepare: [canary 1], controlPlane: {prepare: [canary 2]}, \
    pools: [{name: web, allowJoin: true, labels: {tier: web}, prepare: [canary 3]}]";

fn published(world: &World) -> String {
    json!(world.api.as_ref().unwrap().objects).to_string()
}

#[test]
fn no_object_has_a_command_or_a_value_and_agents_can_read_the_rest() {
    let mut world = World::running(PRIVATE);
    assert!(!published(&world).contains("canary"));
    let api = world.api.clone().unwrap();
    let text = api.objects[APPLIED.0]["data"][APPLIED.1].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Cluster>(text).unwrap().spec.pools[0].labels.len(), 1);
    assert_eq!(complete_file(&api), None, "no command may take it for the file that was applied");

    world.edit(
        "network: {plugin: flannel, helm: {values: {key: canary}}}, \
         addons: [{name: a, helm: {chart: c, values: {env: [{name: PASSWORD, value: canary}]}}}]",
    );
    let roster = world.observed.roster.as_ref().unwrap();
    let writes = kubestead_plan::objects::writes(&world.desired, &world.observed, roster, &api).unwrap();
    let written = writes.iter().find(|write| write.path == APPLIED.0).unwrap().body.to_string();
    assert!(written.contains("flannel") && !written.contains("canary"), "{written}");
    assert!(complete_file(World::running("").api.as_ref().unwrap()).is_some());
}

#[test]
fn an_older_releases_copy_stays_whole_until_its_agents_have_been_replaced() {
    let mut world = World::running(PRIVATE);
    let data = &mut world.api.as_mut().unwrap().objects.get_mut(APPLIED.0).unwrap()["data"];
    data[APPLIED.1] = json!(world.desired.cluster).to_string().into();
    data.as_object_mut().unwrap().remove(COMPLETE);
    world.refresh();
    world.desired.agents.get_mut(&Arch::OURS).unwrap().file = artifact("a newer agent");

    let plan = world.plan().unwrap();
    world.execute(&plan, usize::MAX);
    assert_eq!(complete_file(world.api.as_ref().unwrap()), Some(json!(world.desired.cluster)));
    assert_eq!(outline(&world.plan().unwrap()), ["publish-objects demo"]);
    world.converge();
    assert!(!published(&world).contains("canary"));
}

#[test]
fn a_patch_of_a_node_drops_our_former_settings_and_repeats_the_taints_of_others_whole() {
    let pool = |settings: &str| format!("pools: [{{name: w, {settings}}}]");
    let mut world = World::running(&pool("labels: {old: a}, taints: [{key: old, effect: NoSchedule}]"));
    let mut node = world.api.as_ref().unwrap().nodes["demo-w-1"].clone();
    let theirs = json!({"key": "theirs", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"});
    node.edit(|json| {
        json["metadata"]["resourceVersion"] = "7".into();
        json["spec"]["taints"].as_array_mut().unwrap().push(theirs.clone());
    });
    let write = |world: &World| {
        nodes::write(&world.desired.cluster, world.observed.roster.as_ref().unwrap(), &name("demo-w-1"), Some(&node))
    };
    assert_eq!(write(&world), None);

    world.edit(&pool("labels: {new: b}"));
    let Write { body, changes, .. } = write(&world).unwrap();
    let settings: Vec<String> = changes.iter().map(|change| change.setting.to_string()).collect();
    assert_eq!(settings, ["demo-w-1 label new", "demo-w-1 label old", "demo-w-1 taint old:NoSchedule"]);
    assert_eq!(body["spec"]["taints"], json!([theirs]));
    assert_eq!(body["metadata"]["labels"].get("old"), Some(&json!(null)));
    assert_eq!(body["metadata"]["resourceVersion"], "7");
}
