//! Firewalls, and the servers that they apply to.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::actions::Job;
use super::labels::{self, covers, is_same_entry};
use super::project::{Outcome, Project, items, or, refusal, require, text, unmodelled, valid};
use crate::machines::Admit;

fn ports(port: &Value) -> Option<RangeInclusive<u16>> {
    let port = if port == "any" { "1-65535" } else { port.as_str()? };
    let (first, last) = port.split_once('-').unwrap_or((port, port));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|ports| *ports.start() > 0 && !ports.is_empty())
}

fn rule(given: &Value) -> Outcome {
    let sources = items(&given["source_ips"]);
    let destinations = items(&given["destination_ips"]);
    let (used, unused) = if given["direction"] == "in" { (sources, destinations) } else { (destinations, sources) };
    valid((1..=100).contains(&used.len()) && unused.is_empty(), "a rule has 1 to 100 ranges, on its far side only")?;
    let is_range = |range: &Value| text(range).parse::<IpNet>().is_ok_and(|range| range == range.trunc());
    valid(used.iter().all(is_range), "a range is malformed, or has host bits set")?;
    let has_ports = matches!(text(&given["protocol"]), "tcp" | "udp");
    let fits = if has_ports { ports(&given["port"]).is_some() } else { given["port"].is_null() };
    valid(fits, "TCP and UDP need a port or a range of them, and other protocols take none")?;
    Ok(json!({
        "direction": given["direction"], "protocol": given["protocol"], "port": given["port"],
        "source_ips": sources, "destination_ips": destinations, "description": given["description"],
    }))
}

fn rules(given: &Value) -> Outcome {
    let rules = items(given).iter().map(rule).collect::<Outcome<Vec<_>>>()?;
    let effective: usize =
        rules.iter().map(|it| items(&it["source_ips"]).len() + items(&it["destination_ips"]).len()).sum();
    valid(rules.len() <= 50 && effective <= 500, "a firewall has at most 50 rules, and 500 effective ones")?;
    Ok(rules.into())
}

impl Project {
    pub fn firewalls_of<'a>(&'a self, server: &'a Value) -> impl Iterator<Item = &'a Value> {
        let applies = |firewall: &&Value| items(&firewall["applied_to"]).iter().any(|entry| covers(entry, server));
        self.all("firewalls").filter(applies)
    }

    /// Returns the traffic that may reach a server's public address, or `None` if the server has no firewall.
    pub fn filter_of(&self, server: &Value) -> Option<Vec<Admit>> {
        self.firewalls_of(server).next()?;
        let mut admitted = Vec::new();
        for rule in self.firewalls_of(server).flat_map(|firewall| items(&firewall["rules"])) {
            let protocol = match text(&rule["protocol"]) {
                "icmp" => 1,
                "tcp" => 6,
                "udp" => 17,
                "gre" => 47,
                _ => 50,
            };
            let sources = items(&rule["source_ips"]).iter().filter_map(|range| text(range).parse().ok());
            admitted.extend(sources.map(|from| Admit { from, protocol, ports: ports(&rule["port"]) }));
        }
        Some(admitted)
    }

    pub fn derive_firewall(&self, firewall: &Value) -> Value {
        let mut entries = items(&firewall["applied_to"]).to_vec();
        for entry in entries.iter_mut().filter(|entry| entry["type"] == "label_selector") {
            let servers = self.ids("servers", |server| covers(entry, server));
            entry["applied_to_resources"] =
                servers.iter().map(|id| json!({"type": "server", "server": {"id": id}})).collect();
        }
        json!({"applied_to": entries})
    }

    /// Applies a firewall to resources. `twice` is the error code for a resource that already has this firewall.
    fn apply(&mut self, firewall: &Value, given: &Value, twice: &'static str) -> Outcome<Vec<Value>> {
        let mut applied = items(&firewall["applied_to"]).to_vec();
        let mut actions = Vec::new();
        for entry in items(given).iter().map(labels::entry) {
            let entry = entry?;
            require(!applied.iter().any(|old| is_same_entry(old, &entry)), 422, twice, "it is applied already")?;
            if entry["type"] == "server" {
                let missing = || refusal(404, "firewall_resource_not_found", "no such server");
                let server = self.find("servers", &entry["server"]["id"]).ok_or_else(missing)?;
                require(server["_public"] == true, 422, "private_net_only_server", "it has no public interface")?;
            }
            actions.push(self.begin(Job::new("apply_firewall", "firewalls", firewall, json!({"+applied_to": entry}))));
            applied.push(entry);
        }
        Ok(actions)
    }

    pub fn create_firewall(&mut self, body: &Value) -> Outcome {
        let fields = json!({"rules": rules(&or(&body["rules"], json!([])))?, "applied_to": []});
        let firewall = self.create("firewalls", body, fields)?;
        let mut actions = vec![self.begin(Job::new("set_firewall_rules", "firewalls", &firewall, json!({})))];
        actions.extend(self.apply(&firewall, &body["apply_to"], "server_already_added")?);
        Ok(json!({"firewall": self.future().shown("firewalls", &firewall["id"]), "actions": actions}))
    }

    pub fn firewall_action(&mut self, firewall: &Value, verb: &str, body: &Value) -> Outcome {
        let actions = match verb {
            "apply_to_resources" => self.apply(firewall, &body["apply_to"], "firewall_already_applied")?,
            "set_rules" => {
                let changes = json!({"rules": rules(&body["rules"])?});
                vec![self.begin(Job::new("set_firewall_rules", "firewalls", firewall, changes))]
            }
            "remove_from_resources" => {
                let mut applied = items(&firewall["applied_to"]).to_vec();
                let mut actions = Vec::new();
                for entry in items(&body["remove_from"]).iter().map(labels::entry) {
                    let entry = entry?;
                    if applied.extract_if(.., |old| is_same_entry(old, &entry)).count() == 0 {
                        let server = self.find("servers", &entry["server"]["id"]);
                        let selected = server.is_some_and(|server| applied.iter().any(|old| covers(old, server)));
                        require(!selected, 422, "firewall_managed_by_label_selector", "a selector applies it")?;
                        return Err(refusal(404, "firewall_resource_not_found", "it is not applied to that"));
                    }
                    let changes = json!({"applied_to": applied});
                    actions.push(self.begin(Job::new("remove_firewall", "firewalls", firewall, changes)));
                }
                actions
            }
            _ => return Err(unmodelled("this action")),
        };
        Ok(json!({"actions": actions}))
    }
}
