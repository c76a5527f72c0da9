//! Where the steps for add-ons stand, what they may delete, and the values of presets and plugins.

use kubestead_plan::addons::{AddonComparison, Leftover, Source, check, declared, unused_consent, values};
use kubestead_plan::{Disruption, Operation, Step};
use kubestead_spec::Diagnostic;
use serde_json::{Value, json};

use crate::world::{World, name, outline};

const TWO: &str = "addons: [{name: app, manifests: [app], dependsOn: [base]}, {name: base, kustomize: base}]";

fn left(titles: &[(&str, bool)], depends_on: &[&str]) -> AddonComparison {
    let leftovers =
        titles.iter().map(|(title, guarded)| Leftover { title: (*title).into(), guarded: *guarded }).collect();
    AddonComparison {
        leftovers,
        is_leaving: true,
        depends_on: depends_on.iter().map(|other| name(other)).collect(),
        ..AddonComparison::default()
    }
}

/// Returns an add-on's chart with its version, and its values.
fn chart(world: &World, index: usize) -> (String, Value) {
    let Source::Chart(helm, ours) = declared(&world.desired.cluster, &world.observed).remove(index).source else {
        panic!("no chart")
    };
    let all = values(&ours, &[], &helm).into();
    (format!("{} {} {}", helm.repository.unwrap_or_default(), helm.chart.unwrap(), json!(helm.version)), all)
}

#[test]
fn the_network_comes_with_the_objects_and_the_rest_come_last() {
    let steps = outline(&World::new(&format!("network: {{plugin: cilium}}, {TWO}")).plan().unwrap());
    assert_eq!(
        steps[steps.len() - 3..],
        ["publish-objects demo", "apply-addon cilium", "apply-addon base, apply-addon app"]
    );
}

#[test]
fn one_that_stays_wrong_has_one_step_in_a_run() {
    let mut world = World::running(TWO);
    world.desired.orders.tried.clear();
    world.observed.addons = [
        (name("base"), AddonComparison::default()),
        (name("app"), AddonComparison { work: Some("it fails".into()), ..AddonComparison::default() }),
    ]
    .into();
    assert_eq!(outline(&world.plan().unwrap()), ["apply-addon app"]);
    world.converge();
}

const CLAIM: &str = "PersistentVolumeClaim/shop/stock";
const DATABASE: [(&str, bool); 3] = [(CLAIM, true), ("Secret/shop/login", false), ("StatefulSet/shop/db", false)];

/// Returns a running cluster whose add-ons have these comparisons, and have had no step yet.
fn with_addons<const N: usize>(file: &str, comparisons: [(&str, AddonComparison); N]) -> World {
    let mut world = World::running(file);
    world.desired.orders.tried.clear();
    world.observed.addons = comparisons.into_iter().map(|(addon, comparison)| (name(addon), comparison)).collect();
    world
}

fn agree(world: &mut World, titles: &[&str]) {
    world.desired.orders.delete = titles.iter().map(|title| (*title).to_owned()).collect();
}

/// Returns everything that the plan deletes from add-ons, and the plan's worst disruption.
fn deletions(world: &World) -> (Vec<String>, Disruption) {
    let plan = world.plan().unwrap();
    let titles = |step: &Step| match &step.operation {
        Operation::ApplyAddon { lost_claims: titles, .. }
        | Operation::PruneAddon { deletions: titles, .. }
        | Operation::RemoveAddon { deletions: titles, .. } => titles.clone(),
        _ => Vec::new(),
    };
    let worst = plan.steps().map(|step| step.disruption).max().unwrap_or(Disruption::None);
    (plan.steps().flat_map(titles).collect(), worst)
}

#[track_caller]
fn assert_deletes(world: &World, titles: &[&str], disruption: Disruption) {
    assert_eq!(deletions(world), (titles.iter().map(|title| (*title).to_owned()).collect(), disruption));
}

/// Returns the steps' reasons and the plan's notes that mention a word.
fn entries(world: &World, word: &str) -> Vec<String> {
    let plan = world.plan().unwrap();
    let reasons = plan.steps().map(|step| &step.reason);
    reasons.chain(&plan.notes).filter(|entry| entry.contains(word)).cloned().collect()
}

