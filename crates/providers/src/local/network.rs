//! Manages the machines' subnet.
//!
//! Its bridge and its gateway, `.1`, are in their own network namespace, where the host's firewall cannot affect
//! traffic between nodes. The host joins the subnet as `.2`. The gateway has a default route only while the cluster is
//! online, so no setting on the host can let an offline cluster's traffic out.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use kubestead_spec::{Cidr, ClusterId, Diagnostic};
use kubestead_sys::{files, process};

use super::nat::Nat;
use super::routes::{ip_json, routed, uplinks};
use crate::paths::make_private_folder;

const FIRST_MACHINE: u32 = 11;
pub(super) const MAX_MACHINES: usize = 240;
const ETHERNET_MTU: u64 = 1500;
/// `statfs` gives this type for a mounted namespace.
const NSFS: u64 = 0x6e73_6673;

#[derive(Debug, Clone)]
pub struct Network {
    /// The cluster's folder below `/run`.
    pub(super) run: PathBuf,
    subnet: Cidr,
    /// The name of the host's link to the bridge.
    link: String,
}

pub(super) fn free_subnet(taken: &[Cidr]) -> Result<Cidr> {
    let pools =
        [Cidr::around([10, 213, 0, 0], 16), Cidr::around([172, 29, 0, 0], 16), Cidr::around([192, 168, 192, 0], 18)];
    let free = pools
        .into_iter()
        .flat_map(|pool| pool.subnets(24))
        .find(|subnet| !taken.iter().any(|range| range.overlaps(*subnet)));
    free.with_context(|| {
        let pools = pools.map(|pool| pool.to_string()).join(", ");
        Diagnostic::new(
            format!("no /24 is free in {pools}"),
            "destroy another local cluster, or disconnect the VPN that routes these ranges",
        )
    })
}

async fn batch(namespace: Option<String>, commands: &str) -> Result<()> {
    let mut command = match namespace {
        Some(path) => process::command("nsenter", [format!("--net={path}").as_str(), "ip", "-batch", "-"]),
        None => process::command("ip", ["-batch", "-"]),
    };
    command.env("PATH", kubestead_spec::layout::SYSTEM_PATH);
    process::finish(&mut command, commands.as_bytes(), process::QUICK).await.map(drop)
}

/// Whether the network namespace of a process has a link.
pub(super) fn has_link(process: &str, link: &str) -> bool {
    let links = std::fs::read_to_string(format!("/proc/{process}/net/dev")).unwrap_or_default();
    links.lines().any(|line| line.trim_start().split(':').next() == Some(link))
}

