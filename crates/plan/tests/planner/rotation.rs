//! Plans that replace keys.

use jiff::Timestamp;
use kubestead_k8s::read;
use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_plan::{Action, bundles, warnings};
use kubestead_protocol::Space;
use kubestead_spec::node::Authority;
use serde_json::{Value, json};

use crate::world::{FIVE, World, name, outline};

fn rotating(kinds: &[KeyKind]) -> World {
    let mut world = World::running(FIVE);
    world.observed.at = Timestamp::now();
    world.order_rotation(kinds);
    world
}

fn secrets(world: &World) -> Secrets {
    world.desired.secrets.clone().unwrap()
}

/// Asserts that every node trusts whatever any other node signs with.
#[track_caller]
fn assert_all_trust_each_other(world: &World) {
    let roster = world.observed.roster.as_ref().unwrap();
    for (one, other) in world.observed.specs().flat_map(|one| world.observed.specs().map(move |other| (one, other))) {
        let [signer, trusted] = [one, other].map(|spec| spec.file(&Authority::Kubernetes.trust_path()).unwrap());
        assert!(
            trusted.contains(signer.split_inclusive("END CERTIFICATE").next().unwrap()),
            "{} and {}",
            one.name,
            other.name
        );
        assert!(other.keys.as_ref().unwrap().signers.contains(&one.keys.as_ref().unwrap().signers[0]));
    }
    assert!(
        world.observed.reports().all(|(name, report)| roster.members[name].is(&report.identity))
            && roster.revoked.is_empty()
    );
}

/// Runs one stage at a time, as if each run were killed after its first stage. Returns what was run.
fn crawl(world: &mut World, until: impl Fn(&World) -> bool) -> Vec<String> {
    let mut done = Vec::new();
    while let Some(plan) = Some(world.plan().unwrap()).filter(|plan| !plan.is_empty() && !until(world)) {
        // The steps before a phase leave no trace, so they are only done once that has begun.
        let stages = if plan.has(Action::UpdateSecrets) { plan.stages.len() } else { 1 };
        done.extend(outline(&plan).into_iter().take(stages));
        world.execute(&plan, stages);
        assert_all_trust_each_other(world);
        assert!(done.len() < 200, "{done:#?}");
    }
    done
}

#[test]
fn every_key_is_replaced_and_no_node_ever_distrusts_another() {
    let mut world = rotating(&KeyKind::ALL);
    let old = secrets(&world);
    let roster = world.observed.roster.clone().unwrap();
    let forecast = world.plan().unwrap();
    assert_eq!(outline(&forecast), ["update-secrets secrets.sops.yaml"]);
    let done = crawl(&mut world, |_| false);
    let essential = |line: &String| !line.starts_with("update-roster") && !line.starts_with("publish");
    let shown = forecast
        .shown()
        .map(|step| format!("{} {}", step.action(), step.target().to_string().trim_start_matches("demo-")));
    assert_eq!(done.into_iter().filter(essential).collect::<Vec<_>>(), shown.collect::<Vec<_>>());

    assert!(secrets(&world).rotating().is_empty() && secrets(&world).signing_keys != old.signing_keys);
    let members = &world.observed.roster.as_ref().unwrap().members;
    assert!(
        members
            .iter()
            .all(|(name, member)| !member.is(&roster.members[name].identity) && member.other_identity.is_none())
    );
}

#[test]
fn a_rotation_touches_only_what_holds_that_key() {
    for (kind, restarts) in
        [(KeyKind::Encryption, "kube-apiserver"), (KeyKind::ServiceAccount, "kube-apiserver kube-controller-manager")]
    {
        let plan = rotating(&[kind]).plan().unwrap();
        let steps: Vec<_> = plan.shown().filter(|step| step.action() == Action::ReconfigureNode).collect();
        assert!(steps.len() == 9 && steps.iter().all(|step| step.target().to_string().contains("-cp-")));
        assert!(steps.iter().flat_map(|step| &step.restarts).all(|component| restarts.contains(component.name())));
    }
    let mut world = rotating(&[KeyKind::ServiceAccount]);
    let waits = |world: &World| world.plan().unwrap().shown().any(|step| step.action() == Action::AwaitClients);
    assert!(waits(&world));
    world.desired.orders.retire_now = true;
    assert!(!waits(&world));
}

#[test]
fn a_node_that_is_off_keeps_the_old_ca_in_either_phase() {
    for phase in [Phase::Trust, Phase::Switch] {
        let mut world = rotating(&[KeyKind::Authorities]);
        crawl(&mut world, |world| secrets(world).phase(KeyKind::Authorities) == Some(phase));
        world.drop_out("demo-web-2");
        crawl(&mut world, |_| false);
        assert_eq!(secrets(&world).phase(KeyKind::Authorities), Some(phase));
        assert!(
            world
                .plan()
                .unwrap()
                .notes
                .iter()
                .any(|note| note.contains("the old keys stay (CAs)") && note.contains("demo-web-2"))
        );
        world.come_back();
        crawl(&mut world, |_| false);
        assert!(secrets(&world).rotating().is_empty());
    }
}