#[test]
fn an_add_on_without_data_goes_after_its_dependents() {
    let base = left(&[("ConfigMap/shop/a", false)], &[]);
    let mut world =
        with_addons("", [("a-app", left(&[], &["base"])), ("base", base), ("z-app", left(&[], &["a-app"]))]);
    assert_eq!(outline(&world.plan().unwrap()), ["remove-addon z-app", "remove-addon a-app", "remove-addon base"]);
    assert_deletes(&world, &["ConfigMap/shop/a"], Disruption::Delete);
    world.desired.orders.leave_addons = true;
    assert!(world.plan().unwrap().is_empty());
}

#[test]
fn an_add_on_with_data_stays_whole_until_it_is_named() {
    let mut world = with_addons("", [("db", left(&DATABASE, &[]))]);
    let entry = format!(
        "The add-on db has left the file, and stays whole, since it has {CLAIM}. \
         To delete it with its data, pass --delete Addon/db."
    );
    assert_deletes(&world, &[], Disruption::None);
    assert_eq!(entries(&world, "db"), [entry.as_str()]);

    // Once its record says that it has left, it needs no step.
    world.observed.addons.get_mut(&name("db")).unwrap().is_leaving = false;
    assert!(world.plan().unwrap().is_empty());
    assert_eq!(entries(&world, "db"), [entry]);

    for consent in ["addon/db", CLAIM] {
        agree(&mut world, &[consent]);
        assert_deletes(&world, &DATABASE.map(|(title, _)| title), Disruption::Destroy);
    }
}

#[test]
fn naming_some_of_the_data_deletes_nothing_else() {
    let mut world = with_addons("", [("db", left(&[DATABASE.as_slice(), &[("Namespace/shop", true)]].concat(), &[]))]);
    agree(&mut world, &[CLAIM, "Secret/shop/login"]);
    assert_deletes(&world, &[CLAIM], Disruption::Destroy);
}

#[test]
fn a_delete_hook_runs_only_when_its_add_on_is_named() {
    let risks = vec!["the delete hook Job/drop".into()];
    let comparison = AddonComparison { risks, has_former_release: true, ..left(&[("Release/site/site", false)], &[]) };
    let mut world = with_addons("", [("site", comparison)]);
    assert_deletes(&world, &[], Disruption::None);
    agree(&mut world, &["Addon/site"]);
    assert_deletes(&world, &["Release/site/site"], Disruption::Destroy);
    assert_eq!(entries(&world, "the delete hook Job/drop").len(), 1);
}

#[test]
fn an_add_on_that_stays_keeps_those_that_it_needs() {
    let space = AddonComparison { encloses: vec![name("db")], ..left(&[("Namespace/shop", true)], &[]) };
    let mut world = with_addons(
        "",
        [
            ("db", left(&DATABASE, &["operator"])),
            ("operator", left(&[("Deployment/shop/operator", false)], &["webhook"])),
            ("space", space),
            ("webhook", left(&[("Deployment/shop/webhook", false)], &[])),
        ],
    );
    agree(&mut world, &["Addon/space"]);
    assert_deletes(&world, &[], Disruption::None);
    assert_eq!(entries(&world, "the add-on db stays and needs it").len(), 2);
    agree(&mut world, &["Addon/space", "Addon/db"]);
    assert_eq!(deletions(&world).0.len(), 6);
}

#[test]
fn data_that_leaves_a_listed_add_on_keeps_its_secret() {
    let db =
        AddonComparison { companions: ["Secret/shop/login".into()].into(), is_leaving: false, ..left(&DATABASE, &[]) };
    let mut world = with_addons("addons: [{name: db, manifests: [db]}]", [("db", db)]);
    assert_deletes(&world, &["StatefulSet/shop/db"], Disruption::Delete);
    assert_eq!(entries(&world, "--delete Addon/db").len(), 1);
    for consent in ["Addon/db", CLAIM] {
        agree(&mut world, &[consent]);
        assert_deletes(&world, &DATABASE.map(|(title, _)| title), Disruption::Destroy);
    }
}

