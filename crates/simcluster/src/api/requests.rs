//! Answers requests to the API, with the preconditions, conflicts and omissions that a real server has.

use hyper::{Method, StatusCode};
use kubestead_sim::objects::merge;
use serde_json::{Map, Value, json};

use super::{Key, NAMESPACES, NODES, PODS, SECRETS, Store, workload};

const APPLY: &str = "application/apply-patch+yaml";
const MERGE: &str = "application/merge-patch+json";

pub(super) struct Request {
    pub method: Method,
    pub path: String,
    pub query: String,
    pub content_type: String,
    pub body: Value,
}

pub(super) struct Refusal {
    pub code: StatusCode,
    pub message: String,
}

pub(super) type Answer = Result<Value, Refusal>;

pub(super) fn refuse<T>(code: StatusCode, message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal { code, message: message.into() })
}

impl Request {
    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Returns the key of a selector, and the value that it asks for. The model knows only selectors with one term,
    /// which asks either for a value or, with `None`, for any value.
    fn selector(&self, name: &str) -> Option<(&str, Option<&str>)> {
        let selector = self.parameter(name)?;
        Some(selector.split_once("%3D").map_or((selector, None), |(key, value)| (key, Some(value))))
    }

    /// Returns the object or the collection that the path names, and the subresource, if any. A collection has an empty
    /// name.
    fn target(&self) -> (Key, Option<&str>) {
        let segments: Vec<&str> = self.path.split('/').collect();
        let (group, rest) = segments.split_at(if self.path.starts_with("/apis/") { 4 } else { 3 });
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let collection = format!("{}/{}", group.join("/"), rest[0]);
        (Key::new(&collection, namespace, rest.get(1).unwrap_or(&"")), rest.get(2).copied())
    }
}

/// Answers one request. `encryption_key` is the name of the key with which this server encrypts Secrets.
pub(super) fn answer(store: &mut Store, request: &Request, encryption_key: &str) -> Answer {
    let (mut key, subresource) = request.target();
    let object = match (request.method.as_str(), subresource) {
        ("GET", None) if key.name.is_empty() => return Ok(list(store, &key, request)),
        ("GET", None) => return existing(store, &key).cloned(),
        ("DELETE", None) => return delete(store, &key, &request.body),
        ("POST", Some("eviction")) if key.collection == PODS => return evict(store, &key, &request.body),
        ("POST", None) => {
            key.name = Key::of(&key.collection, &request.body).name;
            if store.get(&key).is_some() {
                return refuse(StatusCode::CONFLICT, format!("{} already exists", key.name));
            }
            request.body.clone()
        }
        ("PUT", None) => current(store, &key, &request.body).map(|_| request.body.clone())?,
        ("PATCH", None) if request.content_type == MERGE => patched(store, &key, request)?,
        ("PATCH", None) if request.content_type == APPLY => applied(store, &key, request)?,
        _ => return refuse(StatusCode::BAD_REQUEST, format!("the model has no {} {}", request.method, request.path)),
    };
    admit(store, &key, &object)?;
    let entry = store.put(&key, object);
    if request.content_type == APPLY {
        entry.applied = Some(request.body.clone());
    }
    if key.collection == SECRETS {
        entry.encrypted_with = Some(encryption_key.into());
    }
    Ok(entry.object.clone())
}

fn existing<'a>(store: &'a Store, key: &Key) -> Result<&'a Value, Refusal> {
    store.get(key).map_or_else(|| refuse(StatusCode::NOT_FOUND, format!("{} is not found", key.name)), Ok)
}

/// Returns an object, unless it has changed since the version that a write names.
fn current<'a>(store: &'a Store, key: &Key, body: &Value) -> Result<&'a Value, Refusal> {
    let object = existing(store, key)?;
    let version = &body["metadata"]["resourceVersion"];
    if !version.is_null() && *version != object["metadata"]["resourceVersion"] {
        return refuse(StatusCode::CONFLICT, format!("{} has been modified", key.name));
    }
    Ok(object)
}

/// Returns an object, unless the options of a deletion name another one by its UID.
fn deletable<'a>(store: &'a Store, key: &Key, options: &Value) -> Result<&'a Value, Refusal> {
    let object = existing(store, key)?;
    let uid = &options["preconditions"]["uid"];
    if !uid.is_null() && *uid != object["metadata"]["uid"] {
        return refuse(StatusCode::CONFLICT, format!("{} has another UID", key.name));
    }
    Ok(object)
}

