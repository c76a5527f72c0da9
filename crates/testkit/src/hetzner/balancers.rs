//! Load balancers, their services and their targets.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::actions::Job;
use super::labels::{self, covers, is_same_entry};
use super::networks::link;
use super::project::{Outcome, Project, id, invalid, items, merged, number, or, require, text, unmodelled, valid};

const KIND: &str = "load_balancers";

fn check_service(service: &Value) -> Outcome<()> {
    if service["protocol"] == "https" {
        return Err(unmodelled("certificates"));
    }
    let check = &service["health_check"];
    let ports = [&service["listen_port"], &service["destination_port"], &check["port"]];
    valid(ports.iter().all(|port| (1..=65_535).contains(&number(port))), "a port is from 1 to 65535")?;
    let interval = number(&check["interval"]);
    let timeout = number(&check["timeout"]);
    valid((3..=60).contains(&interval), "the interval of a health check is from 3 to 60 seconds")?;
    valid((1..=interval).contains(&timeout), "the timeout of a health check is from 1 second to its interval")?;
    valid(number(&check["retries"]) <= 5, "a health check has at most 5 retries")?;
    valid(check["protocol"] != "http" || check["http"].is_object(), "an HTTP health check needs `http`")
}

/// Returns a load balancer's service with the defaults that the API fills in, and without the fields that its protocols
/// do not use.
fn service(given: &Value) -> Outcome {
    let check =
        json!({"protocol": "tcp", "port": given["destination_port"], "interval": 15, "timeout": 10, "retries": 3});
    let mut service = merged(json!({"proxyprotocol": false, "health_check": check}), given);
    check_service(&service)?;
    let check = service["health_check"].as_object_mut().unwrap();
    if let Some(http) = check.remove("http").filter(|_| check["protocol"] == "http") {
        let defaults =
            json!({"domain": null, "path": "/", "response": "", "status_codes": ["2??", "3??"], "tls": false});
        check.insert("http".into(), merged(defaults, &http));
    }
    Ok(service)
}

fn add_service(balancer: &mut Value, given: &Value) -> Outcome<()> {
    let services = balancer["services"].as_array_mut().unwrap();
    let is_free = services.iter().all(|service| service["listen_port"] != given["listen_port"]);
    require(is_free, 422, "source_port_already_used", "a service listens on that port already")?;
    services.push(service(given)?);
    Ok(())
}

fn address(balancer: &Value, target: &Value, server: &Value) -> Option<Ipv4Addr> {
    let place = match target["use_private_ip"] == true {
        true => link(server, &balancer["private_net"][0]["network"])?,
        false => &server["public_net"]["ipv4"],
    };
    text(&place["ip"]).parse().ok()
}

impl Project {
    pub fn reaches(balancer: &Value, target: &Value, server: &Value) -> bool {
        covers(target, server) && address(balancer, target, server).is_some()
    }

    /// Returns the servers behind a load balancer, each with the address at which the load balancer reaches it.
    pub fn backends(&self, balancer: &Value) -> Vec<(u64, Ipv4Addr)> {
        let backend = |server: &Value| {
            let mut targets = items(&balancer["targets"]).iter().filter(|target| covers(target, server));
            Some((id(server), targets.find_map(|target| address(balancer, target, server))?))
        };
        self.all("servers").filter_map(backend).collect()
    }

    fn add_target(&self, balancer: &mut Value, given: &Value) -> Outcome<()> {
        require(given["type"] != "ip", 422, "ip_not_owned", "the project's owner has no dedicated server")?;
        let private = given["use_private_ip"] == true;
        let target = merged(labels::entry(given)?, &json!({"use_private_ip": private}));
        let is_new = !items(&balancer["targets"]).iter().any(|old| is_same_entry(old, &target));
        require(is_new, 422, "target_already_defined", "the balancer has that target already")?;
        let attached = !items(&balancer["private_net"]).is_empty();
        require(attached || !private, 422, "load_balancer_not_attached_to_network", "the balancer is in no network")?;
        if target["type"] == "server" {
            let server = self.get("servers", &target["server"]["id"])?;
            valid(self.zone_of(&server) == self.zone_of(balancer), "the server is in another network zone")?;
            let code = if private { "server_not_attached_to_network" } else { "missing_ipv4" };
            require(Self::reaches(balancer, &target, &server), 422, code, "the balancer cannot reach the server")?;
        }
        balancer["targets"].as_array_mut().unwrap().push(target);
        Ok(())
    }

    fn require_room(&self, balancer: &Value, status: u16, code: &'static str) -> Outcome<()> {
        let size = self.get("load_balancer_types", &balancer["load_balancer_type"])?;
        let fits = items(&balancer["services"]).len() as u64 <= number(&size["max_services"])
            && self.backends(balancer).len() as u64 <= number(&size["max_targets"]);
        require(fits, status, code, "the type of balancer allows fewer services or targets")
    }

