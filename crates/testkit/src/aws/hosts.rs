//! Runs test hosts for moto's instances, with their volumes, their security group and the load balancer's listeners.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, thread};

use base64::prelude::*;
use ipnet::Ipv4Net;
use kubestead_cloud::aws::Element;

use super::proxy::{Call, Proxy};
use crate::machines::{Admit, Machines, lock};

const ELB: &str = "elasticloadbalancing";

/// The private address and the port of each target.
type Targets = Mutex<Vec<(Ipv4Addr, u16)>>;

pub struct Hosts {
    machines: Arc<Machines>,
    /// The public address and security group of each instance, keyed by its ID, which is also its machine's name.
    public: BTreeMap<String, (Ipv4Addr, String)>,
    /// The address on which the load balancer listens.
    pub balancer: Ipv4Addr,
    listeners: BTreeMap<u16, Listener>,
}

struct Listener {
    socket: TcpListener,
    targets: Arc<Targets>,
}

fn pump(mut from: &TcpStream, mut to: &TcpStream) {
    _ = io::copy(&mut from, &mut to);
    _ = to.shutdown(Shutdown::Write);
}

impl Listener {
    /// Opens a listener that forwards each connection to the first target that accepts it. There are no health checks.
    fn open(address: Ipv4Addr, port: u16, machines: Weak<Machines>) -> Self {
        let socket = TcpListener::bind((address, port)).unwrap();
        let targets = Arc::<Targets>::default();
        let own = socket.try_clone().unwrap();
        let known = targets.clone();
        thread::spawn(move || {
            for client in own.incoming().map_while(Result::ok) {
                let connect = |(address, port)| machines.upgrade()?.connect(address, port, Duration::from_secs(1)).ok();
                let targets = lock(&known).clone();
                let Some(target) = targets.into_iter().find_map(connect) else { continue };
                thread::spawn(move || {
                    thread::scope(|scope| {
                        scope.spawn(|| pump(&client, &target));
                        pump(&target, &client);
                    })
                });
            }
        });
        Self { socket, targets }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

impl Hosts {
    pub fn new() -> Self {
        let [a, b] = kubestead_pki::random();
        let (public, listeners) = Default::default();
        Self { machines: Arc::new(Machines::up()), public, balancer: Ipv4Addr::new(127, a.max(1), b, 1), listeners }
    }

    pub fn address(&self, instance: &str) -> Option<Ipv4Addr> {
        self.public.get(instance).map(|(address, _)| *address)
    }

    /// Boots the host of an instance. The hosts share one link, so each gets its VPC's prefix length and not its
    /// subnet's.
    fn boot(&mut self, proxy: &Proxy, call: &Call, instance: &Element) {
        let query = Call::new("ec2", "DescribeVpcs", &[("VpcId.1", instance.get("vpcId"))]);
        let range: Ipv4Net = proxy.query_moto(call, query, "vpcSet/item/cidrBlock")[0].text.parse().unwrap();
        let private = Ipv4Net::new(instance.get("privateIpAddress").parse().unwrap(), range.prefix_len()).unwrap();
        let user_data = String::from_utf8(BASE64_STANDARD.decode(call.get("UserData")).unwrap()).unwrap();
        let id = instance.get("instanceId");
        let group = call.get("NetworkInterface.1.SecurityGroupId.1").into();
        self.public.insert(id.into(), (self.machines.create(id, &user_data, Some(private)), group));
    }

    /// Applies the security groups to the hosts. Only rules with IP ranges count, because only public addresses are
    /// filtered.
    fn filter(&self, proxy: &Proxy, call: &Call) {
        for (id, (_, group)) in &self.public {
            let mut admitted = Vec::new();
            let query = Call::new("ec2", "DescribeSecurityGroups", &[("GroupId.1", group)]);
            for rule in proxy.query_moto(call, query, "securityGroupInfo/item/ipPermissions/item") {
                let protocol = if rule.get("ipProtocol") == "udp" { 17 } else { 6 };
                let port = |end| rule.get(end).parse().unwrap();
                let admit = |from: &str| Admit {
                    from: from.parse().unwrap(),
                    protocol,
                    ports: Some(port("fromPort")..=port("toPort")),
                };
                admitted.extend(rule.texts("ipRanges/item/cidrIp").into_iter().map(admit));
            }
            assert!(!admitted.is_empty(), "{group} lets nobody in");
            self.machines.set_filter(id, Some(admitted));
        }
    }

    fn balance(&mut self, proxy: &Proxy, call: &Call) {
        let list = |action: &str, fields: &[(&str, &str)], path| {
            proxy.query_moto(call, Call::new(ELB, action, fields), &format!("{action}Result/{path}/member"))
        };
        let mut old = std::mem::take(&mut self.listeners);
        for balancer in list("DescribeLoadBalancers", &[], "LoadBalancers") {
            let listeners =
                list("DescribeListeners", &[("LoadBalancerArn", balancer.get("LoadBalancerArn"))], "Listeners");
            for entry in listeners.iter().filter(|entry| entry.get("Protocol") == "TCP") {
                let port = entry.get("Port").parse().unwrap();
                let group = entry.search("TargetGroupArn").unwrap();
                let open = || Listener::open(self.balancer, port, Arc::downgrade(&self.machines));
                let listener = old.remove(&port).unwrap_or_else(open);
                let destination = list("DescribeTargetGroups", &[("TargetGroupArns.member.1", group)], "TargetGroups")
                    [0]
                .get("Port")
                .parse()
                .unwrap();
                let targets = list("DescribeTargetHealth", &[("TargetGroupArn", group)], "TargetHealthDescriptions");
                let private = |target: &Element| {
                    proxy.instance(call, target.get("Target/Id")).get("privateIpAddress").parse().ok()
                };
                *lock(&listener.targets) =
                    targets.iter().filter_map(private).map(|address| (address, destination)).collect();
                self.listeners.insert(port, listener);
            }
        }
    }

    /// Applies to the hosts the change that moto has just made to its records.
    pub fn follow(&mut self, proxy: &Proxy, call: &Call, answer: &Element) {
        let instance = call.get("InstanceId.1");
        let volume = answer.search("volumeId").unwrap_or(call.get("VolumeId"));
        match call.action.as_str() {
            "RunInstances" => self.boot(proxy, call, answer.all("instancesSet/item")[0]),
            "StartInstances" => self.machines.power_on(instance),
            "StopInstances" if call.get("Force") == "true" => self.machines.power_off(instance),
            "StopInstances" => self.machines.shut_down(instance),
            "TerminateInstances" => {
                self.machines.delete(instance);
                self.public.remove(instance);
            }
            "CreateVolume" | "ModifyVolume" => {
                self.machines.size_volume(volume, call.get("Size").parse::<u64>().unwrap() << 30)
            }
            "AttachVolume" => {
                let path = format!("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{}", volume.replace('-', ""));
                self.machines.attach_volume(volume, call.get("InstanceId"), &path);
            }
            "DetachVolume" => self.machines.detach_volume(volume),
            "DeleteVolume" => self.machines.delete_volume(volume),
            _ => {}
        }
        if call.action == "RunInstances" || call.action.ends_with("Ingress") {
            self.filter(proxy, call);
        }
        if call.is_change() && (call.service == ELB || call.action == "TerminateInstances") {
            self.balance(proxy, call);
        }
    }
}
