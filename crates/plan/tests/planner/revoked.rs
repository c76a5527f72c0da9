//! What `kubestead revoke` ends, also in clusters whose roster and bindings an older release has written.

use jiff::SignedDuration;
use kubestead_pki::{Key, Profile};
use kubestead_plan::{MachineState, objects, roster};
use kubestead_spec::PublicKey;
use kubestead_spec::node::Leaf;
use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

use crate::admission::{FILE, candidate};
use crate::plans::refused;
use crate::world::{FIVE, World, cluster, name, outline};

const NODE: &str = "demo-web-2";
const AFTER_EXPIRY: SignedDuration = SignedDuration::from_hours(721);

fn with_revoked() -> World {
    let mut world = World::running(FIVE);
    world.observed.roster = roster::barring(&world.desired.cluster, &world.observed, &[name(NODE)]);
    world.converge();
    world
}

fn is_member(world: &World) -> bool {
    world.observed.roster.as_ref().unwrap().members.contains_key(&name(NODE))
}

/// Returns the roles that bindings give to a node's certificate, by its user or by its group.
fn roles(world: &World, node: &str, leaf: Leaf) -> Vec<String> {
    let profile = Profile::of(leaf, &name(node), [0; 4].into(), &[]);
    let matches = |subject: &Value| subject["name"] == profile.user || subject["name"] == json!(profile.group);
    let objects = world.api.as_ref().unwrap().objects.values();
    let bound = objects.filter(|object| object["subjects"].as_array().is_some_and(|list| list.iter().any(matches)));
    bound.map(|binding| binding["roleRef"]["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_revoked_host_stays_out_whatever_it_shows_and_however_long_it_waits() {
    let mut world = with_revoked();
    world.report(NODE).identity = PublicKey("new".into());
    assert_eq!(outline(&world.plan().unwrap()), [""; 0]);
    world.observed.at += AFTER_EXPIRY;
    for state in [MachineState::Blank, MachineState::Stopped, MachineState::AgentDown("it is off".into())] {
        *world.state(NODE) = state;
        let plan = world.plan().unwrap();
        assert!(
            plan.is_empty() && plan.notes.contains(&format!("{NODE} is left out: it has been revoked")),
            "{plan:?}"
        );
    }
    assert!(!is_member(&world));
}

#[test]
fn the_name_of_a_revoked_node_is_free_once_it_has_left_the_file_and_its_certificates_have_ended() {
    let mut world = with_revoked();
    world.edit(&FIVE.replace("count: 2", "count: 1")).converge();
    refused(world.edit(FIVE), "would give its certificates their rights back");
    world.observed.at += AFTER_EXPIRY;
    world.converge();
    assert!(is_member(&world));
}

#[test]
fn the_name_of_a_node_that_was_removed_is_free_at_once() {
    let mut world = World::running(FIVE);
    world.edit(&FIVE.replace("count: 2", "count: 1")).converge();
    world.edit(FIVE).converge();
    assert!(is_member(&world));
}

#[test]
fn the_certificates_of_a_revoked_node_have_no_role_and_its_kubelet_may_write_nothing() {
    let world = with_revoked();
    assert_eq!(roles(&world, "demo-web-1", Leaf::KubeProxy), ["kubestead:network", "system:node-proxier"]);
    assert_eq!(roles(&world, "demo-web-1", Leaf::CoreDns), ["kubestead:dns"]);
    assert_eq!([Leaf::KubeProxy, Leaf::CoreDns].map(|leaf| roles(&world, NODE, leaf).len()), [0, 0]);

    // `revoke` and the agents write these alone.
    let writes = objects::member_writes(world.observed.roster.as_ref().unwrap());
    assert_eq!(writes.iter().filter(|write| write.body["kind"] == "ClusterRoleBinding").count(), 3);
    let policy = &writes.iter().find(|write| write.body["kind"] == "ValidatingAdmissionPolicy").unwrap().body["spec"];
    assert_eq!(policy["matchConstraints"]["resourceRules"][0]["resources"], json!(["*/*"]));
    assert!(policy["validations"][0]["expression"].as_str().unwrap().contains("system:node:demo-web-2"));
}

#[test]
fn a_binding_whose_last_member_is_revoked_is_emptied() {
    let mut world = World::running(&format!("{FIVE}, network: {{podCIDR: 10.240.0.0/14}}"));
    let far = "10.242.0.0/24".parse().unwrap();
    world.observed.roster.as_mut().unwrap().members.get_mut(&name(NODE)).unwrap().pod_range = far;
    let second = |roster: &Roster| {
        let mut writes = objects::member_writes(roster).into_iter();
        writes.find(|write| write.path.ends_with("/kubestead:network-1")).unwrap().body
    };
    let before = second(world.observed.roster.as_ref().unwrap());
    assert_eq!(before["subjects"][0]["name"], "kubestead:proxy:demo-web-2");
    let after = second(&roster::barring(&world.desired.cluster, &world.observed, &[name(NODE)]).unwrap());
    assert!(after["subjects"] == json!([]) && !objects::covers(&before, &after));

    let mut stored = after.clone();
    stored.as_object_mut().unwrap().remove("subjects");
    assert!(objects::covers(&stored, &after) && !objects::covers(&stored, &before));
}

#[test]
fn what_an_older_release_has_revoked_loses_its_roles_and_stays_out() {
    let mut world = World::running(FIVE);
    let mut stored = json!(world.observed.roster);
    let member = stored["members"].as_object_mut().unwrap().remove(NODE).unwrap();
    stored["revoked"] =
        json!([{"name": NODE, "identity": member["identity"], "until": "1970-01-31T00:00:00Z", "joined": false}]);
    let older: Roster = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(json!(older), stored, "older agents must come to the same hash");
    world.observed.roster = Some(older);
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/kubestead:network";
    world.api.as_mut().unwrap().objects.get_mut(path).unwrap()["subjects"] =
        json!([{"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": "kubestead:proxies"}]);
    world.refresh();
    world.report(NODE).identity = PublicKey("new".into());

    world.converge();
    assert!(!is_member(&world));
    assert_eq!(roles(&world, NODE, Leaf::KubeProxy), [""; 0]);
    // It may as well have been forgotten, so its name is not held back.
    world.edit(&FIVE.replace("count: 2", "count: 1")).converge();
    world.edit(FIVE).converge();
    assert!(is_member(&world));
}

#[test]
fn a_revoked_machine_cannot_join_again_by_its_name_or_from_its_address() {
    let mut world = World::running(FILE);
    let now = world.observed.at;
    let admit = |roster: &mut Roster, node, address, at| {
        candidate(&Key::generate().unwrap(), node, "web", address)?.admit(roster, &cluster(FILE), at)
    };
    admit(world.observed.roster.as_mut().unwrap(), "a", "192.0.2.7", now).unwrap();
    let mut roster = roster::barring(&world.desired.cluster, &world.observed, &[name("a")]).unwrap();
    assert!(admit(&mut roster, "a", "192.0.2.8", now).unwrap_err().contains("its name is not free"));
    assert!(admit(&mut roster, "b", "192.0.2.7", now).unwrap_err().contains("address of a, which has been revoked"));
    assert_eq!(admit(&mut roster, "b", "192.0.2.8", now), Ok(()));
    assert_eq!(admit(&mut roster, "a", "192.0.2.7", now + AFTER_EXPIRY), Ok(()));
}
