//! Checks the model of the API against a real server, by sending both the same requests.

use std::net::Ipv4Addr;

use hyper::Method;
use kubestead_engine::credentials::for_engine;
use kubestead_k8s::{Node, read};
use kubestead_kubeapi::{APPLY, Client, JSON, MERGE, refusal};
use kubestead_pki::Secrets;
use kubestead_plan::objects::cordon;
use kubestead_spec::layout::port;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::requests::{self, Request};
use super::{BINDINGS, Key, NODES, Store};

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

/// One request, and the part of a successful answer that the engine relies on.
struct Exchange {
    method: Method,
    path: String,
    content_type: &'static str,
    body: Value,
    relevant: fn(&Value) -> Value,
}

impl Exchange {
    fn new(method: Method, path: impl Into<String>, body: Value) -> Self {
        Self { method, path: path.into(), content_type: JSON, body, relevant: |object| object["data"].clone() }
    }

    fn patch(content_type: &'static str, path: impl Into<String>, body: Value) -> Self {
        Self { content_type, ..Self::new(Method::PATCH, path, body) }
    }

    fn comparing(self, relevant: fn(&Value) -> Value) -> Self {
        Self { relevant, ..self }
    }

    fn with_model(&self, store: &mut Store) -> Result<Value, u16> {
        let (path, query) = self.path.split_once('?').unwrap_or((&self.path, ""));
        let request = Request {
            method: self.method.clone(),
            path: path.into(),
            query: query.into(),
            content_type: self.content_type.into(),
            body: self.body.clone(),
        };
        let answer = requests::answer(store, &request, "");
        answer.map(|object| (self.relevant)(&object)).map_err(|refusal| refusal.code.as_u16())
    }

    async fn with_server(&self, client: &Client) -> Result<Value, u16> {
        let answer = client.send(self.method.clone(), &self.path, self.content_type, &self.body).await;
        answer.map(|object| (self.relevant)(&object)).map_err(|error| refusal(&error).expect("the server answers"))
    }
}

fn config_map(name: &str, data: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"fidelity": name}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

fn names_and_kinds(list: &Value) -> Value {
    list["items"].as_array().unwrap().iter().map(|item| json!([item["metadata"]["name"], item["kind"]])).collect()
}

/// Creates, changes, lists and deletes two ConfigMaps, with and without a conflict.
fn on_config_maps() -> Vec<Exchange> {
    let created = format!("{CONFIG_MAPS}/created");
    let applied = format!("{CONFIG_MAPS}/applied");
    let apply = |data| Exchange::patch(APPLY, format!("{applied}?fieldManager=test"), config_map("applied", data));
    let list =
        |query| Exchange::new(Method::GET, format!("{CONFIG_MAPS}?{query}"), json!({})).comparing(names_and_kinds);
    let mut stale = config_map("created", json!({}));
    stale["metadata"]["resourceVersion"] = "1".into();
    vec![
        Exchange::new(Method::GET, &created, json!({})),
        Exchange::patch(MERGE, &created, json!({"data": {"a": "1"}})),
        Exchange::new(Method::POST, "/api/v1/namespaces/absent/configmaps", config_map("created", json!({}))),
        Exchange::new(Method::POST, CONFIG_MAPS, config_map("created", json!({"a": "1", "b": "2"}))),
        Exchange::new(Method::POST, CONFIG_MAPS, config_map("created", json!({}))),
        Exchange::patch(MERGE, &created, json!({"data": {"a": null, "c": "3"}})),
        Exchange::patch(MERGE, &created, stale.clone()),
        Exchange::new(Method::PUT, &created, stale),
        Exchange::patch(APPLY, &applied, config_map("applied", json!({}))),
        apply(json!({"a": "1", "b": "2"})),
        Exchange::patch(MERGE, &applied, json!({"data": {"foreign": "3"}})),
        apply(json!({"a": "4"})),
        list("labelSelector=fidelity"),
        list("labelSelector=fidelity%3Dcreated"),
        list("fieldSelector=metadata.name%3Dapplied"),
        Exchange::new(Method::DELETE, &created, json!({"preconditions": {"uid": "another"}})),
        Exchange::new(Method::DELETE, &created, json!({})).comparing(|_| Value::Null),
        Exchange::new(Method::DELETE, &created, json!({})),
        Exchange::new(Method::DELETE, &applied, json!({})).comparing(|_| Value::Null),
    ]
}

/// Applies a binding with no subjects, which the server stores without the empty list.
fn on_a_binding() -> Vec<Exchange> {
    let path = format!("{BINDINGS}/fidelity");
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "fidelity"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [],
    });
    vec![
        Exchange::patch(APPLY, format!("{path}?fieldManager=test"), binding)
            .comparing(|binding| binding["subjects"].clone()),
        Exchange::new(Method::DELETE, path, json!({})).comparing(|_| Value::Null),
    ]
}

/// Cordons a Node as we do and as somebody else does, and tries to change its pod range.
fn on_a_node(node: &str) -> Vec<Exchange> {
    let patch = |manager: &str, spec: Value| {
        Exchange::patch(MERGE, format!("{NODES}/{node}?fieldManager={manager}"), json!({"spec": spec})).comparing(
            |node| {
                let node: Node = read(node);
                json!([cordon::is_set(&node), cordon::is_ours(&node)])
            },
        )
    };
    vec![
        patch("kubestead-drain", json!({"unschedulable": true})),
        patch("kubestead-drain", json!({"unschedulable": null})),
        patch("kubectl-cordon", json!({"unschedulable": true})),
        patch("kubectl-cordon", json!({"unschedulable": null})),
        patch("test", json!({"podCIDR": "198.51.100.0/24"})),
    ]
}

/// Asserts that the API server of a real cluster's node answers as the model does. It leaves the cluster as it was.
pub async fn assert_api_is_like_the_model(node: &str, address: Ipv4Addr, secrets: &Secrets) {
    let stream = TcpStream::connect((address, port::API)).await.unwrap();
    let client = Client::open(stream, &secrets.client_trust(), &for_engine(secrets).unwrap()).await.unwrap();
    let mut store = Store::new();
    store.put(&Key::new(NODES, "", node), json!({"spec": {"podCIDR": "10.244.0.0/24"}}));

    let mut differences = Vec::new();
    for exchange in [on_config_maps(), on_a_binding(), on_a_node(node)].into_iter().flatten() {
        let real = exchange.with_server(&client).await;
        let modelled = exchange.with_model(&mut store);
        if real != modelled {
            let Exchange { method, path, body, .. } = exchange;
            differences.push(format!("{method} {path} {body}: the server says {real:?}, the model {modelled:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
