//! Switching WireGuard on and off. The model's machines have public addresses.

use kubestead_pki::Key;
use kubestead_plan::{Action, admission, encryption, roster};
use kubestead_spec::roster::Roster;
use kubestead_spec::tunnel::{Stage, TunnelKey};
use serde_json::json;

use crate::admission::request;
use crate::plans::refused;
use crate::world::{World, name};

const NODES: [&str; 3] = ["demo-cp-1", "demo-w-1", "demo-w-2"];

fn file(encryption: &str) -> String {
    format!("pools: [{{name: w, count: 2, allowJoin: true}}], network: {{encryption: {encryption}}}")
}

/// Returns a cluster that has never encrypted, and whose agents have just come to report keys.
fn with_keys(encryption: &str) -> World {
    let mut world = World::running(&file(encryption));
    for (number, node) in (1..).zip(NODES) {
        world.report(node).tunnel_key = Some(TunnelKey([number; 32]));
    }
    world
}

fn stage(roster: &Roster, one: &str, other: &str) -> Stage {
    roster.members[&name(one)].stage_with(&roster.members[&name(other)])
}

/// Runs plans until none is left, and returns the stage of one pair after each.
fn rounds(world: &mut World, one: &str, other: &str) -> Vec<Stage> {
    let mut stages = Vec::new();
    while let Some(plan) = Some(world.plan().unwrap()).filter(|plan| !plan.is_empty()) {
        assert!(
            stages.len() < 8 && plan.steps().all(|step| step.restarts.is_empty() || step.action() == Action::MoveNode)
        );
        world.execute(&plan, usize::MAX);
        stages.push(stage(world.observed.roster.as_ref().unwrap(), one, other));
    }
    stages
}

#[test]
fn the_plan_says_what_the_next_stage_does() {
    let reason = |world: &World| {
        world.plan().unwrap().steps().find(|step| step.action() == Action::UpdateRoster).unwrap().reason.clone()
    };
    let mut world = with_keys("wireguard");
    assert!(reason(&world).starts_with("it sets up its tunnels"));
    rounds(&mut world, NODES[0], NODES[1]);
    assert_eq!(reason(world.edit(&file("off"))), "it accepts pods' traffic in the clear again");
}

#[test]
fn encryption_comes_and_goes_one_stage_at_a_time() {
    let mut world = with_keys("auto");
    assert_eq!(rounds(&mut world, "demo-w-1", "demo-w-2"), [Stage::Accept, Stage::Send, Stage::Require]);
    world.edit(&file("off"));
    assert_eq!(rounds(&mut world, "demo-w-1", "demo-w-2"), [Stage::Send, Stage::Accept, Stage::Off]);
    assert!(world.observed.roster.unwrap().members.values().all(|member| member.tunnel.is_none()));
}

#[test]
fn auto_spares_only_pairs_of_private_addresses() {
    for (encryption, private) in [("auto", Stage::Off), ("wireguard", Stage::Require)] {
        let mut world = with_keys(encryption);
        for (node, address) in [("demo-w-1", [10, 0, 0, 1]), ("demo-w-2", [192, 168, 0, 1])] {
            world.observed.machines.get_mut(&name(node)).unwrap().address = Some(address.into());
        }
        rounds(&mut world, "demo-w-1", "demo-w-2");
        let roster = world.observed.roster.unwrap();
        assert_eq!(
            [stage(&roster, "demo-cp-1", "demo-w-1"), stage(&roster, "demo-w-1", "demo-w-2")],
            [Stage::Require, private]
        );
    }
}

#[test]
fn nothing_is_sent_into_a_tunnel_that_does_not_answer_and_the_way_back_stays_open() {
    let mut world = with_keys("auto");
    world.execute(&world.plan().unwrap(), usize::MAX);
    world.report("demo-w-1").status.network.as_mut().unwrap().silent = vec![name("demo-w-2")];
    let cluster = &world.desired.cluster;
    let observed = &world.observed;
    let node = name("demo-w-1");
    assert_eq!(stage(&roster::next(cluster, observed), "demo-cp-1", "demo-w-1"), Stage::Accept);
    assert!(world.plan().unwrap().has(Action::AwaitTunnels));
    let reason =
        encryption::waits(cluster, observed, observed.roster.as_ref().unwrap(), &node, observed.report(&node).unwrap());
    assert!(reason.unwrap().contains("no answer from demo-w-2; open 6450/udp"));

    world.edit(&file("off"));
    assert_eq!(rounds(&mut world, "demo-w-1", "demo-w-2"), [Stage::Off]);
}

#[test]
fn a_killed_run_goes_on_only_once_every_node_has_the_stage() {
    let mut world = with_keys("auto");
    let plan = world.plan().unwrap();
    world.execute(&plan, plan.stages.len() - 1);
    assert_eq!(rounds(&mut world, "demo-w-1", "demo-w-2"), [Stage::Accept, Stage::Send, Stage::Require]);
}

#[test]
fn a_node_that_is_away_holds_up_no_other_and_follows_later() {
    let mut world = with_keys("auto");
    world.drop_out("demo-w-2");
    assert_eq!(rounds(&mut world, "demo-cp-1", "demo-w-1").last(), Some(&Stage::Require));
    assert_eq!(stage(world.observed.roster.as_ref().unwrap(), "demo-w-1", "demo-w-2"), Stage::Off);
    assert!(world.plan().unwrap().notes.iter().any(|note| note.contains("demo-w-2 is not encrypted yet")));
    world.come_back();
    assert_eq!(rounds(&mut world, "demo-w-1", "demo-w-2"), [Stage::Accept, Stage::Send, Stage::Require]);
}

#[test]
fn a_machine_that_joins_is_encrypted_from_its_first_packet_or_denied() {
    let mut world = with_keys("auto");
    rounds(&mut world, "demo-w-1", "demo-w-2");
    let key = Key::generate().unwrap();
    let cluster = &world.desired.cluster;
    let join = |serves: &str| {
        let token = json!({"groups": ["system:bootstrappers:kubestead:w"]});
        let mut roster = world.observed.roster.clone().unwrap();
        let candidate = admission::candidate(&request(&key, ("new", "w"), serves, token), cluster).unwrap();
        candidate.admit(&mut roster, cluster, world.observed.at).map(|()| roster)
    };
    let roster = join(&format!("192.0.2.9 {}", key.tunnel_key().to_name())).unwrap();
    assert_eq!(stage(&roster, "new", "demo-w-1"), Stage::Require);
    assert_eq!(roster.members[&name("new")].tunnel.unwrap().key, key.tunnel_key());
    assert!(join("192.0.2.9").unwrap_err().contains("too old to encrypt"));
}

#[test]
fn another_plugin_is_refused_on_public_addresses_until_the_file_says_off() {
    let file = |rest: &str| format!("pools: [{{name: w}}], network: {{plugin: none, {rest}}}");
    refused(World::running(&file("encryption: off")).edit(&file("")), "has the public address");
}
