//! The network namespace from which the agent sees the cluster as a pod does.
//!
//! It is wired like a pod, with a veth pair and an address in the node's pod range, so its packets meet the same routes
//! and rules. It needs no image, no runtime and no API. The kernel removes it, with its link, when the agent exits.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use kubestead_spec::Cidr;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::packet_route::link::LinkFlags;
use rtnetlink::packet_route::route::RouteScope;
use rtnetlink::{LinkUnspec, LinkVeth, RouteMessageBuilder};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::Netlink;
use crate::devices::CHECK_POD;
use crate::netlink::{self, route_to};

const INNER_LINK: &str = "eth0";
/// udev gives a new link another hardware address unless it has been set, which would outdate the namespace's ARP entry.
const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0x6b, 0xff, 0xff, 0xff, 0xff];

/// Returns the check pod's address in a node's pod range. It is the range's broadcast address, which no real pod gets.
/// Pods are routed, so it is an ordinary address everywhere but inside the node's own pods.
pub fn address(range: Cidr) -> Ipv4Addr {
    ipnet::Ipv4Net::new_assert(range.nth(0), range.length()).broadcast()
}

pub struct CheckPod {
    /// The runtime of the one thread that is inside the namespace.
    runtime: Handle,
    range: Cidr,
    mtu: u32,
    /// The thread ends when this is dropped.
    _alive: oneshot::Sender<()>,
}

/// Moves this thread into a new network namespace, and runs the tasks that are sent there until `alive` ends.
fn inhabit(started: oneshot::Sender<Result<Handle>>, alive: oneshot::Receiver<()>) {
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        anyhow::Ok(Builder::new_current_thread().enable_all().build()?)
    };
    match enter() {
        Ok(runtime) => {
            let _ = started.send(Ok(runtime.handle().clone()));
            let _ = runtime.block_on(alive);
        }
        Err(error) => drop(started.send(Err(error))),
    }
}

/// Gives a link its address, and a route to the other end of the veth pair.
async fn configure(netlink: &Netlink, name: &str, mtu: u32, own: Ipv4Addr, other: Ipv4Addr) -> Result<u32> {
    let index = netlink.link(name).await.with_context(|| format!("{name} has vanished"))?.header.index;
    netlink.0.link().set(LinkUnspec::new_with_index(index).mtu(mtu).up().build()).execute().await?;
    netlink.0.address().add(index, own.into(), 32).replace().execute().await?;
    let route = route_to(IpAddr::V4(other).into(), index)?.scope(RouteScope::Link).build();
    netlink.0.route().add(route).replace().execute().await?;
    Ok(index)
}

/// Makes the veth pair from inside the namespace, and hands one end to the host.
async fn wire_inside(range: Cidr, mtu: u32) -> Result<()> {
    let netlink = Netlink::open()?;
    let links = netlink.0.link();
    links.add(LinkVeth::new(INNER_LINK, CHECK_POD).build()).execute().await?;
    let outer = netlink.link(CHECK_POD).await.context("the new link has vanished")?.header.index;
    links.set(LinkUnspec::new_with_index(outer).address(HARDWARE_ADDRESS.into()).build()).execute().await?;
    // The process's ID is that of its first thread, which is in the host's namespace.
    links.set(LinkUnspec::new_with_index(outer).setns_by_pid(std::process::id()).build()).execute().await?;
    let gateway = range.nth(1);
    let index = configure(&netlink, INNER_LINK, mtu, address(range), gateway).await?;
    let default = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway).output_interface(index).onlink().build();
    Ok(netlink.0.route().add(default).execute().await?)
}

impl CheckPod {
    /// Makes the namespace of a node with this pod range. `mtu` is the one that new pods get.
    pub async fn make(host: &Netlink, range: Cidr, mtu: u32) -> Result<Self> {
        // The kernel takes a moment to remove the link of an earlier namespace, and may do so at this very time.
        let _ = host.remove_link(CHECK_POD).await;
        let (started, runtime) = oneshot::channel();
        let (alive, ended) = oneshot::channel();
        std::thread::Builder::new().name("check-pod".into()).spawn(move || inhabit(started, ended))?;
        let pod = Self { runtime: runtime.await??, range, mtu, _alive: alive };
        pod.run(wire_inside(range, mtu)).await?;
        configure(host, CHECK_POD, mtu, range.nth(1), address(range)).await?;
        Ok(pod)
    }

    /// Returns whether the namespace is for this range and MTU, and the host still routes to it.
    pub async fn is_wired(&self, host: &Netlink, range: Cidr, mtu: u32) -> Result<bool> {
        let link = host.link(CHECK_POD).await.filter(|link| link.header.flags.contains(LinkFlags::Up));
        let Some(link) = link.filter(|_| (self.range, self.mtu) == (range, mtu)) else { return Ok(false) };
        let own = IpAddr::V4(address(range)).into();
        let routes = host.routes(false).await?;
        let is_routed =
            |route| netlink::destination(route) == Some(own) && netlink::link_of(route) == Some(link.header.index);
        Ok(routes.iter().any(is_routed))
    }

    /// Runs some work inside the namespace, where all the sockets that it opens then belong.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.runtime.spawn(work).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_the_last_of_the_range() {
        assert_eq!(address(Cidr::around([10, 244, 3, 0], 24)), Ipv4Addr::new(10, 244, 3, 255));
        assert_eq!(address(Cidr::around([10, 244, 3, 0], 26)), Ipv4Addr::new(10, 244, 3, 63));
    }
}