fn new_addon() -> AddonComparison {
    AddonComparison { work: Some("it is not installed".into()), ..AddonComparison::default() }
}

/// Returns the add-ons' comparisons after the release `db` has been renamed to `database` in the file.
pub fn after_a_rename() -> std::collections::BTreeMap<kubestead_spec::Name, AddonComparison> {
    [
        (name("db"), left(&DATABASE, &[])),
        (name("database"), AddonComparison { replaces: vec![name("db")], ..new_addon() }),
    ]
    .into()
}

#[test]
fn a_renamed_add_on_is_refused_until_the_old_one_is_named() {
    let mut world = with_addons("addons: [{name: database, helm: {chart: db}}]", []);
    world.observed.addons = after_a_rename();
    let refusal = world.plan().unwrap_err().to_string();
    for words in [CLAIM, "name it db again", "list both", "--delete Addon/db"] {
        assert!(refusal.contains(words), "{refusal}");
    }

    agree(&mut world, &["Addon/database"]);
    check(&world.desired, &world.observed).unwrap_err();
    agree(&mut world, &["Addon/db"]);
    check(&world.desired, &world.observed).unwrap();
    assert_eq!(outline(&world.plan().unwrap()), ["apply-addon database", "remove-addon db"]);
    assert_eq!(deletions(&world).1, Disruption::Destroy);
}

#[test]
fn a_secret_in_another_add_on_stays_with_the_data_that_it_may_open() {
    let (login, others) = ("Secret/shop/login", ["ConfigMap/shop/notes", "Secret/blog/login"]);
    let keys = AddonComparison { is_leaving: false, ..left(&[(login, false), (others[0], false)], &[]) };
    let comparisons = [("db", left(&[(CLAIM, true)], &[])), ("keys", keys), ("blog", left(&[(others[1], false)], &[]))];
    let mut world = with_addons("addons: [{name: keys, manifests: [keys]}]", comparisons);
    assert_eq!(deletions(&world).0, others);
    agree(&mut world, &["Addon/db"]);
    assert!(deletions(&world).0.contains(&login.into()));
}

#[test]
fn claims_go_with_replicas_only_by_name() {
    let db = AddonComparison { lost_claims: vec![CLAIM.into()], ..new_addon() };
    let mut world = with_addons("addons: [{name: db, manifests: [db]}]", [("db", db)]);
    assert!(check(&world.desired, &world.observed).unwrap_err().to_string().contains("--delete Addon/db"));
    for consent in ["Addon/db", CLAIM] {
        agree(&mut world, &[consent]);
        check(&world.desired, &world.observed).unwrap();
        assert_deletes(&world, &[CLAIM], Disruption::Destroy);
    }
}

#[test]
fn an_add_on_over_its_limit_is_refused_at_its_entry() {
    let db = AddonComparison { too_large: Some(Diagnostic::new("it takes 2 MiB", "split it")), ..new_addon() };
    let world = with_addons("addons: [{name: db, manifests: [db]}]", [("db", db)]);
    assert_eq!(check(&world.desired, &world.observed).unwrap_err().field.unwrap(), "spec.addons.0");
}

#[test]
fn a_consent_is_unused_unless_a_step_has_deleted_what_it_names() {
    let mut world = with_addons("", [("db", left(&DATABASE, &[])), ("kept", left(&[], &[]))]);
    let used = ["addon/db", CLAIM, "Node/a", "Node/b", "Node/c", "Volume/a", "LoadBalancer/demo"];
    let unused = ["Addon/kept", "LoadBalancer/other", "Node/drained"];
    agree(&mut world, &[used.as_slice(), &unused].concat());
    let mut done: Vec<Step> = world.plan().unwrap().steps().cloned().collect();
    for operation in [
        Operation::DeleteMachine { node: name("a"), keeps_volume: true },
        Operation::WipeHost(name("b")),
        Operation::RemoveNode(name("c")),
        Operation::DeleteVolume(name("a")),
        Operation::UpdateBalancer { cluster: name("demo") },
        Operation::DrainNode { node: name("drained"), is_leaving: false },
    ] {
        done.push(Step::new(operation, ""));
    }
    assert_eq!(unused_consent(&world.desired, &done), unused);
}