impl Network {
    pub fn new(run: PathBuf, id: ClusterId, subnet: Cidr) -> Self {
        Self { run, subnet, link: format!("ks-{}", id.short()) }
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> + use<> {
        let subnet = self.subnet;
        (FIRST_MACHINE..).take(MAX_MACHINES).map(move |offset| subnet.nth(offset))
    }

    fn switch(&self) -> String {
        self.run.join("switch").display().to_string()
    }

    fn has_switch(&self) -> bool {
        rustix::fs::statfs(self.switch()).is_ok_and(|found| u64::try_from(found.f_type) == Ok(NSFS))
    }

    /// Returns the path of a marker file. The markers `up` and `online` are written last, so that a half-configured
    /// network is not mistaken for a complete one.
    fn mark(&self, name: &str) -> PathBuf {
        self.run.join(name)
    }

    pub(super) fn is_up(&self) -> bool {
        self.mark("up").exists() && self.has_switch() && has_link("self", &self.link)
    }

    fn nat(&self) -> Nat {
        Nat::new(&self.link, self.subnet, self.run.with_file_name("forwarding"))
    }

    pub(super) async fn is_online(&self) -> bool {
        self.mark("online").exists() && self.nat().is_loaded().await
    }

    pub async fn bring_up(&self) -> Result<()> {
        if self.is_up() {
            return Ok(());
        }
        let subnet = self.subnet;
        let link = &self.link;
        let switch = self.switch();
        if let Some((range, by)) = routed().await?.into_iter().find(|(range, by)| range.overlaps(subnet) && by != link)
        {
            bail!(Diagnostic::new(
                format!("the cluster's subnet {subnet} overlaps {range}, which this machine now routes by {by}"),
                "take that route away while the cluster runs"
            ));
        }
        make_private_folder(&self.run)?;
        if !self.has_switch() {
            std::fs::write(&switch, "")?;
            let settings = "cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 0 | tee conf/all/send_redirects conf/default/send_redirects";
            process::run("unshare", [format!("--net={switch}").as_str(), "sh", "-ec", settings]).await?;
        }
        if batch(Some(self.switch()), "link show br0").await.is_err() {
            batch(Some(self.switch()), "link add br0 address 02:6c:00:00:00:01 type bridge").await?;
        }
        self.remove_link().await?;
        batch(
            None,
            &format!(
                "link add {link} type veth peer host netns {switch}\naddress add {}/24 dev {link}\nlink set {link} up",
                subnet.nth(2)
            ),
        )
        .await?;
        batch(
            Some(switch),
            &format!("address replace {}/24 dev br0\nlink set br0 up\nlink set host master br0 up", subnet.nth(1)),
        )
        .await?;
        Ok(std::fs::write(self.mark("up"), "")?)
    }

    pub async fn set_online(&self, online: bool) -> Result<()> {
        let route = format!("route replace default via {}", self.subnet.nth(2));
        if online {
            std::fs::write(self.mark("nat"), "")?;
            self.nat().load().await?;
            batch(Some(self.switch()), &route).await?;
            return Ok(std::fs::write(self.mark("online"), "")?);
        }
        if self.mark("nat").exists() {
            if self.has_switch() {
                batch(Some(self.switch()), &format!("{route}\nroute delete default")).await?;
            }
            self.nat().unload().await?;
        }
        ["online", "nat"].into_iter().try_for_each(|mark| files::remove(&self.mark(mark)))
    }

    async fn remove_link(&self) -> Result<()> {
        let removed = if has_link("self", &self.link) {
            batch(None, &format!("link delete {}", self.link)).await
        } else {
            Ok(())
        };
        removed.or_else(|error| if has_link("self", &self.link) { Err(error) } else { Ok(()) })
    }

    pub async fn take_down(&self) -> Result<()> {
        self.set_online(false).await?;
        self.remove_link().await?;
        if self.has_switch() {
            rustix::mount::unmount(self.switch(), rustix::mount::UnmountFlags::DETACH)?;
        }
        files::remove(&self.run)
    }

    /// Returns the MTU for a machine. In an online cluster, its packets must fit the host's uplinks.
    async fn mtu(&self) -> Result<u64> {
        if !self.mark("online").exists() {
            return Ok(ETHERNET_MTU);
        }
        let uplinks = uplinks().await?;
        let links = ip_json(&["link", "show"]).await?;
        let uplinks = links.iter().filter(|link| uplinks.iter().any(|name| link["ifname"] == **name));
        Ok(uplinks.filter_map(|link| link["mtu"].as_u64()).fold(ETHERNET_MTU, u64::min))
    }

    /// Gives the network namespace of a process an `eth0` on the bridge.
    pub async fn attach(&self, pid: u32, address: Ipv4Addr) -> Result<()> {
        let mtu = self.mtu().await?;
        let [a, b, c, d] = address.octets();
        // The MAC address is the same after every start, so the neighbours' ARP caches stay valid.
        let peer = format!("eth0 address 02:6c:{a:02x}:{b:02x}:{c:02x}:{d:02x} mtu {mtu} netns {pid}");
        batch(Some(self.switch()), &format!("link add port{d} master br0 up type veth peer {peer}")).await?;
        let inside = format!(
            "address add {address}/24 dev eth0\nlink set lo up\nlink set eth0 up\nroute add default via {}",
            self.subnet.nth(1)
        );
        let namespace = format!("/proc/{pid}/ns/net");
        // A new network namespace inherits `ip_forward` from the host, and its node would then take itself for a
        // router.
        process::run("nsenter", [&format!("--net={namespace}"), "sh", "-c", "echo 0 >/proc/sys/net/ipv4/ip_forward"])
            .await?;
        batch(Some(namespace), &inside).await
    }

    /// Deletes a machine's link to the bridge, if it has one.
    pub(super) async fn detach(&self, address: Ipv4Addr) {
        // The error is ignored. The command fails if the link is already gone, and the link is deleted with its machine
        // in any case.
        let _ = batch(Some(self.switch()), &format!("link delete port{}", address.octets()[3])).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_avoids_routes_other_clusters_and_the_clusters_own_ranges() {
        let free = |taken: &[&str]| free_subnet(&taken.iter().map(|range| range.parse().unwrap()).collect::<Vec<_>>());
        assert_eq!(free(&["10.213.0.0/24", "10.213.1.7/32"]).unwrap().to_string(), "10.213.2.0/24");
        assert_eq!(free(&["10.0.0.0/8"]).unwrap().to_string(), "172.29.0.0/24");
        assert!(
            free(&["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"])
                .unwrap_err()
                .to_string()
                .contains("no /24 is free")
        );
    }
}
