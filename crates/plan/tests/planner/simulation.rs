//! Random edits, crashes and outages. The model's own state is judged after every step, apart from the checker.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_plan::checker::{self, Violation};
use kubestead_plan::objects::cordon;
use kubestead_plan::{Action, Operation, Plan, Step};
use kubestead_spec::Name;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;

use crate::world::{World, outline};

#[derive(Debug, Clone)]
enum Event {
    Upgrade(u16),
    ControlPlaneNodes(Vec<u32>),
    /// A pool gets these node IDs, or is removed from the file if they are `None`.
    Pool(usize, Option<Vec<u32>>),
    Flag,
    /// A setting of a pool's kubelets changes. The flag says whether the change needs a drain.
    Kubelet(usize, bool),
    Rollout(&'static str),
    Replace(Index),
    /// A plan runs. With `Some`, the run is killed after this share of its steps, and if the flag is true, a change
    /// that it has sent stays on trial.
    Run(Option<(Index, bool)>),
    EndTrials(bool),
    DropOut(Index),
    ComeBack,
    Forget,
    Wipe(Index),
    Vanish(Index),
    LoseData(Index),
    Rotate,
}

fn event() -> impl Strategy<Value = Event> {
    let control_plane_nodes =
        select(vec![1, 3, 3, 5]).prop_flat_map(|count| subsequence((1..=6).collect::<Vec<u32>>(), count));
    let workers = prop::option::weighted(0.85, subsequence((1..=4).collect::<Vec<u32>>(), 0..=4));
    let rollouts = vec!["maxUnavailable: 1", "maxUnavailable: 2", "maxUnavailable: 50%", "strategy: replace"];
    prop_oneof![
        2 => (1..=4u16).prop_map(Event::Upgrade),
        3 => control_plane_nodes.prop_map(Event::ControlPlaneNodes),
        2 => (0..2usize, workers).prop_map(|(pool, ids)| Event::Pool(pool, ids)),
        1 => Just(Event::Flag), 1 => Just(Event::Rotate),
        2 => (0..2usize, any::<bool>()).prop_map(|(pool, drains)| Event::Kubelet(pool, drains)),
        2 => select(rollouts).prop_map(Event::Rollout),
        1 => any::<Index>().prop_map(Event::Replace),
        12 => prop::option::weighted(0.85, any::<(Index, bool)>()).prop_map(Event::Run),
        1 => any::<bool>().prop_map(Event::EndTrials),
        1 => any::<Index>().prop_map(Event::DropOut),
        1 => Just(Event::ComeBack),
        1 => Just(Event::Forget),
        1 => any::<Index>().prop_map(Event::Wipe),
        1 => any::<Index>().prop_map(Event::Vanish),
        1 => any::<Index>().prop_map(Event::LoseData),
    ]
}

struct File {
    minor: u16,
    control_plane_nodes: Vec<u32>,
    flag: u32,
    /// Each pool has its node IDs, a setting that restarts its kubelets, and a setting that drains its nodes.
    pools: [(Option<Vec<u32>>, u32, u32); 2],
    rollout: &'static str,
}

impl File {
    fn text(&self) -> String {
        let pool = |(name, (ids, restart, drain)): (&str, &(Option<Vec<u32>>, u32, u32))| {
            let kubelet = format!("{{flags: {{v: {restart}}}, config: {{podPidsLimit: {}}}}}", 1000 + drain);
            Some(format!("{{name: {name}, ids: {:?}, kubelet: {kubelet}}}", ids.as_ref()?))
        };
        let pools = ["a", "b"].into_iter().zip(&self.pools).filter_map(pool).collect::<Vec<_>>().join(", ");
        let Self { minor, control_plane_nodes, flag, rollout, .. } = self;
        format!(
            "version: 1.{minor}.1, controlPlane: {{ids: {control_plane_nodes:?}, etcd: {{flags: {{max-wals: {flag}}}}}}}, pools: [{pools}], rollout: {{{rollout}}}"
        )
    }
}

/// Asserts what must hold of the cluster's real state, including the nodes that do not answer.
fn assert_sound(world: &World, step: &Step) {
    assert!(world.margin() >= 0, "no quorum after {step:?}");
    let restarts_member = step.action() == Action::ReconfigureNode && step.takes_a_member_down();
    let voters = world.members.iter().filter(|member| !member.learner).count();
    assert!(!restarts_member || voters < 3 || world.margin() >= 1, "no quorum during {step:?}");

    let machines = world.observed.machines.values().chain(world.away.values());
    let specs: Vec<_> = machines.filter_map(|machine| Some(&machine.report()?.generation.as_ref()?.spec)).collect();
    let is_member = |name: &Name| world.members.iter().any(|member| member.name == name.as_str());
    let servers: BTreeSet<u16> =
        specs.iter().filter(|spec| is_member(&spec.name)).filter_map(|spec| Some(spec.api_version()?.minor)).collect();
    let oldest = *servers.first().unwrap();
    let newest = *servers.last().unwrap();
    assert!(
        newest - oldest <= 1 && specs.iter().all(|spec| (newest - 3..=oldest).contains(&spec.kubernetes.minor)),
        "skew after {step:?}"
    );
}

/// Returns the number of cordoned nodes in each pool.
fn cordoned(world: &World) -> BTreeMap<Option<Name>, usize> {
    let mut counts = BTreeMap::new();
    let nodes = &world.api.as_ref().unwrap().nodes;
    for node in world.desired.cluster.nodes().iter().filter(|node| !world.away.contains_key(&node.name)) {
        let is_cordoned = nodes.get(node.name.as_str()).is_some_and(|node| cordon::is_set(node));
        *counts.entry(node.pool.map(|pool| pool.name.clone())).or_default() += usize::from(is_cordoned);
    }
    counts
}

/// Runs `count` steps of a plan, one at a time.
fn run(world: &mut World, plan: &Plan, count: usize, interrupts: bool) {
    for (index, step) in plan.steps().take(count).enumerate() {
        let before = cordoned(world);
        match step.action() {
            Action::ReconfigureNode if interrupts && index + 1 == count => world.interrupt(step, plan),
            _ => world.run_stage(plan, std::slice::from_ref(step)),
        }
        assert_sound(world, step);
        for (pool, now) in cordoned(world)
            .into_iter()
            .filter(|_| matches!(step.operation, Operation::DrainNode { is_leaving: false, .. }))
        {
            let cluster = &world.desired.cluster;
            let size = cluster.nodes().iter().filter(|node| node.pool.map(|pool| &pool.name) == pool.as_ref()).count();
            let limit = cluster.rollout(pool.as_ref().and_then(|pool| cluster.pool(pool))).max_unavailable.of(size);
            assert!(now <= limit.max(before[&pool]), "{now} are cordoned after {step:?}");
        }
    }
}

fn apply(world: &mut World, kill: Option<(Index, bool)>) {
    // A rotation takes up to three rounds for each phase.
    for _ in 0..14 {
        let plan = match world.plan() {
            Ok(plan) => plan,
            // Only a node that is down may stand in the way, or a replacement that was broken off.
            Err(refusal) => {
                return assert!(!world.away.is_empty() || !world.desired.orders.replace.is_empty(), "{refusal}");
            }
        };
        if plan.certain.is_some() {
            world.execute(&plan, usize::MAX);
            continue;
        }
        let all = plan.steps().count();
        let (count, interrupts) = kill.map_or((all, false), |(share, interrupts)| (share.index(all + 1), interrupts));

        run(world, &plan, count, interrupts);
        world.desired.orders.replace.clear();
        if kill.is_some() || plan.is_empty() {
            return;
        }
    }
    panic!("it does not converge: {:#?}", outline(&world.plan().unwrap()));
}

/// Chooses a node that answers, and without which etcd keeps its quorum.
fn victim(world: &World, choice: Index) -> Option<String> {
    let spare = |name: &&Name| {
        world.margin() > 0 || world.members.iter().all(|member| member.name != name.as_str() || member.learner)
    };
    let names: Vec<&Name> = world.observed.reports().map(|(name, _)| name).filter(spare).collect();
    (!names.is_empty()).then(|| choice.get(&names).to_string())
}

fn play(events: Vec<Event>) {
    let pools = [(Some(vec![1, 2, 3]), 0, 0), (Some(vec![1]), 0, 0)];
    let mut file = File { minor: 31, control_plane_nodes: vec![1, 2, 3], flag: 0, pools, rollout: "maxUnavailable: 1" };
    let mut world = World::running(&file.text());
    for event in events {
        match event {
            Event::Upgrade(minors) => file.minor += minors,
            Event::ControlPlaneNodes(ids) => file.control_plane_nodes = ids,
            Event::Pool(pool, ids) => file.pools[pool].0 = ids,
            Event::Flag => file.flag += 1,
            Event::Kubelet(pool, false) => file.pools[pool].1 += 1,
            Event::Kubelet(pool, true) => file.pools[pool].2 += 1,
            Event::Rollout(rollout) => file.rollout = rollout,
            Event::Replace(choice) => {
                world.desired.orders.replace = [choice.get(&world.desired.cluster.nodes()).name.clone()].into()
            }
            Event::Run(kill) => {
                apply(&mut world, kill);
                world.desired.orders = Default::default();
            }
            Event::Rotate => {
                let secrets = world.desired.secrets.as_mut().unwrap();
                if secrets.rotating().is_empty() {
                    *secrets = secrets.begun(
                        &kubestead_pki::KeyKind::ALL.into(),
                        &secrets.draw_new_keys(None, jiff::Timestamp::now()).unwrap(),
                    );
                }
            }
            Event::EndTrials(healthy) => world.end_trials(healthy),
            Event::DropOut(choice) => victim(&world, choice).into_iter().for_each(|node| world.drop_out(&node)),
            Event::ComeBack => {
                world.come_back();
                world.desired.orders.forget.clear();
            }
            Event::Forget => {
                let listed: BTreeSet<Name> = world.desired.cluster.nodes().into_iter().map(|node| node.name).collect();
                let orders = &mut world.desired.orders;
                (orders.replace, orders.forget) = world.away.keys().cloned().partition(|name| listed.contains(name));
                apply(&mut world, None);
                world.desired.orders = Default::default();
            }
            Event::Wipe(choice) => victim(&world, choice).into_iter().for_each(|node| world.wipe(&node)),
            Event::Vanish(choice) => {
                drop(victim(&world, choice).map(|node| world.observed.machines.remove(&node.parse().unwrap())))
            }
            Event::LoseData(choice) => {
                victim(&world, choice).into_iter().for_each(|node| world.report(&node).has_etcd_data = false)
            }
        }
        world.edit(&file.text()).refresh();
    }
    world.come_back();
    world.desired.orders = Default::default();
    apply(&mut world, None);

    let nodes = world.desired.cluster.nodes();
    let api = world.api.as_ref().unwrap();
    let names: BTreeSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
    assert_eq!(world.observed.machines.keys().map(Name::as_str).collect::<BTreeSet<_>>(), names);
    assert_eq!(
        world.observed.roster.as_ref().unwrap().members.keys().map(Name::as_str).collect::<BTreeSet<_>>(),
        names
    );
    assert_eq!(api.nodes.keys().map(String::as_str).collect::<BTreeSet<_>>(), names);
    assert!(
        !api.nodes.values().any(|node| cordon::is_set(node))
            && world.desired.secrets.as_ref().unwrap().rotating().is_empty()
    );
    assert!(
        world.members.len() == file.control_plane_nodes.len()
            && world.margin() as usize == file.control_plane_nodes.len() / 2,
        "{:?}",
        world.members
    );
    assert!(world.observed.versions().all(|version| version.minor == file.minor));
}

/// Plays random histories. `PROPTEST_CASES` asks for another number of them.
fn play_histories(seed: u64, cases: u32) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: 64,
        failure_persistence: None,
        ..Default::default()
    };
    proptest!(config, |(events in prop::collection::vec(event(), 4..24))| play(events));
}

