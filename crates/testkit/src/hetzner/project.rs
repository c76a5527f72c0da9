//! Stores the project's resources as JSON. Derived values are not stored, and the API does not show a field that starts
//! with `_`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::actions::Job;
use super::labels;

/// Each kind of resource refers only to the kinds before it in this list, except for firewalls.
pub const RESOURCES: [&str; 9] = [
    "ssh_keys",
    "networks",
    "placement_groups",
    "firewalls",
    "servers",
    "volumes",
    "load_balancers",
    "zones",
    "rrsets",
];

#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub code: &'static str,
    pub message: String,
}

pub type Outcome<T = Value> = Result<T, Refusal>;

impl Refusal {
    /// The error code for a request that the real API supports and the stand-in does not. It fails the test.
    pub const UNMODELLED: &str = "not_in_the_stand_in";

    pub fn reply(self) -> (u16, Value) {
        (self.status, json!({"error": {"code": self.code, "message": self.message, "details": null}}))
    }
}

pub fn refusal(status: u16, code: &'static str, message: impl Into<String>) -> Refusal {
    Refusal { status, code, message: message.into() }
}

pub fn invalid(message: impl Into<String>) -> Refusal {
    refusal(422, "invalid_input", message)
}

pub fn unmodelled(what: &str) -> Refusal {
    refusal(400, Refusal::UNMODELLED, format!("the stand-in does not have {what}"))
}

pub fn require(holds: bool, status: u16, code: &'static str, message: &str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(refusal(status, code, message)) }
}

pub fn valid(holds: bool, message: &str) -> Outcome<()> {
    require(holds, 422, "invalid_input", message)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

pub fn id(resource: &Value) -> u64 {
    number(&resource["id"])
}

pub fn or(value: &Value, default: impl Into<Value>) -> Value {
    if value.is_null() { default.into() } else { value.clone() }
}

/// Returns `base` with `changes` applied. Objects are merged, and any other value is replaced.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    for (key, new) in changes.as_object().into_iter().flatten() {
        base[key] = if base[key].is_object() && new.is_object() { merged(base[key].take(), new) } else { new.clone() };
    }
    base
}

pub fn singular(kind: &str) -> &str {
    kind.trim_end_matches('s')
}

pub fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

fn visible(resource: &Value) -> Value {
    resource.as_object().unwrap().clone().into_iter().filter(|(key, _)| !key.starts_with('_')).collect()
}

/// The state of a Hetzner project. It is cheap to copy, which is how a refused request is kept from changing anything.
#[derive(Clone, Default)]
pub struct Project {
    tables: BTreeMap<String, BTreeMap<u64, Arc<Value>>>,
    last_id: u64,
    last_address: u32,
    /// The actions that are running.
    pub jobs: BTreeMap<u64, Arc<Job>>,
    /// Commands whose next action fails.
    pub doomed: Vec<String>,
    /// The health of each target, keyed by load balancer, listening port and server.
    pub health: BTreeMap<(u64, u64, u64), bool>,
}

