//! DNS zones and their sets of records.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use super::actions::Job;
use super::labels::is_hostname;
use super::project::{Outcome, Project, items, or, refusal, require, text, unmodelled, valid};

const NAME_SERVERS: [&str; 3] = ["a.ns.invalid.", "b.ns.invalid.", "c.ns.invalid."];

/// Returns whether a value is valid in a TXT record: one or more quoted strings of at most 255 bytes each.
fn is_txt(value: &str) -> bool {
    let plain = value.replace("\\\\", "_").replace("\\\"", "_");
    let parts: Vec<_> = plain.split('"').collect();
    let fits = |(index, part): (usize, &&str)| if index % 2 == 0 { part.trim().is_empty() } else { part.len() <= 255 };
    parts.len() >= 3 && parts.len() % 2 == 1 && parts.iter().enumerate().all(fits)
}

/// Validates records and reorders them, because a client must not count on getting them back in the order it sent.
fn records(kind: &Value, given: &[Value]) -> Outcome {
    let is_value = |record: &Value| match (text(kind), text(&record["value"])) {
        ("A", value) => value.parse::<Ipv4Addr>().is_ok(),
        ("AAAA", value) => value.parse::<Ipv6Addr>().is_ok(),
        ("TXT", value) => is_txt(value),
        (_, value) => !value.is_empty(),
    };
    valid(given.iter().all(is_value), "a value does not suit the type of record")?;
    valid((1..=if kind == "CNAME" { 1 } else { 50 }).contains(&given.len()), "too few or too many records")?;
    let mut records: Vec<_> =
        given.iter().map(|it| json!({"value": it["value"], "comment": text(&it["comment"])})).collect();
    records.sort_by(|a, b| text(&b["value"]).cmp(text(&a["value"])));
    valid(records.windows(2).all(|pair| pair[0]["value"] != pair[1]["value"]), "a value is there twice")?;
    Ok(records.into())
}

fn ttl(value: &Value) -> Outcome {
    valid(value.is_null() || value.as_u64() >= Some(60), "a TTL is at least 60").map(|()| value.clone())
}

impl Project {
    pub fn zone(&self, word: &str) -> Outcome {
        self.named("zones", &word.into()).map_err(|missing| refusal(404, "not_found", missing.message))
    }

    pub fn rrset(&self, zone: &str, name: &str, kind: &str) -> Outcome {
        let zone = self.zone(zone)?;
        let found = self.all("rrsets").find(|it| it["zone"] == zone["id"] && it["name"] == name && it["type"] == kind);
        found.cloned().ok_or_else(|| refusal(404, "not_found", format!("no rrset {name}/{kind}")))
    }

    pub fn derive_zone(&self, zone: &Value) -> Value {
        let rrsets = self.all("rrsets").filter(|rrset| rrset["zone"] == zone["id"]);
        json!({"record_count": rrsets.map(|rrset| items(&rrset["records"]).len()).sum::<usize>()})
    }

    pub fn create_zone(&mut self, body: &Value) -> Outcome {
        if body["mode"] != "primary" || !body["zonefile"].is_null() {
            return Err(unmodelled("secondary zones or zone files"));
        }
        let (name, parts) = (text(&body["name"]), text(&body["name"]).split('.').collect::<Vec<_>>());
        let is_domain = matches!(parts[..], [_, _] | [_, "co" | "com" | "org", _]);
        valid(is_domain && is_hostname(name) && name == name.to_lowercase(), "a zone is a domain, and no subdomain")?;
        let servers = json!({
            "assigned": NAME_SERVERS, "delegated": NAME_SERVERS, "delegation_last_check": null,
            "delegation_status": "valid",
        });
        let fields = json!({
            "mode": "primary", "ttl": or(&ttl(&body["ttl"])?, 3600), "status": "ok", "registrar": "other",
            "protection": {"delete": false}, "authoritative_nameservers": servers,
        });
        let zone = self.create("zones", body, fields)?;
        let soa = format!("{} dns.invalid. 1 86400 10800 3600000 3600", NAME_SERVERS[0]);
        let own = [
            json!({"name": "@", "type": "SOA", "records": [{"value": soa}]}),
            json!({"name": "@", "type": "NS", "records": NAME_SERVERS.map(|value| json!({"value": value}))}),
        ];
        own.iter().chain(items(&body["rrsets"])).try_for_each(|rrset| self.new_rrset(name, rrset).map(drop))?;
        let action = self.begin(Job::new("create_zone", "zones", &zone, json!({})).or_else(Value::Null));
        Ok(json!({"zone": self.show("zones", &zone), "action": action}))
    }