    pub fn create_balancer(&mut self, body: &Value) -> Outcome {
        valid(
            body["location"].is_null() != body["network_zone"].is_null(),
            "give either a location or a network zone",
        )?;
        let in_zone = self.all("locations").find(|location| location["network_zone"] == body["network_zone"]);
        let location = self.named("locations", in_zone.map_or(&body["location"], |location| &location["id"]))?;
        let nothing = json!({"ip": null, "dns_ptr": null});
        let enabled = body["public_interface"] != false;
        let fields = json!({
            "load_balancer_type": self.named("load_balancer_types", &body["load_balancer_type"])?["id"],
            "location": location["id"], "algorithm": or(&body["algorithm"], json!({"type": "round_robin"})),
            "public_net": {"enabled": enabled, "ipv4": nothing, "ipv6": nothing}, "private_net": [],
            "services": [], "targets": [], "protection": {"delete": false},
        });
        let mut balancer = self.create(KIND, body, fields)?;
        if !body["network"].is_null() {
            balancer["private_net"] = json!([self.new_link(&balancer, &json!({"network": body["network"]}))?]);
        }
        items(&body["services"]).iter().try_for_each(|given| add_service(&mut balancer, given))?;
        items(&body["targets"]).iter().try_for_each(|given| self.add_target(&mut balancer, given))?;
        self.require_room(&balancer, 403, "resource_limit_exceeded")?;

        // The load balancer gets its addresses only when the action ends.
        balancer["public_net"]["ipv4"]["ip"] = json!(self.next_loopback());
        let addresses = json!({"public_net": balancer["public_net"], "private_net": balancer["private_net"]});
        self.patch(KIND, id(&balancer), &json!({"services": balancer["services"], "targets": balancer["targets"]}));
        let action = self.begin(Job::new("create_load_balancer", KIND, &balancer, addresses).or_else(Value::Null));
        Ok(json!({"load_balancer": self.shown(KIND, &balancer["id"]), "action": action}))
    }

    pub fn derive_balancer(&self, balancer: &Value) -> Value {
        let health = |server: u64| -> Value {
            let of = |service: &Value| {
                let known = self.health.get(&(id(balancer), number(&service["listen_port"]), server));
                let status = known.map_or("unknown", |healthy| if *healthy { "healthy" } else { "unhealthy" });
                json!({"listen_port": service["listen_port"], "status": status})
            };
            items(&balancer["services"]).iter().map(of).collect()
        };
        let target = |target: &Value| {
            let one = |id: u64| {
                json!({
                    "type": "server", "server": {"id": id}, "use_private_ip": target["use_private_ip"],
                    "health_status": health(id),
                })
            };
            if target["type"] == "server" {
                return one(id(&target["server"]));
            }
            let servers = self.ids("servers", |server| Self::reaches(balancer, target, server));
            merged(target.clone(), &json!({"targets": servers.into_iter().map(one).collect::<Value>()}))
        };
        json!({
            "load_balancer_type": self.shown("load_balancer_types", &balancer["load_balancer_type"]),
            "location": self.shown("locations", &balancer["location"]),
            "targets": items(&balancer["targets"]).iter().map(target).collect::<Value>(),
            "included_traffic": 20_u64 << 40, "ingoing_traffic": 0, "outgoing_traffic": 0,
        })
    }

    pub fn balancer_action(&mut self, balancer: &Value, verb: &str, body: &Value) -> Outcome {
        let mut new = balancer.clone();
        let services = items(&balancer["services"]);
        let index = services.iter().position(|service| service["listen_port"] == body["listen_port"]);
        let index = index.ok_or_else(|| invalid("no service listens on that port"));
        match verb {
            "add_service" => add_service(&mut new, body)?,
            "update_service" => {
                let index = index?;
                new["services"][index] = service(&merged(services[index].clone(), body))?;
            }
            "delete_service" => drop(new["services"].as_array_mut().unwrap().remove(index?)),
            "add_target" => self.add_target(&mut new, body)?,
            "remove_target" => {
                let gone = labels::entry(body)?;
                let targets = new["targets"].as_array_mut().unwrap();
                let found = targets.extract_if(.., |old| is_same_entry(old, &gone)).count() > 0;
                require(found, 404, "not_found", "the balancer has no such target")?;
            }
            "attach_to_network" => {
                let is_loose = items(&balancer["private_net"]).is_empty();
                require(is_loose, 422, "load_balancer_already_attached", "the balancer is in a network already")?;
                new["private_net"] = json!([self.new_link(balancer, body)?]);
            }
            "change_algorithm" => new["algorithm"] = json!({"type": body["type"]}),
            "change_type" => {
                new["load_balancer_type"] =
                    self.named("load_balancer_types", &body["load_balancer_type"])?["id"].take();
                self.require_room(&new, 422, "invalid_load_balancer_type")?;
            }
            _ => return Err(unmodelled("this action")),
        }
        if verb.starts_with("add_") {
            self.require_room(&new, 403, "resource_limit_exceeded")?;
        }
        let changes = new.as_object().unwrap().clone().into_iter().filter(|(key, value)| balancer[key] != *value);
        self.act(
            if verb == "change_type" { "change_load_balancer_type" } else { verb },
            KIND,
            balancer,
            changes.collect(),
        )
    }
}