impl Project {
    pub fn new() -> Self {
        // Stand-ins that run at once must not share addresses. IDs are too large for 32 bits, as real ones may be.
        let [b, c] = kubestead_pki::random::<2>();
        let last_address = Ipv4Addr::new(127, b.clamp(1, 250), c, 0).to_bits();
        let mut project = Self { last_id: 5_000_000_000, last_address, ..Self::default() };
        project.stock_catalog();
        project
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn next_loopback(&mut self) -> Ipv4Addr {
        self.last_address += if self.last_address % 256 == 254 { 3 } else { 1 };
        self.last_address.into()
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.tables.get(kind).into_iter().flat_map(|table| table.values().map(|resource| &**resource))
    }

    pub fn find(&self, kind: &str, id: &Value) -> Option<&Value> {
        self.tables.get(kind)?.get(&id.as_u64()?).map(|resource| &**resource)
    }

    pub fn get(&self, kind: &str, id: &Value) -> Outcome {
        self.find(kind, id).cloned().ok_or_else(|| refusal(404, "not_found", format!("no {} {id}", singular(kind))))
    }

    /// Finds a resource by its name or its ID. For an SSH key, a string is always a name.
    pub fn named(&self, kind: &str, word: &Value) -> Outcome {
        let number = word.as_u64().or(text(word).parse().ok().filter(|_| kind != "ssh_keys"));
        let found = self.all(kind).find(|resource| resource["name"] == *word || Some(id(resource)) == number);
        found.cloned().ok_or_else(|| invalid(format!("no {} {word}", singular(kind))))
    }

    pub fn put(&mut self, kind: &str, resource: Value) {
        self.tables.entry(kind.into()).or_default().insert(id(&resource), Arc::new(resource));
    }

    pub fn remove(&mut self, kind: &str, id: u64) {
        self.tables.entry(kind.into()).or_default().remove(&id);
    }

    pub fn check_name_and_labels(&self, kind: &str, resource: &Value) -> Outcome<()> {
        let name = text(&resource["name"]);
        let fits = match kind {
            "servers" => labels::is_hostname(name),
            "volumes" => labels::is_word(name, 64, "-_."),
            _ => !name.is_empty(),
        };
        valid(fits, "the name is not allowed")?;
        labels::check(&resource["labels"])?;
        let is_twin = |other: &Value| {
            other["id"] != resource["id"]
                && other["name"] == name
                && (kind != "rrsets" || ["zone", "type"].iter().all(|key| other[key] == resource[key]))
        };
        require(!self.all(kind).any(is_twin), 409, "uniqueness_error", "the name is already used")
    }

    /// Stores a new resource with these fields, and the name and labels in the request's body.
    pub fn create(&mut self, kind: &str, body: &Value, fields: Value) -> Outcome {
        let mut resource =
            json!({"id": self.next_id(), "name": body["name"], "labels": or(&body["labels"], json!({}))});
        if kind != "rrsets" {
            resource["created"] = now().into();
        }
        let resource = merged(resource, &fields);
        self.check_name_and_labels(kind, &resource)?;
        self.put(kind, resource.clone());
        Ok(resource)
    }

    pub fn ids(&self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Vec<u64> {
        self.all(kind).filter(|resource| wanted(resource)).map(id).collect()
    }

    /// Returns a resource as the API shows it.
    pub fn show(&self, kind: &str, resource: &Value) -> Value {
        let derived = match kind {
            "servers" => self.derive_server(resource),
            "networks" => self.derive_network(resource),
            "firewalls" => self.derive_firewall(resource),
            "load_balancers" => self.derive_balancer(resource),
            "volumes" => json!({"location": self.shown("locations", &resource["location"])}),
            "placement_groups" => json!({"servers": self.ids("servers", |it| it["placement_group"] == resource["id"])}),
            "zones" => self.derive_zone(resource),
            "rrsets" => json!({"id": format!("{}/{}", text(&resource["name"]), text(&resource["type"]))}),
            _ => Value::Null,
        };
        merged(visible(resource), &derived)
    }

    /// Returns the resource with this ID as the API shows it, or null if there is none.
    pub fn shown(&self, kind: &str, id: &Value) -> Value {
        self.find(kind, id).map(|resource| self.show(kind, resource)).unwrap_or_default()
    }

    pub fn snapshot(&self) -> Value {
        RESOURCES.into_iter().map(|kind| (kind, self.all(kind).map(visible).collect::<Value>())).collect()
    }

    /// Removes every reference to a resource that has been deleted.
    pub fn tidy(&mut self) {
        let lists = [
            ("servers", "private_net", "/network", "networks"),
            ("load_balancers", "private_net", "/network", "networks"),
            ("load_balancers", "targets", "/server/id", "servers"),
            ("firewalls", "applied_to", "/server/id", "servers"),
        ];
        for (kind, field, pointer, other) in lists {
            let holds = |entry: &Value| entry.pointer(pointer).is_none_or(|id| self.find(other, id).is_some());
            let stale = self.all(kind).filter(|resource| !items(&resource[field]).iter().all(holds));
            let kept = |list: &Value| items(list).iter().filter(|entry| holds(entry)).cloned().collect::<Value>();
            let mended: Vec<_> = stale.map(|it| merged(it.clone(), &json!({field: kept(&it[field])}))).collect();
            mended.into_iter().for_each(|resource| self.put(kind, resource));
        }
        for volume in self.ids("volumes", |it| it["server"].is_u64() && self.find("servers", &it["server"]).is_none()) {
            self.patch("volumes", volume, &json!({"server": null}));
        }
        for rrset in self.ids("rrsets", |rrset| self.find("zones", &rrset["zone"]).is_none()) {
            self.remove("rrsets", rrset);
        }
    }

    /// Changes a resource, or removes it if `changes` is null. A field that starts with `+` adds an entry to that list.
    pub fn patch(&mut self, kind: &str, id: u64, changes: &Value) {
        let Some(changes) = changes.as_object() else { return self.remove(kind, id) };
        let Ok(mut resource) = self.get(kind, &id.into()) else { return };
        for (key, new) in changes {
            match key.strip_prefix('+') {
                Some(list) => resource[list].as_array_mut().unwrap().push(new.clone()),
                None => resource[key] = new.clone(),
            }
        }
        self.put(kind, resource);
    }
}