#[test]
fn helm_is_locked_once_a_chart_needs_it() {
    let mut world = World::running(TWO);
    assert_eq!(outline(&world.edit("addons: [{preset: ingress}]").plan().unwrap())[0], "lock-artifacts cluster.lock");
}

#[test]
fn plugins_get_the_ranges_the_least_mtu_and_a_way_to_the_api() {
    let running = |network: &str| {
        let mut world = World::running(&format!(
            "version: 1.34.3, pools: [{{name: w}}], api: {{address: k8s.test}}, network: {{podCIDR: 10.8.0.0/16, encryption: off, {network}}}"
        ));
        world.report("demo-w-1").facts.mtu = Some(1400);
        chart(&world, 0)
    };
    let (pinned, flannel) = running("plugin: flannel, ipv6: {}, helm: {values: {flannel: {vni: 7}}}");
    assert_eq!(pinned, r#"https://flannel-io.github.io/flannel flannel "v0.27.4""#);
    let own = &flannel["flannel"];
    assert_eq!(
        json!([flannel["podCidr"], flannel["podCidrv6"], own["mtu"], own["vni"]]),
        json!(["10.8.0.0/16", "fd00:10:244::/48", 1400, 7])
    );

    let (_, calico) = running("plugin: calico");
    let own = &calico["installation"]["calicoNetwork"];
    assert_eq!(
        json!([own["ipPools"][0]["cidr"], own["mtu"], own["linuxDataplane"]]),
        json!(["10.8.0.0/16", 1350, "Nftables"])
    );
    assert_eq!(calico["kubernetesServiceEndpoint"], json!({"host": "10.96.0.1", "port": "443"}));
    assert_eq!(
        running("plugin: calico, kubeProxy: off").1["kubernetesServiceEndpoint"],
        json!({"host": "k8s.test", "port": "6443"})
    );

    let (pinned, cilium) = running("plugin: cilium, kubeProxy: off, routing: direct, helm: {version: 1.18.9}");
    assert_eq!(pinned, r#"https://helm.cilium.io cilium "1.18.9""#);
    let keys = ["MTU", "k8sServiceHost", "k8sServicePort", "kubeProxyReplacement", "ipv4NativeRoutingCIDR"];
    assert_eq!(json!(keys.map(|key| &cilium[key])), json!([1400, "127.0.0.1", 6446, true, "10.8.0.0/16"]));
    assert!(cilium.get("ipv6NativeRoutingCIDR").is_none());
}

#[test]
fn a_plugin_is_left_alone_while_the_node_with_the_least_mtu_may_be_away() {
    let mut world = World::running("pools: [{name: w}], network: {plugin: flannel, encryption: off}");
    for node in world.api.as_mut().unwrap().nodes.values_mut() {
        node.edit(|json| json["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]));
    }
    world.desired.orders.tried.clear();
    world.drop_out("demo-w-1");
    let plan = world.plan().unwrap();
    assert!(
        plan.is_empty() && plan.notes.join("\n").contains("flannel is left as it is until demo-w-1 answers"),
        "{plan:?}"
    );
}

#[test]
fn a_preset_is_one_line_and_can_come_from_a_mirror() {
    let world = World::new(
        "addons: [{preset: metrics-server}, {preset: local-path, helm: {repository: 'https://mirror.test'}}, {preset: ingress}]",
    );
    let pinned = [0, 1, 2].map(|index| chart(&world, index).0);
    assert_eq!(
        pinned,
        [
            r#"https://kubernetes-sigs.github.io/metrics-server metrics-server "3.13.0""#,
            r#"https://mirror.test local-path-provisioner "0.0.35""#,
            r#"https://traefik.github.io/charts traefik "37.4.0""#,
        ]
    );
}
