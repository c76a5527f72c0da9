//! Plans for clusters with nodes that have joined, are paused or were revoked.

use std::time::Duration;

use kubestead_pki::Key;
use kubestead_plan::{Machine, MachineState, node_spec, roster, template};
use kubestead_spec::lock::Arch;
use kubestead_spec::pool::withheld_path;
use kubestead_spec::{PublicKey, Secret};

use crate::admission::{FILE, candidate};
use crate::plans::refused;
use crate::world::{FIVE, World, cluster, name, outline};

/// Returns a cluster that the machine `a` has joined. The machine does not have its first generation yet.
fn with_joined() -> World {
    let mut world = World::running(FILE);
    let candidate = candidate(&Key::generate().unwrap(), "a", "web", "192.0.2.7").unwrap();
    candidate.admit(world.observed.roster.as_mut().unwrap(), &world.desired.cluster, world.observed.at).unwrap();
    let mut report = world.report("demo-web-1").clone();
    report.identity = candidate.member.identity;
    report.generation = None;
    report.last_generation = 0;
    world
        .observed
        .machines
        .insert(name("a"), Machine::new(Some(candidate.member.address), MachineState::Reporting(report.into())));
    world.converge();
    world
}

#[test]
fn a_template_holds_no_secret_and_gives_what_apply_would() {
    let mut world = World::new(
        "prepare: [first hunter2], registries: {r.test: {username: me, passwordFile: p}}, \
         system: {proxy: {http: 'http://proxy.test', username: me, passwordFile: p}}, \
         pools: [{name: web, allowJoin: true, prepare: [second hunter2], kubelet: {flags: {v: 2}}}]",
    );
    world.desired.files.insert("p".into(), Secret::new("hunter2"));
    world.converge();
    let desired = &world.desired;
    let roster = world.observed.roster.as_ref().unwrap();
    let release = desired.release(&world.observed, Arch::OURS).unwrap();
    let nodes = desired.cluster.nodes();
    let [control_plane_node, worker] =
        [0, 1].map(|index| node_spec(desired, release, &nodes[index], &roster.members[&nodes[index].name]).unwrap());

    let published =
        world.observed.api.as_ref().unwrap().objects["/api/v1/namespaces/kubestead-system/configmaps/pool-web"]
            .to_string();
    assert!(published.contains("proxy.test") && !published.contains("hunter2") && !published.contains("PRIVATE"));
    let withheld = serde_json::from_str(control_plane_node.file(&withheld_path(&name("web"))).unwrap()).unwrap();
    let template = template(desired, release, &desired.cluster.spec.pools[0], roster).unwrap();
    assert_eq!(template.first_generation(&worker.name, &roster.members[&worker.name], withheld).spec, worker);
}

#[test]
fn a_joined_node_is_left_to_itself_until_it_runs_and_then_rolled_with_its_pool() {
    let mut world = with_joined();
    assert_eq!(world.plan().unwrap().notes, ["a is left out: it is still joining"]);
    world.configure("a");
    world.converge();
    world.desired.cluster =
        cluster(&FILE.replace("allowJoin: true", "allowJoin: true, count: 1, kubelet: {flags: {v: 2}}"));
    assert_eq!(
        outline(&world.plan().unwrap()),
        ["publish-objects demo", "reconfigure-node web-1", "reconfigure-node a"]
    );
    *world.state("a") = MachineState::Unknown("silent".into());
    world.converge();
    assert!(roster::next(&world.desired.cluster, &world.observed).members[&name("a")].joined);
    world.desired.cluster = cluster("pools: [{name: closed}]");
    refused(&world, "a has joined the pool web");
}

#[test]
fn a_removed_node_is_not_taken_in_again_with_its_old_identity() {
    let mut world = World::running(FIVE);
    let roster = world.observed.roster.as_mut().unwrap();
    roster.revoke(&name("demo-web-2"), world.observed.at, Duration::from_secs(600));
    world.converge();
    let api = world.observed.api.as_ref().unwrap();
    assert!(
        !api.nodes.contains_key("demo-web-2")
            && api.objects.values().any(|object| object.to_string().contains("system:node:demo-web-2"))
    );
    assert_eq!(world.observed.roster.as_ref().unwrap().members.len(), 4);
    assert_eq!(world.plan().unwrap().notes, ["demo-web-2 is left out: it has been revoked"]);
    *world.state("demo-web-2") = MachineState::Stopped;
    assert_eq!(outline(&world.plan().unwrap()), ["start-machine web-2"], "it may have been wiped since");
    world.desired.cluster = cluster(&FIVE.replace("count: 2", "count: 1"));
    world.converge();
}

#[test]
fn the_old_identity_of_a_wiped_node_is_revoked() {
    let mut world = World::running(FIVE);
    let old = std::mem::replace(&mut world.report("demo-web-2").identity, PublicKey("new".into()));
    world.converge();
    let roster = world.observed.roster.unwrap();
    assert!(roster.revocation(&old).is_some() && roster.contested(&name("demo-web-2"), world.observed.at).is_some());
    assert!(roster.banned().is_empty());
}

#[test]
fn a_new_lifetime_restarts_only_the_signer_and_the_kubelets() {
    let mut world = World::running("pools: [{name: web}]");
    world.desired.cluster = cluster("pki: {leafLifetime: 10m}, pools: [{name: web}]");
    let restarts: Vec<String> =
        world.plan().unwrap().steps().flat_map(|step| &step.restarts).map(ToString::to_string).collect();
    assert_eq!(restarts, ["kube-controller-manager", "kubelet", "kubelet"]);
    world.report("demo-web-1").status.paused = true;
    refused(&world, "demo-web-1 is paused");
}

#[test]
fn no_node_brings_anothers_identity_into_the_roster() {
    let mut world = World::running(FIVE);
    world.report("demo-web-1").identity = world.report("demo-cp-2").identity.clone();
    *world.state("demo-cp-2") = MachineState::Unknown("silent".into());
    refused(&world, "demo-web-1 shows the identity of demo-cp-2");
}
