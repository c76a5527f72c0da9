//! Flags with several values, and tokens that stay valid while their issuer or audience changes.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kubestead_pki::{KeyKind, Phase};
use kubestead_plan::{Action, Plan, Step};
use kubestead_render::render;
use kubestead_spec::node::{Component, FlagValue, NodeSpec};

use crate::plans::refused;
use crate::world::{World, artifact, name, outline, server_facts};

const OLD: &str = "https://kubernetes.default.svc.cluster.local";
const NEW: &str = "https://oidc.test";

/// The issuer and the audiences of a token.
type Token = (String, Vec<String>);

fn file(control_plane_nodes: u32, flags: &str) -> String {
    format!("controlPlane: {{count: {control_plane_nodes}, apiServer: {{flags: {{{flags}}}}}}}")
}

fn with_new_issuer(control_plane_nodes: u32) -> String {
    file(control_plane_nodes, &format!("service-account-issuer: '{NEW}'"))
}

/// Returns the issuers and the audiences that an API server accepts.
fn accepted(spec: &NodeSpec) -> (Vec<String>, Vec<String>) {
    let flags = &spec.components.api_server.as_ref().unwrap().flags;
    let issuers = flags["service-account-issuer"].values().to_vec();
    let listed = flags.get("api-audiences").map(|list| list.joined().split(',').map(String::from).collect());
    (issuers.clone(), listed.unwrap_or(issuers))
}

#[track_caller]
fn assert_issuers(world: &World, expected: &[&str]) {
    world.observed.specs().for_each(|spec| assert_eq!(accepted(spec).0, expected, "{}", spec.name));
}

/// Runs one stage of a plan.
fn run_stage(world: &mut World, plan: &Plan, stage: &[Step]) {
    world.execute(&Plan { stages: vec![stage.to_vec()], ..plan.clone() }, 1);
}

/// Adds the tokens that the API servers issue now, and checks that every one of them accepts all tokens so far.
#[track_caller]
fn assert_all_accept(world: &World, tokens: &mut BTreeSet<Token>) {
    let servers: Vec<_> = world.observed.specs().map(accepted).collect();
    tokens.extend(servers.iter().map(|(issuers, audiences)| (issuers[0].clone(), audiences.clone())));
    for (issuers, audiences) in &servers {
        for token in tokens.iter() {
            let is_accepted = issuers.contains(&token.0) && token.1.iter().any(|own| audiences.contains(own));
            assert!(is_accepted, "{token:?} is refused by one of {servers:?}");
        }
    }
}

/// Converges as if each run were killed once it has changed one node, and checks the tokens after every stage.
#[track_caller]
fn crawl(world: &mut World) {
    let mut tokens = BTreeSet::new();
    assert_all_accept(world, &mut tokens);
    for _ in 0..20 {
        let plan = world.plan().unwrap();
        if plan.is_empty() {
            return;
        }
        for stage in &plan.stages {
            run_stage(world, &plan, stage);
            assert_all_accept(world, &mut tokens);
            if stage[0].action() == Action::ReconfigureNode {
                break;
            }
        }
    }
    panic!("the cluster does not converge: {:#?}", outline(&world.plan().unwrap()));
}

#[test]
fn each_value_of_a_list_is_an_argument() {
    let lists = "runtime-config: [a=true, b=false], feature-gates: [A=true, B=true], enable-admission-plugins: [X, Y]";
    let world = World::running(&file(1, lists));
    let rendered = render(world.observed.spec(&name("demo-cp-1")).unwrap(), &server_facts()).unwrap();
    let unit = rendered.files[&kubestead_render::unit_path(Component::ApiServer)].content();
    for words in [
        "--runtime-config=a=true \\\n  --runtime-config=b=false",
        "--feature-gates=A=true,B=true",
        "--enable-admission-plugins=NodeRestriction,X,Y",
    ] {
        assert!(unit.contains(words), "{unit}");
    }
}

