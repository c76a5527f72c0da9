//! Servers and their placement groups.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::actions::Job;
use super::networks::link;
use super::project::{Outcome, Project, id, invalid, items, number, or, require, text, unmodelled, valid};

const USER_DATA: usize = 32 * 1024;

impl Project {
    pub fn create_group(&mut self, body: &Value) -> Outcome {
        valid(body["type"] == "spread", "the type of a placement group is spread")?;
        let group = self.create("placement_groups", body, json!({"type": "spread"}))?;
        Ok(json!({"placement_group": self.show("placement_groups", &group), "action": null}))
    }

    /// Returns the image for a server type. An image's name stands for one image of each architecture.
    fn image_for(&self, server_type: &Value, word: &Value) -> Outcome {
        let image = self.named("images", word)?;
        let fits = |it: &&Value| {
            it["architecture"] == server_type["architecture"] && (it["name"] == *word || it["id"] == image["id"])
        };
        self.all("images").find(fits).cloned().ok_or_else(|| invalid("the image is for another architecture"))
    }

    pub fn create_server(&mut self, body: &Value, host: Option<(String, Ipv4Addr)>) -> Outcome {
        let wanted = &body["public_net"];
        let networks = items(&body["networks"]);
        if wanted["ipv4"].is_u64() || wanted["ipv6"].is_u64() || body["automount"] == true {
            return Err(unmodelled("primary IPs or automount"));
        }
        let server_type = self.named("server_types", &body["server_type"])?;
        let location = self.named("locations", &or(&body["location"], server_type["locations"][0]["name"].clone()))?;
        let image = self.image_for(&server_type, &body["image"])?;
        valid(text(&body["user_data"]).len() <= USER_DATA, "the user data is longer than 32 KiB")?;
        let is_public = wanted["enable_ipv4"] != false || wanted["enable_ipv6"] != false;
        let starts = body["start_after_create"] != false;
        valid(is_public || !networks.is_empty() || !starts, "a server cannot start with no network at all")?;
        let keys = items(&body["ssh_keys"]).iter().map(|key| Ok(self.named("ssh_keys", key)?["public_key"].take()));
        let keys = keys.collect::<Outcome<Vec<_>>>()?;
        if !body["placement_group"].is_null() {
            self.get("placement_groups", &body["placement_group"])?;
        }

        let (machine, address) = host.unwrap_or_else(|| (String::new(), self.next_loopback()));
        let ipv4 = json!({"id": self.next_id(), "ip": address, "blocked": false, "dns_ptr": "server.invalid"});
        // Servers get no IPv6 range, because any range that could be handed out might lead somewhere else.
        let public_net =
            json!({"ipv4": (wanted["enable_ipv4"] != false).then_some(ipv4), "ipv6": null, "floating_ips": []});
        let fields = json!({
            "status": "initializing", "server_type": server_type["id"], "location": location["id"],
            "image": image["id"],
            "primary_disk_size": server_type["disk"], "placement_group": body["placement_group"],
            "public_net": public_net, "private_net": [], "protection": {"delete": false, "rebuild": false},
            "_machine": machine, "_public": is_public, "_user_data": text(&body["user_data"]), "_keys": keys,
        });
        let server = self.create("servers", body, fields)?;
        Self::require_on_sale(&server_type, &location["id"])?;
        for firewall in items(&body["firewalls"]) {
            require(is_public, 422, "private_net_only_server", "a firewall needs a public interface")?;
            let entry = json!({"+applied_to": {"type": "server", "server": {"id": server["id"]}}});
            self.patch("firewalls", id(&self.get("firewalls", &firewall["firewall"])?), &entry);
        }

        let job = |command, changes| Job::new(command, "servers", &server, changes);
        let action = self.begin(job("create_server", json!({"status": "off"})).or_else(Value::Null));
        // The server runs before it is attached to its networks, and a client must cope with that.
        let mut next = Vec::from_iter(starts.then(|| self.begin(job("start_server", json!({"status": "running"})))));
        for network in networks {
            let link = self.new_server_link(&server, &json!({"network": network}))?;
            next.push(self.begin(job("attach_to_network", json!({"+private_net": link}))));
        }
        for volume in items(&body["volumes"]) {
            let volume = self.get("volumes", volume)?;
            self.require_idle("volumes", &volume)?;
            next.push(self.attach_volume(&volume, &server)?);
        }
        let password = keys.is_empty().then_some("standInRootPassword");
        let server = self.show("servers", &server);
        Ok(json!({"server": server, "action": action, "next_actions": next, "root_password": password}))
    }