#[test]
fn a_stale_file_never_rolls_keys_back() {
    let mut world = rotating(&[KeyKind::Encryption]);
    let before = secrets(&world);
    world.execute(&world.plan().unwrap(), 1);
    let begun = secrets(&world);
    crawl(&mut world, |_| false);
    let after = secrets(&world);

    for stale in [before.clone(), before.touched().touched().touched().touched()] {
        world.desired.secrets = Some(stale);
        assert!(world.plan().unwrap_err().why.cause.contains("is stale"));
    }
    // This one holds the new key, so it only has to follow.
    world.desired.secrets = Some(begun);
    assert_eq!(crawl(&mut world, |_| false), ["update-secrets secrets.sops.yaml"; 2]);
    assert_eq!(secrets(&world), after);
}

#[test]
fn warnings_come_long_before_a_ca_or_the_quota_ends() {
    let mut world = rotating(&[]);
    let days = |days: i64| Timestamp::now() + jiff::SignedDuration::from_hours(24 * days);
    world.observed.at = days(3280);
    assert_eq!(warnings::all(&world.desired, &world.observed), [""; 0]);
    world.observed.at = days(3290);
    world.report("demo-cp-2").upkeep.space =
        Some(Space { size: 81 << 20, used: 80 << 20, quota: 100 << 20, alarm: false });
    let notes = world.plan().unwrap().notes.join("\n");
    assert!(
        notes.matches("kubestead rotate ca").count() == 3
            && notes.contains("etcd on demo-cp-2 takes 81 of its 100 MiB"),
        "{notes}"
    );
}

#[test]
fn a_damaged_member_is_rebuilt_on_its_machine() {
    let rebuilding = ["remove-member cp-2", "add-learner cp-2", "promote-member cp-2", "prove-node cp-2"];
    let mut world = rotating(&[]);
    world.desired.orders.rebuild = [name("demo-cp-2")].into();
    assert_eq!(outline(&world.plan().unwrap()), rebuilding);
    world.desired.orders.rebuild.clear();
    world.report("demo-cp-2").upkeep.damage = Some("it exits".into());
    assert_eq!(outline(&world.plan().unwrap()), rebuilding);
}

#[test]
fn only_pods_from_before_the_new_bundle_need_a_restart() {
    let pod = |name: &str, start: &str, owner: Value| {
        let metadata =
            json!({"namespace": "a", "name": name, "labels": {"pod-template-hash": "7f"}, "ownerReferences": [owner]});
        json!({"metadata": metadata, "spec": {"volumes": [{"configMap": {"name": bundles::BUNDLE}}]}, "status": {"phase": "Running", "startTime": start}})
    };
    let pods = [
        pod("web-7f-x", "2026-01-01T00:00:00Z", json!({"controller": true, "kind": "ReplicaSet", "name": "web-7f"})),
        pod("bare", "2026-01-02T00:00:00Z", Value::Null),
        pod("db-0", "2026-01-03T00:00:00Z", json!({"controller": true, "kind": "StatefulSet", "name": "db"})),
    ];
    let bundle = json!({"metadata": {"namespace": "a", "managedFields": [{"time": "2026-01-02T00:00:00Z"}]}, "data": {"ca.crt": "old new"}});
    let names = |new| {
        bundles::with_old_bundle(&pods.each_ref().map(read), &[read(&bundle)], Some(new))
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
    };
    assert_eq!(names("new"), ["deployment a/web", "pod a/bare"]);
    assert_eq!(names("newer").len(), 3);
}

#[test]
fn a_pool_that_changes_on_new_machines_takes_new_keys_in_place() {
    let mut world = rotating(&KeyKind::ALL);
    world.edit(&format!("{FIVE}, rollout: {{strategy: replace}}"));
    assert!(crawl(&mut world, |_| false).iter().all(|stage| !stage.contains("machine")));
}

#[test]
fn a_node_that_is_still_starting_is_waited_for() {
    let mut world = rotating(&[KeyKind::Encryption]);
    crawl(&mut world, |world| {
        !secrets(world).rotating().is_empty() && world.plan().unwrap().has(Action::UpdateSecrets)
    });
    let report = world.report("demo-cp-2");
    report.proven = false;
    report.generation.as_mut().unwrap().confirmed = false;
    assert_eq!(outline(&world.plan().unwrap()), ["await-node cp-2"]);
}