#[test]
fn a_new_issuer_is_accepted_everywhere_before_it_is_used() {
    let mut world = World::running(&file(3, ""));
    let plan = world.edit(&with_new_issuer(3)).plan().unwrap();
    let restarted: Vec<&str> = plan
        .steps()
        .filter(|step| step.action() == Action::ReconfigureNode)
        .map(|step| &step.node().unwrap().as_str()[5..])
        .collect();
    assert_eq!(restarted, ["cp-1", "cp-2", "cp-3", "cp-1", "cp-2"]);
    world.clone().converge();
    crawl(&mut world);
    assert_issuers(&world, &[NEW, OLD]);
    let notes = world.plan().unwrap().notes.join("\n");
    assert!(notes.contains(OLD) && notes.contains("rotate service-account"), "{notes}");

    crawl(world.edit(&file(3, "")));
    assert_issuers(&world, &[OLD, NEW]);
}

#[test]
fn a_list_of_issuers_keeps_the_former_one_too() {
    let mut world = World::running(&file(3, ""));
    crawl(world.edit(&file(3, "service-account-issuer: [b, a]")));
    assert_issuers(&world, &["b", "a", OLD]);
}

#[test]
fn a_former_audience_stays_accepted() {
    let mut world = World::running(&file(3, ""));
    for flags in ["api-audiences: one", "api-audiences: [two, three], service-account-issuer: other", ""] {
        crawl(world.edit(&file(3, flags)));
    }
}

#[test]
fn a_control_plane_node_that_is_added_or_replaced_accepts_the_former_issuer() {
    let mut later = World::running(&file(1, ""));
    let mut at_once = later.clone();
    later.edit(&with_new_issuer(1)).converge();
    later.desired.orders.replace.insert(name("demo-cp-1"));
    later.converge();
    assert_issuers(&later, &[NEW, OLD]);
    later.edit(&with_new_issuer(3)).converge();
    assert_issuers(&later, &[NEW, OLD]);

    at_once.edit(&with_new_issuer(3)).clone().converge();
    crawl(&mut at_once);
    assert_issuers(&at_once, &[NEW, OLD]);
}

/// Runs the plans of a rotation of the service-account key, up to a phase.
fn rotate(world: &mut World, until: Option<Phase>) {
    world.observed.at = Timestamp::now();
    world.order_rotation(&[KeyKind::ServiceAccount]);
    loop {
        let plan = world.plan().unwrap();
        let phase = world.desired.secrets.as_ref().unwrap().phase(KeyKind::ServiceAccount);
        if plan.is_empty() || (until.is_some() && phase == until) {
            return;
        }
        if phase.is_some() {
            world.observed.specs().for_each(|spec| assert!(accepted(spec).0.contains(&OLD.into())));
        }
        world.execute(&plan, usize::MAX);
    }
}

#[test]
fn the_former_issuer_goes_with_the_key_that_signed_its_tokens() {
    let mut world = World::running(&file(3, ""));
    world.edit(&with_new_issuer(3)).converge();
    let mut halfway = world.clone();
    rotate(&mut world, None);
    assert_issuers(&world, &[NEW]);
    assert_eq!(world.plan().unwrap().notes, [""; 0]);

    rotate(&mut halfway, Some(Phase::Switch));
    refused(halfway.edit(&file(3, "service-account-issuer: third")), "finish the rotation");
}

#[test]
fn an_agent_is_replaced_before_it_is_sent_its_first_list() {
    let mut world = World::running(&file(3, ""));
    world.desired.agents.values_mut().for_each(|agent| agent.file = artifact("a newer agent"));
    let plan =
        world.edit(&format!("{}, kubelet: {{flags: {{node-labels: [a=1, b=2]}}}}", with_new_issuer(3))).plan().unwrap();
    for stage in &plan.stages {
        let has_new_agent = |spec: &NodeSpec| spec.binary("kubestead").unwrap().file == artifact("a newer agent");
        let outdated: Vec<_> =
            world.observed.specs().filter(|spec| !has_new_agent(spec)).map(|spec| spec.name.clone()).collect();
        run_stage(&mut world, &plan, stage);
        for node in outdated {
            let mut components = world.observed.spec(&node).unwrap().components.clone();
            assert!(!components.flags_mut().values().any(|flags| flags.values().any(FlagValue::is_list)), "{node}");
        }
    }
    assert!(world.plan().unwrap().is_empty());
    assert_issuers(&world, &[NEW, OLD]);
}