    pub fn derive_server(&self, server: &Value) -> Value {
        let firewalls = self.firewalls_of(server).map(|firewall| json!({"id": firewall["id"], "status": "applied"}));
        let is_target =
            |balancer: &Value| items(&balancer["targets"]).iter().any(|it| Self::reaches(balancer, it, server));
        json!({
            "server_type": self.shown("server_types", &server["server_type"]),
            "location": self.shown("locations", &server["location"]),
            "image": self.shown("images", &server["image"]),
            "placement_group": self.shown("placement_groups", &server["placement_group"]),
            "public_net": {"firewalls": firewalls.collect::<Value>()},
            "volumes": self.ids("volumes", |volume| volume["server"] == server["id"]),
            "load_balancers": self.ids("load_balancers", is_target),
            "locked": self.is_busy(server), "rescue_enabled": false, "iso": null, "backup_window": null,
            "included_traffic": 20_u64 << 40, "ingoing_traffic": 0, "outgoing_traffic": 0,
        })
    }

    pub fn delete_server(&mut self, server: &Value) -> Outcome {
        self.patch("servers", id(server), &json!({"status": "deleting"}));
        let job = Job::new("delete_server", "servers", server, Value::Null);
        Ok(json!({"action": self.begin(job.or_else(json!({"status": server["status"]})))}))
    }

    /// Records that a server's system has shut down, unless its power was cut meanwhile.
    pub fn halted(&mut self, server: &Value) {
        if self.find("servers", &server["id"]).is_some_and(|it| it["_halting"] == true && it["status"] == "running") {
            self.patch("servers", id(server), &json!({"status": "off", "_halting": false}));
        }
    }

    fn new_type(&self, server: &Value, body: &Value) -> Outcome {
        let old = self.get("server_types", &server["server_type"])?;
        let new = self.named("server_types", &body["server_type"])?;
        let fits = new["architecture"] == old["architecture"]
            && new["deprecated"] == false
            && number(&new["disk"]) >= number(&server["primary_disk_size"]);
        require(fits, 422, "invalid_server_type", "the type is deprecated, or its disk or architecture does not fit")?;
        Self::require_on_sale(&new, &server["location"])?;
        let disk = if body["upgrade_disk"] == true { &new["disk"] } else { &server["primary_disk_size"] };
        Ok(json!({"server_type": new["id"], "primary_disk_size": disk, "status": "running"}))
    }

    pub fn server_action(&mut self, server: &Value, verb: &str, body: &Value) -> Outcome {
        let stopped = || require(server["status"] == "off", 422, "server_not_stopped", "the server must be off");
        let (command, changes) = match verb {
            "poweron" => ("start_server", json!({"status": "running"})),
            "poweroff" => ("stop_server", json!({"status": "off", "_halting": false})),
            "shutdown" => ("shutdown_server", json!({"_halting": server["status"] == "running"})),
            "change_type" => ("change_server_type", stopped().and_then(|()| self.new_type(server, body))?),
            "attach_to_network" => (verb, json!({"+private_net": self.new_server_link(server, body)?})),
            "detach_from_network" => {
                let old = link(server, &body["network"]).ok_or_else(|| invalid("the server is not in that network"))?;
                let kept: Vec<_> = items(&server["private_net"]).iter().filter(|link| *link != old).collect();
                (verb, json!({"private_net": kept}))
            }
            "add_to_placement_group" => {
                stopped()?;
                (verb, json!({"placement_group": self.get("placement_groups", &body["placement_group"])?["id"]}))
            }
            "remove_from_placement_group" => (verb, json!({"placement_group": null})),
            _ => return Err(unmodelled("this action")),
        };
        self.act(command, "servers", server, changes)
    }
}
