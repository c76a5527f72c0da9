//! An API server in memory for this crate's tests. It lists, watches and applies a few kinds, and counts its traffic.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kubestead_kubeapi::Client;
use kubestead_spec::{ClusterId, Locked};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::Api;

const KINDS: [&str; 9] =
    ["ConfigMap", "Deployment", "Event", "Job", "Namespace", "Node", "PersistentVolumeClaim", "Pod", "Secret"];

fn plural(kind: &str) -> String {
    kind.to_lowercase() + "s"
}

/// An object's plural, namespace and name. In a request for a collection the name is empty.
type Key = (String, String, String);

fn key_of(object: &Value) -> Key {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    (plural(&text(&object["kind"])), text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

fn merge(into: &mut Value, from: &Value) {
    match from.as_object() {
        Some(fields) if into.is_object() => fields.iter().for_each(|(name, value)| merge(&mut into[name], value)),
        _ => *into = from.clone(),
    }
}

struct Query {
    key: Key,
    parameters: String,
    wants_only_metadata: bool,
}

impl Query {
    fn parameter(&self, name: &str) -> &str {
        self.parameters.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    }

    /// Returns whether each term of a selector holds. `field` gives the value that a term's key names.
    fn selects(&self, selector: &str, field: impl Fn(&str) -> Value) -> bool {
        self.parameter(selector).split(',').filter(|term| !term.is_empty()).all(|term| match term.split_once("%3D") {
            Some((key, text)) if key.ends_with('!') => field(key.trim_end_matches('!')) != text,
            Some((key, text)) => field(key).to_string().trim_matches('"') == text,
            None => !field(term).is_null(),
        })
    }

    fn matches(&self, object: &Value) -> bool {
        let (plural, namespace, _) = key_of(object);
        plural == self.key.0
            && (self.key.1.is_empty() || namespace == self.key.1)
            && self.selects("labelSelector", |key| object["metadata"]["labels"][key].clone())
            && self.selects("fieldSelector", |path| path.split('.').fold(object, |parent, name| &parent[name]).clone())
    }

    fn show(&self, object: &Value) -> Value {
        if self.wants_only_metadata { json!({"metadata": object["metadata"]}) } else { object.clone() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Traffic {
    pub requests: usize,
    /// The bytes in the bodies of answers and events.
    pub bytes: usize,
}

#[derive(Default)]
struct Store {
    objects: BTreeMap<Key, Value>,
    revision: u64,
    watches: Vec<(Query, UnboundedSender<Bytes>)>,
    traffic: Traffic,
}

impl Store {
    fn write(&mut self, key: Key, mut new: Option<Value>) {
        self.revision += 1;
        let old = self.objects.remove(&key);
        if let Some(new) = &mut new {
            new["metadata"]["resourceVersion"] = self.revision.to_string().into();
            self.objects.insert(key, new.clone());
        }
        for (query, sender) in &self.watches {
            let (kind, object) = match (&old, &new) {
                (_, Some(new)) if query.matches(new) => ("MODIFIED", new),
                (Some(old), _) if query.matches(old) => ("DELETED", old),
                _ => continue,
            };
            let line = format!("{}\n", json!({"type": kind, "object": query.show(object)}));
            self.traffic.bytes += line.len();
            let _ = sender.send(line.into());
        }
    }

    /// Answers a request that is no watch, or returns `None` if it names no object.
    fn answer(&mut self, method: &Method, query: &Query, body: &Value) -> Option<Value> {
        if query.key.0.is_empty() {
            let resource = |kind: &str| {
                let is_namespaced = kind != "Namespace" && kind != "Node";
                json!({"name": plural(kind), "kind": kind, "namespaced": is_namespaced})
            };
            return Some(json!({"resources": KINDS.map(resource)}));
        }
        if query.key.2.is_empty() {
            let selected = self.objects.values().filter(|object| query.matches(object));
            let items: Vec<Value> = selected.map(|object| query.show(object)).collect();
            return Some(json!({"metadata": {"resourceVersion": self.revision.to_string()}, "items": items}));
        }
        let found = self.objects.get(&query.key).cloned();
        if *method == Method::GET {
            return found;
        }
        let mut object = found.unwrap_or(json!({}));
        merge(&mut object, body);
        object["metadata"]["managedFields"] =
            json!([{"manager": query.parameter("fieldManager"), "operation": "Apply"}]);
        if query.parameter("dryRun").is_empty() {
            self.write(query.key.clone(), Some(object.clone()));
        }
        Some(object)
    }
}

fn read_key(path: &str) -> Key {
    let segments: Vec<&str> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
    let (namespace, rest) = match segments.as_slice() {
        ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
        rest => ("", rest),
    };
    let segment = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
    (segment(0), namespace.to_owned(), segment(1))
}

async fn respond(fake: FakeApi, request: Request<Incoming>) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    let accept = head.headers.get("accept").and_then(|form| form.to_str().ok()).unwrap_or_default();
    let query = Query {
        key: read_key(head.uri.path()),
        parameters: head.uri.query().unwrap_or_default().into(),
        wants_only_metadata: accept.contains("as=PartialObjectMetadata"),
    };
    let (sender, mut chunks) = unbounded_channel::<Bytes>();
    let mut store = fake.0.locked();
    store.traffic.requests += 1;
    let mut code: u16 = 200;
    if query.parameter("watch") == "true" {
        store.watches.push((query, sender));
    } else if let Some(answer) = store.answer(&head.method, &query, &body) {
        let text = answer.to_string();
        store.traffic.bytes += text.len();
        let _ = sender.send(text.into());
    } else {
        code = 404;
    }
    let frames = futures::stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|chunk| chunk.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))))
    });
    Ok(Response::builder().status(code).body(StreamBody::new(frames).boxed_unsync())?)
}

#[derive(Clone, Default)]
pub struct FakeApi(Arc<Mutex<Store>>);

impl FakeApi {
    pub async fn connect(&self) -> Api {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let fake = self.clone();
        let service = service_fn(move |request| respond(fake.clone(), request));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(theirs), service));
        Api::new(Client::over(ours).await.unwrap(), ClusterId(Default::default()))
    }

    /// Creates an object, or changes the given fields of the one that exists.
    pub fn patch(&self, kind: &str, namespace: &str, name: &str, fields: Value) {
        let mut store = self.0.locked();
        let metadata = json!({"namespace": namespace, "name": name, "uid": name});
        let new = json!({"kind": kind, "metadata": metadata});
        let key = key_of(&new);
        let mut object = store.objects.get(&key).cloned().unwrap_or(new);
        merge(&mut object, &fields);
        store.write(key, Some(object));
    }

    pub fn delete(&self, kind: &str, namespace: &str, name: &str) {
        self.0.locked().write((plural(kind), namespace.into(), name.into()), None);
    }

    /// Returns the traffic since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.0.locked().traffic)
    }
}
