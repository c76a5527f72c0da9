//! Routes each request to its handler, and handles what all kinds of resource have in common.

use std::fmt;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::cloud::Caller;
use super::labels::Selector;
use super::project::{Outcome, Project, RESOURCES, id, invalid, merged, require, singular, text, unmodelled, valid};

const CATALOG: [&str; 4] = ["locations", "server_types", "images", "load_balancer_types"];

pub struct Request {
    pub method: String,
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Value,
}

pub struct Context {
    pub caller: Caller,
    pub page_size: usize,
    /// The machine that is reserved for a new server, and its address.
    pub host: Option<(String, Ipv4Addr)>,
}

impl Request {
    pub fn new(method: &str, target: &str, body: Value) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let decode = |word| percent_encoding::percent_decode_str(word).decode_utf8_lossy().into_owned();
        let path = path.strip_prefix('/').unwrap_or(path).split('/').map(decode).collect();
        Self {
            method: method.into(),
            path,
            query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            body,
        }
    }

    pub fn values(&self, name: &str) -> Vec<&str> {
        self.query.iter().filter(|(key, _)| key == name).map(|(_, value)| value.as_str()).collect()
    }

    fn count(&self, name: &str, default: usize) -> Outcome<usize> {
        let given = self.values(name).first().map_or(Some(default), |word| word.parse().ok());
        given.filter(|count| *count > 0).ok_or_else(|| invalid(format!("{name} is not a positive number")))
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} /{}", self.method, self.path.join("/"))
    }
}

fn numeric(word: &str) -> Value {
    word.parse::<u64>().ok().into()
}

impl Project {
    /// Handles a request, and returns the status, the reply and the actions that have begun. A refused request changes
    /// nothing.
    pub fn handle(&mut self, request: &Request, context: &Context) -> Outcome<(u16, Value, Vec<u64>)> {
        let path: Vec<&str> = request.path.iter().map(String::as_str).collect();
        if request.method == "GET" {
            return Ok((200, self.read(&path, request, context)?, Vec::new()));
        }
        let mut next = self.clone();
        let reply = next.write(&request.method, &path, &request.body, context)?;
        next.tidy();
        next.future().check_limits()?;
        let begun: Vec<u64> = next.jobs.keys().filter(|job| !self.jobs.contains_key(job)).copied().collect();
        begun.iter().filter(|_| context.caller == Caller::Client).for_each(|job| next.doom_if_asked(*job));
        *self = next;
        let status = match (request.method.as_str(), path[0]) {
            _ if reply.is_null() => 204,
            ("PUT", _) | ("DELETE", "servers") => 200,
            _ => 201,
        };
        Ok((status, reply, begun))
    }