    fn new_rrset(&mut self, zone: &str, body: &Value) -> Outcome {
        let zone = self.zone(zone)?;
        let name = text(&body["name"]);
        let kind = &body["type"];
        let plain = name.strip_prefix("*.").unwrap_or(name).replace('_', "x");
        let is_relative = !format!(".{name}").ends_with(&format!(".{}", text(&zone["name"])));
        let fits = matches!(name, "@" | "*") || (is_hostname(&plain) && name == name.to_lowercase() && is_relative);
        valid(fits, "a name is in lower case, and relative to its zone")?;
        let beside = self.all("rrsets").filter(|other| other["zone"] == zone["id"] && other["name"] == name);
        valid(
            beside.into_iter().all(|other| (other["type"] == "CNAME") == (kind == "CNAME")),
            "a CNAME shares its name with nothing",
        )?;
        let fields = json!({
            "zone": zone["id"], "type": kind, "ttl": ttl(&body["ttl"])?,
            "records": records(kind, items(&body["records"]))?, "protection": {"change": false},
        });
        self.create("rrsets", body, fields)
    }

    pub fn create_rrset(&mut self, zone: &str, body: &Value) -> Outcome {
        let rrset = self.new_rrset(zone, body)?;
        let action = self.begin(Job::new("create_rrset", "rrsets", &rrset, json!({})).or_else(Value::Null));
        Ok(json!({"rrset": self.show("rrsets", &rrset), "action": action}))
    }

    /// Creates the record set that an `add_records` request names, when that set does not exist yet.
    pub fn add_first_records(&mut self, zone: &str, body: &Value) -> Outcome {
        let rrset = self.new_rrset(zone, body)?;
        let job = Job::new("add_rrset_records", "rrsets", &rrset, json!({})).or_else(Value::Null);
        Ok(json!({"action": self.begin(job)}))
    }

    pub fn delete_rrset(&mut self, rrset: &Value) -> Outcome {
        valid(rrset["type"] != "SOA", "a zone needs its SOA record")?;
        self.act("delete_rrset", "rrsets", rrset, Value::Null)
    }

    pub fn rrset_action(&mut self, rrset: &Value, verb: &str, body: &Value) -> Outcome {
        require(rrset["protection"]["change"] == false, 423, "protected", "the rrset is protected")?;
        let kind = &rrset["type"];
        let old = items(&rrset["records"]);
        let given = items(&body["records"]);
        let (command, changes) = match verb {
            "change_ttl" => ("change_rrset_ttl", json!({"ttl": ttl(&body["ttl"])?})),
            "set_records" => ("set_rrset_records", json!({"records": records(kind, given)?})),
            "add_records" => {
                let ttl = or(&ttl(&body["ttl"])?, rrset["ttl"].clone());
                valid(rrset["ttl"].is_null() || ttl == rrset["ttl"], "the rrset has another TTL")?;
                records(kind, given)?;
                ("add_rrset_records", json!({"ttl": ttl, "records": records(kind, &[old, given].concat())?}))
            }
            "remove_records" => {
                records(kind, given)?;
                let kept: Vec<_> =
                    old.iter().filter(|it| given.iter().all(|gone| gone["value"] != it["value"])).collect();
                valid(kept.len() + given.len() == old.len(), "the rrset has no such record")?;
                ("remove_rrset_records", if kept.is_empty() { Value::Null } else { json!({"records": kept}) })
            }
            _ => return Err(unmodelled("this action")),
        };
        self.act(command, "rrsets", rrset, changes)
    }
}
