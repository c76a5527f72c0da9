//! The rule compiler against an evaluator that shares no code with it.
#![allow(clippy::unwrap_used)]

mod generate;
mod machine;

use std::net::IpAddr;

use generate::{NODES, OUTSIDE, Objects, TRIED_PORTS, host, node_name, objects, own};
use kubestead_network::policy::{Scope, World, compile};
use kubestead_sim::policy::{Connection, Evaluator, Protocol, addresses};
use machine::Machine;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a search longer or different.
#[track_caller]
fn check<S: Strategy>(cases: u32, inputs: S, property: impl Fn(S::Value) -> TestCaseResult) {
    let mut config = ProptestConfig { failure_persistence: None, max_shrink_iters: 2000, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    if let Err(failure) = TestRunner::new(config).run(&inputs, property) {
        panic!("{failure}");
    }
}

/// Each node's table.
fn texts(objects: &Objects) -> Vec<String> {
    let world = World::from_objects(&objects.pods, &objects.namespaces, &objects.policies);
    let scope = |node| Scope {
        node: node_name(node),
        own: own(node).into(),
        cluster: vec!["10.244.0.0/16".parse().unwrap(), "fd00::/56".parse().unwrap()],
        isolate: objects.isolate,
        tunnels: vec![],
    };
    (0..NODES).map(|node| compile(&world, &scope(node))).collect()
}

fn machines(texts: &[String]) -> Vec<Machine> {
    texts.iter().map(|text| Machine::parse(text)).collect()
}

fn node_of(address: IpAddr) -> Option<usize> {
    (0..NODES).find(|node| own(*node).iter().any(|range| range.contains(&address)))
}

/// The addresses of pods and of outside hosts, with their nodes.
fn ends(objects: &Objects) -> Vec<(IpAddr, Option<usize>)> {
    let all = objects.pods.iter().flat_map(addresses).chain(OUTSIDE.map(|address| address.parse().unwrap()));
    all.map(|address| (address, node_of(address))).collect()
}

fn connections(source: IpAddr, destination: IpAddr) -> impl Iterator<Item = Connection> {
    let protocols = Protocol::ALL.into_iter().filter(move |_| source.is_ipv4() == destination.is_ipv4());
    protocols.flat_map(move |protocol| TRIED_PORTS.map(|port| Connection { source, destination, protocol, port }))
}

#[test]
fn the_rules_agree_with_the_evaluator() {
    check(128, objects(), |objects| {
        let evaluator = Evaluator::new(&objects.pods, &objects.namespaces, &objects.policies, objects.isolate);
        let texts = texts(&objects);
        let ends = ends(&objects);
        let machines = machines(&texts);
        let pairs = ends.iter().flat_map(|one| ends.iter().map(move |other| (*one, *other)));
        for ((source, first), (destination, last)) in pairs.filter(|(one, other)| one.1.or(other.1).is_some()) {
            let path = || first.into_iter().chain(last.filter(|_| last != first));
            let tables = || path().map(|node| format!("-- {}\n{}", node_name(node), texts[node])).collect::<String>();
            let mut opened = None;
            for connection in connections(source, destination) {
                let allowed = evaluator.allows(connection);
                let passes = path().all(|node| machines[node].passes(connection, false));
                prop_assert!(passes == allowed, "{connection:?} should pass: {allowed}\n{}", tables());
                opened = opened.or(allowed.then_some(connection));
            }
            if let Some(connection) = opened {
                let reply = Connection { source: destination, destination: source, port: 40000, ..connection };
                let returns = path().all(|node| machines[node].passes(reply, true));
                prop_assert!(returns, "the reply to {connection:?} should pass\n{}", tables());
            }
        }
        Ok(())
    });
}

/// Such an address is a pod's that the node has not heard of yet, and policies may select that pod.
#[test]
fn a_local_address_of_no_known_pod_is_closed() {
    check(48, objects(), |objects| {
        let texts = texts(&objects);
        let ends = ends(&objects);
        for (node, machine) in machines(&texts).iter().enumerate() {
            // These include the addresses of pods that have finished.
            let local = (2..10).flat_map(|number| host(node, number)).map(|text| text.parse().unwrap());
            for stranger in local.filter(|address| ends.iter().all(|(end, _)| end != address)) {
                let both_ways =
                    ends.iter().flat_map(|&(end, _)| connections(stranger, end).chain(connections(end, stranger)));
                for connection in both_ways.step_by(7) {
                    prop_assert!(!machine.passes(connection, false), "{connection:?} passes\n{}", texts[node]);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn the_order_of_the_objects_changes_nothing() {
    let with_shuffled = objects().prop_flat_map(|objects| {
        let lists = [&objects.pods, &objects.namespaces, &objects.policies];
        (Just(objects.clone()), lists.map(|list| Just(list.clone()).prop_shuffle()))
    });
    check(64, with_shuffled, |(objects, [pods, namespaces, policies])| {
        prop_assert_eq!(texts(&objects), texts(&Objects { pods, namespaces, policies, isolate: objects.isolate }));
        Ok(())
    });
}

#[test]
fn names_exist_once_and_elements_do_not_overlap() {
    check(256, objects(), |objects| {
        machines(&texts(&objects));
        Ok(())
    });
}