    /// Returns the kind and the resource that a path starts with, and the rest of the path.
    fn locate<'a, 'p>(&self, path: &'a [&'p str]) -> Outcome<(&'p str, Value, &'a [&'p str])> {
        match path {
            ["zones", zone, "rrsets", name, kind, rest @ ..] => Ok(("rrsets", self.rrset(zone, name, kind)?, rest)),
            ["zones", zone, rest @ ..] => Ok(("zones", self.zone(zone)?, rest)),
            [kind, word, rest @ ..] if RESOURCES.contains(kind) || CATALOG.contains(kind) || *kind == "actions" => {
                Ok((kind, self.get(kind, &numeric(word))?, rest))
            }
            _ => Err(unmodelled("this operation")),
        }
    }

    fn read(&self, path: &[&str], request: &Request, context: &Context) -> Outcome {
        match path {
            ["pricing"] => Ok(self.pricing()),
            ["datacenters", ..] => Err(super::project::refusal(410, "deprecated_api_endpoint", "use locations")),
            ["actions"] => {
                let ids = request.values("id");
                valid((1..=50).contains(&ids.len()), "ask for 1 to 50 actions by id")?;
                let found: Vec<_> = ids.iter().filter_map(|word| self.find("actions", &numeric(word))).collect();
                Ok(json!({"actions": found}))
            }
            [kind] if RESOURCES.contains(kind) || CATALOG.contains(kind) => {
                self.list(kind, self.all(kind).collect(), request, context)
            }
            ["zones", zone, "rrsets"] => {
                let zone = self.zone(zone)?;
                self.list(
                    "rrsets",
                    self.all("rrsets").filter(|it| it["zone"] == zone["id"]).collect(),
                    request,
                    context,
                )
            }
            [_, "actions", word] | [_, _, "actions", word] => {
                Ok(json!({"action": self.get("actions", &numeric(word))?}))
            }
            [_, "actions"] => Err(unmodelled("the actions of a whole collection")),
            _ => match self.locate(path)? {
                (kind, resource, []) => Ok(json!({singular(kind): self.show(kind, &resource)})),
                (_, resource, ["actions"]) => {
                    let concerns =
                        |action: &&Value| (0..2).any(|index| action["resources"][index]["id"] == resource["id"]);
                    self.list("actions", self.all("actions").filter(concerns).collect(), request, context)
                }
                _ => Err(unmodelled("this operation")),
            },
        }
    }

    fn list(&self, kind: &str, mut found: Vec<&Value>, request: &Request, context: &Context) -> Outcome {
        for field in ["name", "status", "type", "architecture", "fingerprint", "mode", "bound_to"] {
            let wanted = request.values(field);
            found.retain(|resource| wanted.is_empty() || wanted.contains(&text(&resource[field])));
        }
        for selector in request.values("label_selector").into_iter().filter(|selector| !selector.is_empty()) {
            let selector = Selector::parse(selector)?;
            found.retain(|resource| selector.matches(resource));
        }
        for order in request.values("sort").into_iter().rev() {
            let field = order.split(':').next().unwrap_or_default();
            let key = |resource: &Value| (resource[field].as_u64(), text(&resource[field]).to_owned());
            found.sort_by(|a, b| if order.ends_with(":desc") { key(b).cmp(&key(a)) } else { key(a).cmp(&key(b)) });
        }
        let most = context.page_size.min(if kind == "rrsets" { 100 } else { 50 });
        let page = request.count("page", 1)?;
        let size = request.count("per_page", 25)?.min(most);
        let last = found.len().div_ceil(size).max(1);
        let entries: Vec<_> =
            found.chunks(size).nth(page - 1).unwrap_or_default().iter().map(|it| self.show(kind, it)).collect();
        let pagination = json!({
            "page": page, "per_page": size, "last_page": last, "total_entries": found.len(),
            "previous_page": (page > 1).then(|| page - 1), "next_page": (page < last).then(|| page + 1),
        });
        Ok(json!({kind: entries, "meta": {"pagination": pagination}}))
    }

    fn write(&mut self, method: &str, path: &[&str], body: &Value, context: &Context) -> Outcome {
        match (method, path) {
            ("POST", ["ssh_keys"]) => self.create_key(body),
            ("POST", ["networks"]) => self.create_network(body),
            ("POST", ["firewalls"]) => self.create_firewall(body),
            ("POST", ["placement_groups"]) => self.create_group(body),
            ("POST", ["servers"]) => self.create_server(body, context.host.clone()),
            ("POST", ["volumes"]) => self.create_volume(body),
            ("POST", ["load_balancers"]) => self.create_balancer(body),
            ("POST", ["zones"]) => self.create_zone(body),
            ("POST", ["zones", zone, "rrsets"]) => self.create_rrset(zone, body),
            ("POST", ["zones", zone, "rrsets", name, kind, "actions", "add_records"])
                if self.rrset(zone, name, kind).is_err() =>
            {
                self.add_first_records(zone, &merged(json!({"name": name, "type": kind}), body))
            }
            _ if !RESOURCES.contains(&path[0]) => Err(unmodelled("this operation")),
            _ => match (method, self.locate(path)?) {
                ("PUT", (kind, resource, [])) => self.update(kind, resource, body),
                ("DELETE", (kind, resource, [])) => self.delete(kind, &resource),
                ("POST", (kind, resource, ["actions", verb])) => self.action(kind, &resource, verb, body),
                _ => Err(unmodelled("this operation")),
            },
        }
    }

    fn update(&mut self, kind: &str, mut resource: Value, body: &Value) -> Outcome {
        for field in ["name", "labels", "expose_routes_to_vswitch"] {
            if let Some(new) = body.get(field).filter(|_| resource.get(field).is_some()) {
                resource[field] = new.clone();
            }
        }
        self.check_name_and_labels(kind, &resource)?;
        self.put(kind, resource.clone());
        Ok(json!({singular(kind): self.show(kind, &resource)}))
    }

    fn delete(&mut self, kind: &str, resource: &Value) -> Outcome {
        let protected = ["delete", "change"].iter().any(|what| resource["protection"][what] == true);
        require(!protected, 423, "protected", "the resource is protected")?;
        self.require_idle(kind, resource)?;
        match kind {
            "servers" => return self.delete_server(resource),
            "zones" => return self.act("delete_zone", kind, resource, Value::Null),
            "rrsets" => return self.delete_rrset(resource),
            "firewalls" => {
                require(resource["applied_to"] == json!([]), 422, "resource_in_use", "the firewall is still applied")?;
            }
            "volumes" => require(resource["server"].is_null(), 422, "service_error", "the volume is still attached")?,
            "placement_groups" => {
                let is_empty = self.all("servers").all(|server| server["placement_group"] != resource["id"]);
                require(is_empty, 422, "service_error", "the placement group still has servers")?;
            }
            _ => {}
        }
        self.remove(kind, id(resource));
        Ok(Value::Null)
    }

    fn action(&mut self, kind: &str, resource: &Value, verb: &str, body: &Value) -> Outcome {
        self.require_idle(kind, resource)?;
        match kind {
            _ if verb == "change_protection" => {
                let protection = merged(resource["protection"].clone(), body);
                let agree = kind != "servers" || protection["delete"] == protection["rebuild"];
                valid(agree, "delete and rebuild protection must be the same")?;
                self.act(verb, kind, resource, json!({"protection": protection}))
            }
            "networks" => self.network_action(resource, verb, body),
            "firewalls" => self.firewall_action(resource, verb, body),
            "servers" => self.server_action(resource, verb, body),
            "volumes" => self.volume_action(resource, verb, body),
            "load_balancers" => self.balancer_action(resource, verb, body),
            "rrsets" => self.rrset_action(resource, verb, body),
            _ => Err(unmodelled("this action")),
        }
    }

    /// Checks the limits that several kinds of request can exceed.
    fn check_limits(&self) -> Outcome<()> {
        let within = |count: usize, most: usize, what: &str| {
            require(count <= most, 403, "resource_limit_exceeded", &format!("the limit is {most} {what}"))
        };
        for group in self.all("placement_groups") {
            let members = self.ids("servers", |server| server["placement_group"] == group["id"]);
            require(members.len() <= 10, 422, "service_error", "the placement group has 10 servers already")?;
        }
        for network in self.all("networks") {
            within(self.members("servers", network).len(), 100, "servers in a network")?;
        }
        self.all("servers").try_for_each(|server| {
            within(self.firewalls_of(server).count(), 5, "firewalls for a server")?;
            within(self.ids("volumes", |volume| volume["server"] == server["id"]).len(), 16, "volumes for a server")
        })
    }
}
