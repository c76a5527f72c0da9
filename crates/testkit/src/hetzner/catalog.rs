//! The catalog of what the stand-in sells. The prices are plausible but are not Hetzner's real ones.

use serde_json::{Value, json};

use super::project::{Outcome, Project, id, items, require, text, valid};

const LOCATIONS: [(&str, &str, &str, &str, f64, f64); 4] = [
    ("fsn1", "Falkenstein", "DE", "eu-central", 50.48, 12.37),
    ("nbg1", "Nuremberg", "DE", "eu-central", 49.45, 11.08),
    ("hel1", "Helsinki", "FI", "eu-central", 60.17, 24.94),
    ("ash", "Ashburn, VA", "US", "us-east", 39.05, -77.49),
];
const EUROPE: &[&str] = &["fsn1", "nbg1", "hel1"];
const EVERYWHERE: &[&str] = &["fsn1", "nbg1", "hel1", "ash"];

/// A server type's cores, gigabytes of memory and of disk, price in euros a month, and locations.
type Size = (u32, u32, u32, f64, &'static [&'static str]);
const SERVER_TYPES: [(&str, Size); 9] = [
    ("cx22", (2, 4, 40, 3.79, EUROPE)),
    ("cx23", (2, 4, 40, 3.99, EUROPE)),
    ("cx33", (4, 8, 80, 6.49, EUROPE)),
    ("cx43", (8, 16, 160, 11.99, EUROPE)),
    ("cpx21", (3, 4, 80, 11.99, &["ash"])),
    ("cpx22", (2, 4, 80, 7.99, EUROPE)),
    ("cpx32", (4, 8, 160, 13.99, EUROPE)),
    ("cax11", (2, 4, 40, 4.49, EUROPE)),
    ("ccx13", (2, 8, 80, 15.99, EVERYWHERE)),
];
const RETIRED: &str = "cx22";

/// Each load balancer type has a name, limits on services and on targets, and a price in euros a month.
const BALANCER_TYPES: [(&str, u32, u32, f64); 3] =
    [("lb11", 5, 25, 7.49), ("lb21", 15, 75, 21.49), ("lb31", 30, 150, 42.99)];

fn price(net: f64) -> Value {
    json!({"net": format!("{net:.10}"), "gross": format!("{:.16}", net * 1.19)})
}

fn hourly(monthly: f64) -> Value {
    price((monthly / 624.0 * 1e4).round() / 1e4)
}

fn prices(monthly: f64, places: &[&str]) -> Value {
    let at = |location: &&str| {
        json!({
            "location": location, "price_hourly": hourly(monthly), "price_monthly": price(monthly),
            "included_traffic": 20_u64 << 40, "price_per_tb_traffic": price(1.0),
        })
    };
    places.iter().map(at).collect()
}

impl Project {
    pub fn stock_catalog(&mut self) {
        for (id, (name, city, country, zone, latitude, longitude)) in (1..).zip(LOCATIONS) {
            let location = json!({
                "id": id, "name": name, "description": city, "city": city, "country": country,
                "network_zone": zone, "latitude": latitude, "longitude": longitude,
            });
            self.put("locations", location);
        }
        for (id, (name, (cores, memory, disk, monthly, places))) in (101..).zip(SERVER_TYPES) {
            let retired = name == RETIRED;
            let deprecation = retired
                .then(|| json!({"announced": "2025-10-16T06:00:00Z", "unavailable_after": "2026-01-01T00:00:00Z"}));
            let locations = self.all("locations").filter(|location| places.contains(&text(&location["name"])));
            let offer = |at: &Value| {
                json!({
                    "id": at["id"], "name": at["name"], "deprecation": deprecation, "available": !retired,
                })
            };
            let server_type = json!({
                "id": id, "name": name, "description": name.to_uppercase(), "cores": cores, "memory": memory,
                "disk": disk, "storage_type": "local", "prices": prices(monthly, places),
                "cpu_type": if name.starts_with("ccx") { "dedicated" } else { "shared" },
                "architecture": if name.starts_with("cax") { "arm" } else { "x86" },
                "deprecated": retired, "deprecation": deprecation, "locations": locations.map(offer).collect::<Value>(),
            });
            self.put("server_types", server_type);
        }
        let systems = [("debian", "13"), ("debian", "12"), ("ubuntu", "24.04")];
        for (id, (system, architecture)) in (201..).zip(systems.iter().flat_map(|it| [(it, "x86"), (it, "arm")])) {
            let (flavor, version) = system;
            let image = json!({
                "id": id, "name": format!("{flavor}-{version}"), "description": format!("{flavor} {version}"),
                "os_flavor": flavor, "os_version": version, "architecture": architecture, "type": "system",
                "status": "available", "created": "2025-08-18T06:00:00Z", "disk_size": 5, "image_size": null,
                "bound_to": null, "created_from": null, "deleted": null, "deprecated": null, "labels": {},
                "protection": {"delete": false}, "rapid_deploy": true,
            });
            self.put("images", image);
        }
        for (id, (name, services, targets, monthly)) in (1..).zip(BALANCER_TYPES) {
            let balancer_type = json!({
                "id": id, "name": name, "description": name.to_uppercase(), "deprecated": null,
                "max_services": services, "max_targets": targets, "max_connections": id * 10_000,
                "max_assigned_certificates": services * 2, "prices": prices(monthly, EVERYWHERE),
            });
            self.put("load_balancer_types", balancer_type);
        }
    }

    pub fn pricing(&self) -> Value {
        let of = |kind| self.all(kind).map(|it| json!({"id": it["id"], "name": it["name"], "prices": it["prices"]}));
        let primary = |at| json!({"location": at, "price_hourly": hourly(0.5), "price_monthly": price(0.5)});
        let floating = |at| json!({"location": at, "price_monthly": price(3.0)});
        json!({"pricing": {
            "currency": "EUR", "vat_rate": "19.000000", "server_backup": {"percentage": "20.000000"},
            "server_types": of("server_types").collect::<Value>(),
            "load_balancer_types": of("load_balancer_types").collect::<Value>(),
            "volume": {"price_per_gb_month": price(0.0572)}, "image": {"price_per_gb_month": price(0.0143)},
            "primary_ips": [{"type": "ipv4", "prices": EVERYWHERE.iter().map(primary).collect::<Value>()}],
            "floating_ips": [{"type": "ipv4", "prices": EVERYWHERE.iter().map(floating).collect::<Value>()}],
            "floating_ip": {"price_monthly": price(3.0)},
        }})
    }

    pub fn set_stock(&mut self, name: &str, in_stock: bool, listed: bool) {
        let mut server_type = self.named("server_types", &name.into()).unwrap();
        for location in server_type["locations"].as_array_mut().unwrap() {
            location["available"] = (listed && name != RETIRED).into();
        }
        server_type["_sold_out"] = (!in_stock).into();
        self.put("server_types", server_type);
    }

    pub fn require_on_sale(server_type: &Value, location: &Value) -> Outcome<()> {
        valid(server_type["deprecated"] == false, "the server type is deprecated")?;
        let offered = items(&server_type["locations"]).iter().any(|offer| *location == id(offer));
        valid(offered, "the server type is not offered in this location")?;
        require(server_type["_sold_out"] != true, 412, "resource_unavailable", "the server type is sold out")
    }

    /// Returns the network zone of a server, a volume or a load balancer.
    pub fn zone_of(&self, resource: &Value) -> &Value {
        &self.find("locations", &resource["location"]).unwrap()["network_zone"]
    }
}
