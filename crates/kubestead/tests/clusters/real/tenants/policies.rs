//! What pods can reach is what the evaluator says, in both families, directly and through Services.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use kubestead_testkit::policy::cast::{self, MEMBERS, PORTS, SERVICE_OFFSET};
use kubestead_testkit::policy::{Connection, Evaluator, Prober, Target, addresses, cases, probe_image};
use kubestead_testkit::{Cluster, eventually};
use serde_json::{Value, json};

pub fn the_cast_is_started(cluster: &Cluster) {
    cluster.run(&["image", "load", "--yes", probe_image().to_str().unwrap()]).ok();
    let nodes = ["cp-1", "w-1", "w-2"].map(|node| cluster.node(node));
    let members = MEMBERS.iter().flat_map(|member| [member.service(), member.pod(&nodes)]);
    let objects = list(&cast::namespaces().into_iter().chain(members).collect::<Vec<_>>());
    // A namespace takes pods only once it has its service account.
    eventually("the API to take the cast", || cluster.kubectl_with(&["apply", "-f", "-"], &objects).result());
    for namespace in cast::NAMESPACES {
        cluster.kubectl(&format!("wait -n {namespace} --for=condition=Ready pod/a pod/b pod/c --timeout=240s")).ok();
    }
}

/// Needs namespaces not to be isolated. It leaves no policy behind.
pub fn the_matrix_is_the_evaluators(cluster: &Cluster) {
    clear(cluster);
    let mut stage = Stage::read(cluster);
    // With everything shown to be reachable, silence in a case can only be a policy's work.
    let open = stage.expect(&[], false);
    stage.await_matrix("no policy", &open);
    let mut seen = BTreeMap::from([(open, "no policy")]);
    for case in cases::all(&stage.pods) {
        let started = Instant::now();
        let expected = stage.expect(&create(cluster, &case.policies), false);
        assert!(expected == stage.expect(&case.policies, false), "the API changed the meaning of `{}`", case.name);
        stage.await_matrix(case.name, &expected);
        let open = expected.iter().filter(|open| **open).count();
        let seconds = started.elapsed().as_secs_f64();
        eprintln!("   {}: {open} open and {} closed in {seconds:.1} s", case.name, expected.len() - open);
        // The rules of one case must not be able to pass another.
        assert_eq!(seen.insert(expected, case.name), None, "another case expects the same as `{}`", case.name);
        clear(cluster);
    }
}

/// Waits for the cast to reach what the cluster's present policies and labels allow, and no more.
#[track_caller]
pub fn assert_matrix(cluster: &Cluster, isolate: bool) {
    let mut stage = Stage::read(cluster);
    let expected = stage.expect(&stage.policies, isolate);
    stage.await_matrix("the present policies", &expected);
}

pub fn clear(cluster: &Cluster) {
    cluster.kubectl("delete networkpolicies --all --all-namespaces --wait=false").ok();
}

fn list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

/// Creates objects, and returns them as the API has stored them.
fn create(cluster: &Cluster, objects: &[Value]) -> Vec<Value> {
    let text = cluster.kubectl_with(&["create", "--validate=false", "-o", "json", "-f", "-"], &list(objects)).ok();
    let printed = serde_json::Deserializer::from_str(&text).into_iter::<Value>().map(Result::unwrap);
    printed.flat_map(|object| object["items"].as_array().cloned().unwrap_or_else(|| vec![object])).collect()
}

/// A connection, and the two ways to ask for it: directly and through the Service.
struct Cell {
    from: usize,
    to: usize,
    connection: Connection,
    ways: [Target; 2],
}

struct Stage {
    pods: Vec<Value>,
    namespaces: Vec<Value>,
    policies: Vec<Value>,
    cells: Vec<Cell>,
    probers: Vec<Prober>,
}

impl Stage {
    fn read(cluster: &Cluster) -> Self {
        let probers = MEMBERS.iter().map(|member| Prober::start(cluster, member.namespace, member.name)).collect();
        let all = cluster.kubectl("get pods,namespaces,networkpolicies,services --all-namespaces -o json").json();
        let [pods, namespaces, policies, services] = ["Pod", "Namespace", "NetworkPolicy", "Service"].map(|kind| {
            all["items"].as_array().unwrap().iter().filter(|item| item["kind"] == kind).cloned().collect::<Vec<_>>()
        });
        let mut cells = Vec::new();
        for is_family in [IpAddr::is_ipv4, IpAddr::is_ipv6] {
            let ends = MEMBERS.map(|member| {
                let service = &cast::find(&services, member.namespace, member.name)["spec"]["clusterIPs"];
                let service = serde_json::from_value(service.clone()).unwrap();
                [addresses(cast::find(&pods, member.namespace, member.name)), service]
                    .map(|both| both.into_iter().find(is_family).expect("the cluster is dual-stack"))
            });
            for (from, &[source, _]) in ends.iter().enumerate() {
                for (to, &[destination, service]) in ends.iter().enumerate() {
                    cells.extend(PORTS.map(|(protocol, port)| {
                        let ways = [(destination, port), (service, port + SERVICE_OFFSET)]
                            .map(|(address, port)| Target { protocol, address, port });
                        Cell { from, to, connection: Connection { source, destination, protocol, port }, ways }
                    }));
                }
            }
        }
        Self { pods, namespaces, policies, cells, probers }
    }

    /// Returns, for each connection, whether the policies allow it.
    fn expect(&self, policies: &[Value], isolate: bool) -> Vec<bool> {
        let evaluator = Evaluator::new(&self.pods, &self.namespaces, policies, isolate);
        self.cells.iter().map(|cell| evaluator.allows(cell.connection)).collect()
    }

    #[track_caller]
    fn await_matrix(&mut self, what: &str, expected: &[bool]) {
        let tries = || self.cells.iter().zip(expected).flat_map(|(cell, &open)| cell.ways.map(|way| (cell, way, open)));
        let name = |index: usize| format!("{}/{}", MEMBERS[index].namespace, MEMBERS[index].name);
        eventually(&format!("the matrix of {what}"), || {
            for (index, prober) in self.probers.iter_mut().enumerate() {
                prober.order(tries().filter(|(cell, ..)| cell.from == index).map(|(_, way, open)| (way, open)));
            }
            let answered: Vec<_> = self.probers.iter_mut().map(Prober::answered).collect();
            let wrong: Vec<String> = tries()
                .filter(|(cell, way, open)| answered[cell.from].contains(&way.to_string()) != *open)
                .map(|(cell, way, open)| {
                    let state = if open { "open" } else { "closed" };
                    format!("{} to {} at {way} should be {state}", name(cell.from), name(cell.to))
                })
                .collect();
            match wrong.len() {
                0 => Ok(()),
                // A sample from all over the matrix shows a pattern better than its start.
                count => {
                    let sample: Vec<_> = wrong.into_iter().step_by(count.div_ceil(60)).collect();
                    Err(format!("{count} are wrong, among them:\n{}", sample.join("\n")))
                }
            }
        });
    }
}