fn list(store: &Store, within: &Key, request: &Request) -> Value {
    let label = request.selector("labelSelector");
    let field = request.selector("fieldSelector");
    let matches = |found: &Value, wanted: Option<&str>| wanted.map_or(!found.is_null(), |wanted| found == wanted);
    let is_selected = |object: &&Value| {
        (within.namespace.is_empty() || object["metadata"]["namespace"] == within.namespace.as_str())
            && label.is_none_or(|(name, value)| matches(&object["metadata"]["labels"][name], value))
            && field
                .is_none_or(|(path, value)| matches(path.split('.').fold(*object, |parent, name| &parent[name]), value))
    };
    let mut items: Vec<Value> = store.list(&within.collection).filter(is_selected).cloned().collect();
    for item in &mut items {
        merge(item, json!({"apiVersion": null, "kind": null}));
    }
    let mut list = json!({"metadata": {"resourceVersion": store.revision.to_string()}});
    list["items"] = items.into();
    list
}

fn delete(store: &mut Store, key: &Key, options: &Value) -> Answer {
    let object = deletable(store, key, options)?.clone();
    store.remove(key);
    Ok(object)
}

fn evict(store: &mut Store, key: &Key, eviction: &Value) -> Answer {
    let options = &eviction["deleteOptions"];
    if !workload::may_evict(store, deletable(store, key, options)?) {
        return refuse(StatusCode::TOO_MANY_REQUESTS, "the eviction would violate the pod's disruption budget");
    }
    if options["dryRun"].is_null() {
        store.patch(key, json!({"metadata": {"deletionTimestamp": super::now()}}));
    }
    Ok(json!({"apiVersion": "v1", "kind": "Status", "status": "Success"}))
}

/// Returns an object with a merge patch applied. Of the fields that a patch sets, the model records the manager only of
/// a Node's cordon.
fn patched(store: &Store, key: &Key, request: &Request) -> Answer {
    let mut object = current(store, key, &request.body)?.clone();
    merge(&mut object, request.body.clone());
    if let Some(cordon) = request.body["spec"].get("unschedulable") {
        let owner = json!({
            "manager": request.parameter("fieldManager"),
            "operation": "Update",
            "fieldsV1": {"f:spec": {"f:unschedulable": {}}},
        });
        object["metadata"]["managedFields"] = if *cordon == true { json!([owner]) } else { json!([]) };
    }
    Ok(object)
}

/// Removes the fields that an earlier server-side apply has set.
fn withdraw(object: &mut Map<String, Value>, earlier: &Map<String, Value>) {
    for (name, value) in earlier {
        match (object.get_mut(name), value) {
            (Some(Value::Object(inner)), Value::Object(earlier)) => withdraw(inner, earlier),
            _ => drop(object.remove(name)),
        }
    }
}

/// Returns an object after a server-side apply. The model assumes that only one manager applies to each object.
fn applied(store: &Store, key: &Key, request: &Request) -> Answer {
    let Some(manager) = request.parameter("fieldManager") else {
        return refuse(StatusCode::UNPROCESSABLE_ENTITY, "an apply needs a field manager");
    };
    let mut object = store.get(key).cloned().unwrap_or(json!({}));
    if let Some(earlier) = store.entry(key).and_then(|entry| entry.applied.as_ref()) {
        withdraw(object.as_object_mut().unwrap(), earlier.as_object().unwrap());
    }
    merge(&mut object, request.body.clone());
    object["metadata"]["managedFields"] = json!([{"manager": manager, "operation": "Apply"}]);
    if object["subjects"] == json!([]) {
        merge(&mut object, json!({"subjects": null}));
    }
    Ok(object)
}

/// Refuses an object whose namespace does not exist, and a change to a Node's pod range.
fn admit(store: &Store, key: &Key, object: &Value) -> Result<(), Refusal> {
    if !key.namespace.is_empty() {
        existing(store, &Key::new(NAMESPACES, "", &key.namespace))?;
    }
    let old_range = store.get(key).and_then(|old| old["spec"]["podCIDR"].as_str());
    if key.collection == NODES && old_range.is_some_and(|range| object["spec"]["podCIDR"] != range) {
        return refuse(StatusCode::UNPROCESSABLE_ENTITY, "a Node's pod range is immutable");
    }
    Ok(())
}
