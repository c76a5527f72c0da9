//! Private networks, and the addresses in them.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::project::{Outcome, Project, id, invalid, items, or, refusal, require, text, unmodelled, valid};

/// The gateway of every server's public interface.
const RESERVED: Ipv4Addr = Ipv4Addr::new(172, 31, 1, 1);

pub fn range(value: &Value) -> Outcome<Ipv4Net> {
    let range = text(value).parse::<Ipv4Net>().ok().filter(|range| *range == range.trunc());
    range.ok_or_else(|| invalid(format!("{value} is not an IPv4 range")))
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

fn gateway(network: Ipv4Net) -> Ipv4Addr {
    network.hosts().next().unwrap()
}

/// Returns whether a range overlaps no subnet and no route. A default route conflicts only with another default route.
fn is_free(network: &Value, wanted: Ipv4Net) -> bool {
    let subnets = items(&network["subnets"]).iter().map(|subnet| &subnet["ip_range"]);
    let taken = subnets.chain(items(&network["routes"]).iter().map(|route| &route["destination"])).flat_map(range);
    !taken.into_iter().any(|taken| overlap(taken, wanted) && (taken.prefix_len() == 0) == (wanted.prefix_len() == 0))
}

fn route(network: &Value, given: &Value) -> Outcome {
    let whole = range(&network["ip_range"])?;
    let via = text(&given["gateway"]).parse::<Ipv4Addr>();
    valid(is_free(network, range(&given["destination"])?), "the destination overlaps a subnet or a route")?;
    let usable = via.is_ok_and(|via| whole.contains(&via) && via != gateway(whole) && via != RESERVED);
    valid(usable, "the gateway is not a usable address of the network")?;
    require(items(&network["routes"]).len() < 100, 403, "resource_limit_exceeded", "the limit is 100 routes")?;
    Ok(json!({"destination": given["destination"], "gateway": given["gateway"]}))
}

/// Returns the entry for a network in the `private_net` of a server or a load balancer.
pub fn link<'a>(member: &'a Value, network: &Value) -> Option<&'a Value> {
    items(&member["private_net"]).iter().find(|link| link["network"] == *network)
}

impl Project {
    fn subnet(&self, network: &Value, given: &Value) -> Outcome {
        let whole = range(&network["ip_range"])?;
        let zone = &given["network_zone"];
        let wanted = match &given["ip_range"] {
            Value::Null => {
                whole.subnets(24).unwrap().find(|it| is_free(network, *it)).ok_or_else(|| invalid("no /24 is free"))?
            }
            wanted => range(wanted)?,
        };
        valid(whole.contains(&wanted) && wanted.prefix_len() <= 30, "a subnet is a /30 or more, within its network")?;
        valid(is_free(network, wanted), "the subnet overlaps another, or a route")?;
        valid(self.all("locations").any(|location| location["network_zone"] == *zone), "no such network zone")?;
        valid(items(&network["subnets"]).iter().all(|it| it["network_zone"] == *zone), "a network is in one zone")?;
        Ok(json!({
            "type": given["type"], "ip_range": wanted, "network_zone": zone, "gateway": gateway(whole),
            "vswitch_id": null,
        }))
    }

    pub fn create_network(&mut self, body: &Value) -> Outcome {
        let whole = range(&body["ip_range"])?;
        let is_private = whole.network().is_private() && whole.broadcast().is_private();
        valid(is_private && whole.prefix_len() <= 24, "a network is a private range of /24 or more")?;
        let mut fields = json!({
            "ip_range": whole, "subnets": [], "routes": [], "protection": {"delete": false},
            "expose_routes_to_vswitch": or(&body["expose_routes_to_vswitch"], false),
        });
        for given in items(&body["subnets"]) {
            let subnet = self.subnet(&fields, given)?;
            fields["subnets"].as_array_mut().unwrap().push(subnet);
        }
        for given in items(&body["routes"]) {
            let route = route(&fields, given)?;
            fields["routes"].as_array_mut().unwrap().push(route);
        }
        let network = self.create("networks", body, fields)?;
        Ok(json!({"network": self.show("networks", &network)}))
    }