#[test]
fn any_history_converges_within_quorum_skew_and_the_disruption_limit() {
    play_histories(5, 8);
}

#[test]
#[ignore = "is too slow for the quick tier"]
fn many_more_histories_converge() {
    play_histories(6, 52);
}

#[test]
fn the_checker_catches_a_planner_that_is_broken_on_purpose() {
    type Fault = fn(&mut Plan);
    fn without(plan: &mut Plan, unwanted: impl Fn(&Step) -> bool) {
        plan.stages.iter_mut().for_each(|stage| stage.retain(|step| !unwanted(step)));
    }
    fn together(plan: &mut Plan, action: Action) {
        let steps: Vec<Step> = plan.steps().filter(|step| step.action() == action).cloned().collect();
        let first = plan.stages.iter().position(|stage| stage[0].action() == action).unwrap();
        without(plan, |step| step.action() == action);
        plan.stages[first] = steps;
    }
    let file = |version: &str, control_plane_nodes: u32| {
        format!("version: {version}, controlPlane: {{count: {control_plane_nodes}}}, pools: [{{name: a, count: 3}}]")
    };
    let upgrade = file("1.34.1", 3);
    let far = file("1.36.1", 3);
    let grow = file("1.31.1", 5);
    let shrink = file("1.31.1", 1);
    let faults: [(&str, Fault, &str); 10] = [
        (
            &upgrade,
            |plan| without(plan, |step| step.operation.binaries().is_some_and(|binaries| binaries.release.minor == 32)),
            "skew",
        ),
        (&upgrade, |plan| without(plan, |step| step.target().to_string() == "demo-cp-3"), "skew"),
        (&upgrade, |plan| plan.stages.rotate_right(4), "skew"),
        (
            &far,
            |plan| {
                without(plan, |step| {
                    step.target().to_string().contains("-a-")
                        && step.operation.binaries().is_some_and(|binaries| binaries.release.minor < 36)
                })
            },
            "skew",
        ),
        (&upgrade, |plan| without(plan, |step| step.action() == Action::DrainNode), "disrupt"),
        (
            &upgrade,
            |plan| {
                without(plan, |step| step.action() == Action::UncordonNode && step.target().to_string().contains("-a-"))
            },
            "disrupt",
        ),
        (&grow, |plan| together(plan, Action::AddLearner), "quorum"),
        (&grow, |plan| without(plan, |step| step.action() == Action::AddLearner), "quorum"),
        (&shrink, |plan| without(plan, |step| step.action() == Action::RemoveMember), "quorum"),
        (&shrink, |plan| together(plan, Action::RemoveMember), "quorum"),
    ];
    let start = World::running(&file("1.31.1", 3));
    for (index, (edit, fault, kind)) in faults.into_iter().enumerate() {
        let mut world = start.clone();
        let mut plan = world.edit(edit).plan().unwrap();
        fault(&mut plan);
        let verdict: Result<(), Violation> = checker::check(&plan, &world.desired.cluster, &world.observed);
        assert!(
            verdict.as_ref().is_err_and(|violation| violation.to_string().contains(kind)),
            "fault {index}: {verdict:?}"
        );
    }
}
