//! Which Services of the type LoadBalancer get the nodes' addresses.

use kubestead_k8s::{Service, read};
use kubestead_plan::balancers::statuses;
use serde_json::{Value, json};

use crate::world::World;

fn service(name: &str, day: u32, port: u16, protocol: &str) -> Value {
    json!({
        "metadata": {"namespace": "a", "name": name, "creationTimestamp": format!("2026-01-0{day}T00:00:00Z")},
        "spec": {"ipFamilies": ["IPv4"], "ports": [{"port": port, "protocol": protocol}]},
    })
}

#[test]
fn the_older_has_a_port_and_none_has_the_nodes_own_or_another_controllers_service() {
    let world = World::running("pools: [{name: w}]");
    let mut theirs = service("theirs", 1, 80, "TCP");
    theirs["metadata"]["managedFields"] =
        json!([{"manager": "metallb", "fieldsV1": {"f:status": {"f:loadBalancer": {"f:ingress": {}}}}}]);
    let mut services = [
        service("young", 3, 80, "TCP"),
        service("old", 2, 80, "TCP"),
        service("udp", 4, 80, "UDP"),
        service("ssh", 5, 22, "TCP"),
        theirs,
    ];
    let writes = |services: &[Value]| -> Vec<(String, Value)> {
        let services: Vec<Service> = services.iter().map(read).collect();
        let found = statuses(&world.desired.cluster, world.observed.roster.as_ref().unwrap(), &services);
        found.into_iter().map(|(service, status)| (service.metadata.name.clone(), status)).collect()
    };
    let first = writes(&services);
    let counts: Vec<_> = first
        .iter()
        .map(|(name, status)| (name.as_str(), status["loadBalancer"]["ingress"].as_array().map_or(0, Vec::len)))
        .collect();
    assert_eq!(counts, [("old", 2), ("young", 0), ("udp", 2), ("ssh", 0)]);
    for (name, status) in first {
        services.iter_mut().find(|service| service["metadata"]["name"] == name).unwrap()["status"] = status;
    }
    assert_eq!(writes(&services), []);
}
