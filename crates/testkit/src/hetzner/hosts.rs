//! Makes test hosts, loop devices and listening sockets match the project.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use ipnet::Ipv4Net;
use serde_json::Value;

use super::cloud::Cloud;
use super::forward::Service;
use super::networks::range;
use super::project::{Project, id, items, number, text};
use crate::machines::{Machines, Seed, lock};

pub struct Hosts {
    pub machines: Machines,
    reserved: AtomicUsize,
    made: Mutex<Made>,
}

#[derive(Default)]
struct Made {
    machines: BTreeMap<String, Host>,
    /// The machine to which each volume is attached.
    volumes: BTreeMap<String, Option<String>>,
    formatted: BTreeSet<String>,
    /// The running services, keyed by load balancer and listening port.
    services: BTreeMap<(u64, u64), Service>,
}

#[derive(Default)]
struct Host {
    on: bool,
    private: Vec<Ipv4Net>,
}

fn private_addresses(project: &Project, server: &Value) -> Vec<Ipv4Net> {
    let address = |link: &Value| {
        let network = range(&project.find("networks", &link["network"])?["ip_range"]).ok()?;
        Ipv4Net::new(text(&link["ip"]).parse().ok()?, network.prefix_len()).ok()
    };
    items(&server["private_net"]).iter().filter_map(address).collect()
}

impl Hosts {
    pub fn up() -> Self {
        Self { machines: Machines::up(), reserved: AtomicUsize::new(0), made: Mutex::default() }
    }

    /// Reserves a machine, and returns its name and address. It has a name of its own because a server can be renamed.
    pub fn reserve(&self) -> (String, Ipv4Addr) {
        let name = self.reserved.fetch_add(1, Ordering::Relaxed).to_string();
        let address = self.machines.reserve(&name);
        (name, address)
    }

    pub fn converge(&self, cloud: &Arc<Cloud>) {
        let mut made = lock(&self.made);
        let project = cloud.project().clone();
        self.converge_servers(&project, &mut made);
        self.converge_volumes(&project, &mut made);

        let public = project.all("load_balancers").filter(|balancer| balancer["public_net"]["enabled"] == true);
        let mut wanted = BTreeMap::new();
        for balancer in public {
            let Ok(address) = text(&balancer["public_net"]["ipv4"]["ip"]).parse::<Ipv4Addr>() else { continue };
            let services = items(&balancer["services"]).iter();
            wanted.extend(services.map(|service| ((id(balancer), number(&service["listen_port"])), address)));
        }
        made.services.retain(|key, _| wanted.contains_key(key));
        for ((balancer, port), address) in wanted {
            made.services.entry((balancer, port)).or_insert_with(|| Service::start(cloud, balancer, address, port));
        }
    }

    fn converge_servers(&self, project: &Project, made: &mut Made) {
        let is_gone = |name: &String, _: &mut Host| project.all("servers").all(|server| server["_machine"] != *name);
        made.machines.extract_if(.., is_gone).for_each(|(name, _)| self.machines.delete(&name));
        for server in project.all("servers").filter(|server| server["status"] != "deleting") {
            let name = text(&server["_machine"]);
            let host = made.machines.entry(name.into()).or_insert_with(|| {
                let root_keys: Vec<_> = items(&server["_keys"]).iter().map(|key| text(key).trim().to_owned()).collect();
                let hostname = text(&server["name"]);
                let user_data = text(&server["_user_data"]);
                self.machines.seed(name, &Seed { hostname, user_data, root_keys: &root_keys });
                Host::default()
            });
            let private = private_addresses(project, server);
            if host.private != private {
                self.machines.set_private(name, &private);
                host.private = private;
            }
            let has_address = server["public_net"]["ipv4"].is_object();
            self.machines.set_filter(name, if has_address { project.filter_of(server) } else { Some(Vec::new()) });
            let on = server["status"] == "running";
            match (std::mem::replace(&mut host.on, on), on) {
                (false, true) => self.machines.power_on(name),
                (true, false) => self.machines.power_off(name),
                _ => {}
            }
        }
    }

    fn converge_volumes(&self, project: &Project, made: &mut Made) {
        let is_gone = |name: &String, _: &mut _| project.named("volumes", &name.as_str().into()).is_err();
        made.volumes.extract_if(.., is_gone).for_each(|(name, _)| self.machines.delete_volume(&name));
        for volume in project.all("volumes") {
            let name = id(volume).to_string();
            let path = text(&volume["linux_device"]);
            self.machines.size_volume(&name, number(&volume["size"]) << 30);
            let machine = project.find("servers", &volume["server"]).map(|server| text(&server["_machine"]).to_owned());
            if made.volumes.insert(name.clone(), machine.clone()).flatten() != machine {
                self.machines.detach_volume(&name);
                machine.iter().for_each(|machine| self.machines.attach_volume(&name, machine, path));
            }
            // The formatting tools are in the hosts, so a volume is formatted when it is first attached to a running
            // host.
            if let Some((format, machine)) = volume["format"].as_str().zip(machine)
                && made.machines[&machine].on
                && made.formatted.insert(name)
            {
                self.machines.on(&machine, &format!("{}; mkfs.{format} -q {path}", crate::machines::FIT)).ok();
            }
        }
    }

    /// Ends the shutdowns in progress, because one may take minutes and the end of a test should not wait for it.
    pub fn cut_shutdowns_short(&self, cloud: &Cloud) {
        let made = lock(&self.made);
        let project = cloud.project().clone();
        let halting = project.all("servers").filter(|server| server["_halting"] == true);
        let names = halting.map(|server| text(&server["_machine"])).filter(|name| made.machines.contains_key(*name));
        names.for_each(|name| self.machines.power_off(name));
    }
}
