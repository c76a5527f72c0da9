//! Files that would not fit where the cluster keeps or sends them.

use kubestead_spec::Secret;
use serde_json::json;

use crate::plans::refused;
use crate::world::{World, name};

/// Returns a block of `files` whose entries each come from the same file.
fn from_files(count: usize) -> String {
    let entries: Vec<String> = (0..count).map(|number| format!("f{number}: {{from: big}}")).collect();
    format!("files: {{{}}}", entries.join(", "))
}

fn world(fields: &str, content: String) -> World {
    let mut world = World::new(fields);
    world.desired.files.insert("big".into(), Secret::new(content));
    world
}

#[test]
fn files_that_no_agent_would_take_are_refused_before_the_cluster_exists() {
    let megabyte = || "x".repeat(1_000_000);
    world(&from_files(16), megabyte()).plan().unwrap();
    refused(&world(&from_files(20), megabyte()), "over the limit of 16128 KiB");
    refused(&world(&from_files(5), "\"".repeat(1_000_000)), "over the limit of 16128 KiB");

    let pools = |rest: &str| format!("pools: [{{name: a, {0}, {rest}}}, {{name: b, {0}, {rest}}}]", from_files(9));
    world(&pools(""), megabyte()).plan().unwrap();
    refused(&world(&pools("allowJoin: true"), megabyte()), "pools that machines may join");
    let one_node = format!("pools: [{{name: a, count: 2}}], nodes: {{demo-a-2: {{{}}}}}", from_files(20));
    refused(&world(&one_node, megabyte()), "the files of demo-a-2");
}

#[test]
fn inline_files_that_a_pools_template_could_not_hold_are_refused() {
    let file =
        |lines: usize| format!("pools: [{{name: a}}], files: {{big: {{content: \"{}\"}}}}", "x\\n".repeat(lines));
    refused(&World::new(&file(300_000)), "published template, which is over the limit of 1000 KiB");
}

/// The checks allow 24 KiB for our own part of a template, and 256 KiB for that of a generation.
#[test]
fn our_own_parts_take_less_than_the_room_that_is_kept_for_them() {
    let world = World::running("pools: [{name: a}]");
    let objects = &world.api.as_ref().unwrap().objects;
    let template = json!(objects["/api/v1/namespaces/kubestead-system/configmaps/pool-a"]["data"]).to_string();
    assert!(template.len() < 16 << 10, "{}", template.len());
    let desired = &world.desired;
    let roster = world.observed.roster.as_ref().unwrap();
    let member = &roster.members[&name("demo-cp-1")];
    let spec = kubestead_plan::node_spec(desired, &desired.lock.releases[0], &desired.cluster.nodes()[0], member);
    assert!(json!(json!(spec.unwrap()).to_string()).to_string().len() < 64 << 10);
}