    pub fn members(&self, kind: &str, network: &Value) -> Vec<u64> {
        self.ids(kind, |member| link(member, &network["id"]).is_some())
    }

    pub fn derive_network(&self, network: &Value) -> Value {
        json!({"servers": self.members("servers", network), "load_balancers": self.members("load_balancers", network)})
    }

    /// Returns the addresses that are in use in a network, including those that running actions will assign.
    fn addresses_in_use(&self, network: &Value) -> Vec<Ipv4Addr> {
        let future = self.future();
        let members = [self, &future].into_iter().flat_map(|at| at.all("servers").chain(at.all("load_balancers")));
        members.filter_map(|member| text(&link(member, &network["id"])?["ip"]).parse().ok()).collect()
    }

    pub fn network_action(&mut self, network: &Value, verb: &str, body: &Value) -> Outcome {
        let without = |list: &str, key: &str| {
            let kept: Vec<_> = items(&network[list]).iter().filter(|entry| entry[key] != body[key]).collect();
            require(kept.len() < items(&network[list]).len(), 404, "not_found", "the network has no such entry")?;
            Ok(json!({list: kept}))
        };
        let changes = match verb {
            "add_subnet" => json!({"+subnets": self.subnet(network, body)?}),
            "add_route" => json!({"+routes": route(network, body)?}),
            "delete_route" => without("routes", "destination")?,
            "delete_subnet" => {
                let subnet = range(&body["ip_range"])?;
                let is_empty = !self.addresses_in_use(network).iter().any(|address| subnet.contains(address));
                require(is_empty, 422, "service_error", "the subnet has attached resources")?;
                without("subnets", "ip_range")?
            }
            _ => return Err(unmodelled("this action")),
        };
        self.act(verb, "networks", network, changes)
    }

    /// Returns a new entry for a member's `private_net`, as the body of `attach_to_network` asks for it.
    pub fn new_link(&self, member: &Value, body: &Value) -> Outcome {
        let network = self.get("networks", &body["network"])?;
        self.require_idle("networks", &network)?;
        let whole = range(&network["ip_range"])?;
        let taken = self.addresses_in_use(&network);
        let subnets = items(&network["subnets"]).iter().filter(|subnet| {
            subnet["network_zone"] == *self.zone_of(member)
                && subnet["type"] != "vswitch"
                && (body["ip_range"].is_null() || body["ip_range"] == subnet["ip_range"])
        });
        let subnets: Vec<_> = subnets.flat_map(|subnet| range(&subnet["ip_range"])).collect();
        let mut free = subnets.iter().flat_map(Ipv4Net::hosts);
        let is_unused = |address: &Ipv4Addr| ![gateway(whole), RESERVED].contains(address) && !taken.contains(address);
        let address = match text(&body["ip"]).parse::<Ipv4Addr>() {
            Ok(wanted) if !subnets.is_empty() => (free.find(|address| *address == wanted).filter(is_unused))
                .ok_or_else(|| refusal(422, "ip_not_available", "the address is not available"))?,
            Err(_) if !body["ip"].is_null() => return Err(invalid("the address is malformed")),
            _ => (free.find(is_unused))
                .ok_or_else(|| refusal(422, "no_subnet_available", "no subnet in this zone has a free address"))?,
        };
        Ok(json!({"network": id(&network), "ip": address}))
    }

    pub fn new_server_link(&self, server: &Value, body: &Value) -> Outcome {
        if !items(&body["alias_ips"]).is_empty() {
            return Err(unmodelled("alias addresses"));
        }
        let future = self.future();
        let wanted = range(&self.get("networks", &body["network"])?["ip_range"])?;
        for old in items(&future.get("servers", &server["id"])?["private_net"]) {
            require(old["network"] != body["network"], 422, "server_already_attached", "it is attached already")?;
            let other = range(&self.get("networks", &old["network"])?["ip_range"])?;
            require(!overlap(wanted, other), 422, "networks_overlap", "it is in a network that overlaps this one")?;
        }
        let mut link = self.new_link(server, body)?;
        let [.., a, b, c] = id(server).to_be_bytes();
        link["alias_ips"] = json!([]);
        link["mac_address"] = format!("86:00:00:{a:02x}:{b:02x}:{c:02x}").into();
        Ok(link)
    }
}
