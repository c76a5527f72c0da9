//! DNS records: which there are, when they change, and that those of others stay.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use kubestead_plan::dns;
use kubestead_spec::ClusterId;
use kubestead_spec::cloud_state::{Record, RecordValue};
use kubestead_spec::cluster::{DnsProvider, ZoneId};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::world::{World, name, outline};

fn zone() -> ZoneId {
    ZoneId { provider: DnsProvider::Hetzner, name: "example.com".into() }
}

fn file(count: u32, rest: &str) -> String {
    format!("provider: {{hetzner: {{}}}}, pools: [{{name: w, count: {count}}}], {rest}")
}

fn record(name: &str, value: RecordValue) -> Record {
    Record { name: name.into(), value }
}

fn at(world: &World, name: &str) -> Vec<RecordValue> {
    world.observed.zones[&zone()]
        .iter()
        .filter(|record| record.name == name)
        .map(|record| record.value.clone())
        .collect()
}

const DNS: &str = "dns: {zone: example.com, names: [www], spf: true}";

#[test]
fn names_follow_the_nodes_and_then_the_balancer() {
    let mut world = World::running(&file(2, DNS));
    let [control_plane_node, one, two] =
        ["cp-1", "w-1", "w-2"].map(|node| world.cloud_state().servers[&name(&format!("demo-{node}"))].public.unwrap());
    assert_eq!(
        [at(&world, "demo-api"), at(&world, "www")],
        [vec![RecordValue::A(control_plane_node)], [one, two].map(RecordValue::A).into()]
    );
    assert_eq!(
        at(&world, "@"),
        [RecordValue::Txt(format!("v=spf1 ip4:{control_plane_node} ip4:{one} ip4:{two} -all"))]
    );

    let plan = world.edit(&file(1, DNS)).plan().unwrap();
    let deletion = outline(&plan).iter().position(|stage| stage == "delete-machine w-2").unwrap();
    world.execute(&plan, deletion);
    assert_eq!(at(&world, "www"), [RecordValue::A(one)]);
    world.edit(&file(1, &format!("{DNS}, loadBalancer: {{}}"))).converge();
    assert_eq!(
        [at(&world, "demo-api"), at(&world, "www")],
        [[RecordValue::A([198, 51, 100, 1].into())], [RecordValue::A([198, 51, 100, 1].into())]]
    );

    let steps = outline(&world.edit(&file(1, DNS)).plan().unwrap());
    assert_eq!(steps[..2], ["update-dns example.com", "update-balancer demo"]);
    world.edit(&file(1, "")).converge();
    assert!(world.observed.zones[&zone()].is_empty() && world.desired.lock.zones.is_empty());
}

#[test]
fn a_record_that_would_break_another_is_refused_before_a_machine_is_made() {
    for (theirs, cure) in [
        (record("www", RecordValue::Cname("pages.test".into())), "another name"),
        (record("demo-api", RecordValue::Alias("lb.test".into(), "Z".into())), "another name"),
        (record("@", RecordValue::Txt("V=SPF1 mx -all".into())), "spfName"),
    ] {
        let mut world = World::new(&file(1, DNS));
        world.observed.zones.insert(zone(), [theirs].into());
        assert!(world.plan().unwrap_err().why.cure.contains(cure));
        // Nor does it hold up a restore.
        world.desired.orders.leave_addons = true;
        assert!(world.plan().unwrap().notes.join("").contains("DNS is left as it is"));
    }
}

#[test]
fn spf_is_split_to_fit_and_absent_without_addresses() {
    let addresses = |count: u32| (0..count).map(|number| Ipv4Addr::from(0xc6cb_6464 + number)).collect::<BTreeSet<_>>();
    for count in 0..=180 {
        let records = dns::spf(&zone(), "mail", &addresses(count)).unwrap();
        let texts = records.iter().map(|record| {
            if let RecordValue::Txt(text) = &record.value { (record.name.as_str(), text) } else { panic!() }
        });
        let texts: std::collections::BTreeMap<_, _> = texts.collect();
        assert!(
            texts.len() == records.len()
                && texts.len() <= 11
                && texts
                    .values()
                    .all(|text| text.len() <= 450 && text.starts_with("v=spf1 ") && text.ends_with(" -all"))
        );
        let terms = |name: &str| texts.get(name).into_iter().flat_map(|text| text.split(' '));
        let included = terms("mail")
            .filter_map(|term| term.strip_prefix("include:")?.strip_suffix(".example.com"))
            .flat_map(terms);
        let listed: BTreeSet<Ipv4Addr> =
            terms("mail").chain(included).filter_map(|term| term.strip_prefix("ip4:")?.parse().ok()).collect();
        assert!(listed == addresses(count) && records.is_empty() == (count == 0));
    }
    assert!(dns::spf(&zone(), "@", &addresses(300)).is_err());
}

fn records() -> impl Strategy<Value = BTreeSet<Record>> {
    let value = prop_oneof![
        (0..12u8).prop_map(|last| RecordValue::A([192, 0, 2, last].into())),
        "[ab]".prop_map(RecordValue::Txt)
    ];
    prop::collection::btree_set(("[xyz]", value).prop_map(|(name, value)| Record { name, value }), 0..30)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..Config::default() })]

    /// Each run is killed after some of its writes. Another cluster of the same name has records there too.
    #[test]
    fn those_of_others_stay_and_ours_all_go(theirs in records(), twins in records(), runs in prop::collection::vec((records(), 0..40usize), 1..5)) {
        let run = |found: &mut BTreeSet<Record>, id: u8, wanted: &BTreeSet<Record>, writes: usize| {
            let edits = dns::edits(&zone(), Some(ClusterId([id; 16])), found, wanted).unwrap();
            let all = [(edits.announce, true), (edits.remove, false), (edits.add, true), (edits.retract, false)];
            for (record, adds) in all.into_iter().flat_map(|(some, adds)| some.into_iter().map(move |record| (record, adds))).take(writes) {
                assert!(if adds { found.insert(record) } else { found.remove(&record) });
            }
        };
        let mut found = theirs;
        run(&mut found, 2, &twins, usize::MAX);
        let before = found.clone();
        for (wanted, writes) in &runs {
            run(&mut found, 1, wanted, *writes);
            prop_assert!(found.is_superset(&before));
        }
        let (wanted, _) = &runs[0];
        run(&mut found, 1, wanted, usize::MAX);
        prop_assert!(found.iter().filter(|record| !before.contains(record) && !record.name.starts_with('_')).eq(wanted.difference(&before)));
        run(&mut found, 1, &BTreeSet::new(), usize::MAX);
        prop_assert_eq!(found, before);
    }
}
