//! A node gets only what the plan has for it. The model completes every spec and roster as the executor does, so all
//! other tests show that nothing is refused without cause.

use std::net::Ipv4Addr;

use kubestead_plan::{Action, Plan, Refusal, Step, delivery, roster};
use kubestead_spec::node::NodeSpec;

use crate::world::{World, name};

fn step(plan: &Plan, action: Action) -> &Step {
    plan.steps().find(|step| step.action() == action).unwrap()
}

fn spec_for(world: &World, step: &Step) -> Result<NodeSpec, Refusal> {
    let roster = roster::next(&world.desired.cluster, &world.observed);
    let binaries = step.operation.binaries().unwrap();
    delivery::spec(&world.desired, &world.observed, &roster, step.node().unwrap(), binaries, step.planned_spec())
        .map(|completed| completed.spec)
}

#[test]
fn a_spec_that_is_no_longer_the_planned_one_is_refused() {
    let mut world = World::running("");
    let plan = world.edit("kubelet: {flags: {v: 2}}").plan().unwrap();
    let reconfigure = step(&plan, Action::ReconfigureNode);
    assert_eq!(spec_for(&world, reconfigure).unwrap().redacted(), *reconfigure.planned_spec().unwrap().spec);

    let cause = spec_for(world.edit("kubelet: {flags: {v: 3}}"), reconfigure).unwrap_err().why.cause;
    assert!(cause.contains("no longer the one that was planned") && cause.contains("kubelet.flags.v"), "{cause}");
}

#[test]
fn a_node_that_has_moved_since_the_plan_gets_neither_its_spec_nor_a_roster() {
    let mut world = World::running("");
    let plan = world.edit("kubelet: {flags: {v: 2}}, pools: [{name: web}]").plan().unwrap();
    let update = [step(&plan, Action::UpdateRoster).clone()];
    delivery::roster(&world.desired.cluster, &world.observed, &update).unwrap();

    world.observed.machines.get_mut(&name("demo-cp-1")).unwrap().address = Some(Ipv4Addr::new(192, 0, 2, 77));
    let cause = delivery::roster(&world.desired.cluster, &world.observed, &update).unwrap_err().why.cause;
    assert!(cause.contains("would give demo-cp-1 another"), "{cause}");
    let cause = spec_for(&world, step(&plan, Action::ReconfigureNode)).unwrap_err().why.cause;
    assert!(cause.contains("has the address 192.0.2.77"), "{cause}");
}

#[test]
fn before_the_founding_one_edit_may_move_the_pod_range_and_add_nodes() {
    let mut world = World::new("pools: [{name: web}]");
    while world.observed.roster.is_none() {
        let plan = world.plan().unwrap();
        world.execute(&plan, 1);
    }
    world.edit("network: {podCIDR: 10.32.0.0/16}, controlPlane: {count: 3}, pools: [{name: web}]").converge();
    assert_eq!(world.observed.roster.unwrap().members.len(), 4);
}
