//! A user's workload: three replicas behind a disruption budget. Each round takes a pod one phase on, so a drain has to
//! wait for the budget.

use serde_json::{Value, json};

use super::{Key, NODES, PODS, Store};

const BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";
const APP: &str = "shop";
pub(crate) const REPLICAS: usize = 3;
/// The pods that the budget keeps, unless a test asks for more.
pub(crate) const MIN_AVAILABLE: usize = 2;

fn budget_key() -> Key {
    Key::new(BUDGETS, "default", APP)
}

/// Creates or changes the budget. The workload exists for as long as its budget does.
pub(crate) fn set_budget(store: &mut Store, min_available: usize) {
    let spec = json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": APP}}});
    store.patch(&budget_key(), json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": spec}));
}

pub(crate) fn exists(store: &Store) -> bool {
    store.get(&budget_key()).is_some()
}

pub(crate) fn node_of(pod: &Value) -> &str {
    pod["spec"]["nodeName"].as_str().unwrap_or_default()
}

fn is_ending(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

fn is_available(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running" && !is_ending(pod)
}

pub(crate) fn available_pods(store: &Store) -> impl Iterator<Item = &Value> {
    store.list(PODS).filter(|pod| is_available(pod))
}

fn disruptions_allowed(store: &Store) -> usize {
    let min_available = store.get(&budget_key()).and_then(|budget| budget["spec"]["minAvailable"].as_u64());
    available_pods(store).count().saturating_sub(min_available.unwrap_or(0) as usize)
}

pub(super) fn may_evict(store: &Store, pod: &Value) -> bool {
    !is_available(pod) || disruptions_allowed(store) > 0
}

/// Returns the node with the fewest pods among those that take any.
fn schedule<'a>(store: &Store, running: &[&'a str]) -> Option<&'a str> {
    let takes_pods = |name: &&str| {
        store.get(&Key::new(NODES, "", name)).is_some_and(|node| {
            let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
            node["spec"]["unschedulable"] != true && taints.all(|taint| taint["effect"] != "NoSchedule")
        })
    };
    let pods_on = |name: &&str| store.list(PODS).filter(|pod| node_of(pod) == *name).count();
    running.iter().copied().filter(takes_pods).min_by_key(pods_on)
}

fn create_pod(store: &mut Store, node: &str) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": APP, "uid": APP, "controller": true});
    let mut pod = kubestead_sim::objects::pod(APP, Some(node), "sleep 1000");
    pod["metadata"]["ownerReferences"] = json!([owner]);
    pod["status"]["phase"] = "Pending".into();
    store.put(&Key::new(PODS, "default", &format!("{APP}-{}", store.revision)), pod);
}

/// Does one round of the work of the kubelets and the controllers. `running` names the nodes whose machines run. A pod
/// on any other node is lost.
pub(crate) fn run_round(store: &mut Store, running: &[&str]) {
    if !exists(store) {
        return;
    }
    let mut gone = Vec::new();
    let mut starting = Vec::new();
    for pod in store.list(PODS) {
        let has_node = running.contains(&node_of(pod)) && store.get(&Key::new(NODES, "", node_of(pod))).is_some();
        if is_ending(pod) || !has_node {
            gone.push(Key::of(PODS, pod));
        } else if !is_available(pod) {
            starting.push(Key::of(PODS, pod));
        }
    }
    for pod in gone {
        store.remove(&pod);
    }
    for pod in starting {
        store.patch(&pod, json!({"status": {"phase": "Running"}}));
    }
    while store.list(PODS).count() < REPLICAS
        && let Some(node) = schedule(store, running)
    {
        create_pod(store, node);
    }
    store.patch(&budget_key(), json!({"status": {"disruptionsAllowed": disruptions_allowed(store)}}));
}
