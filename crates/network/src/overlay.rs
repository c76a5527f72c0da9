//! Maintains the VXLAN device, with a neighbour entry and a forwarding entry for each peer.
//!
//! A node's end of the overlay has the first address of its pod range and a hardware address made
//! from that, so nothing has to be learned or announced.
//!
//! For an encrypted peer, the forwarding entry names the WireGuard link as the outgoing link. The routes therefore do
//! not change when encryption is turned on or off, and the kernel keeps the connections that it has masqueraded. If the
//! WireGuard link is gone, the entry leads nowhere.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use kubestead_spec::Cidr;
use kubestead_spec::layout::port;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::{LinkUnspec, LinkVxlan};

use crate::devices::{OVERLAY, WIREGUARD};
use crate::{Netlink, Topology, netlink};

const NETWORK_ID: u32 = 1;

fn hardware_address(range: Cidr) -> Vec<u8> {
    [[0x02, 0x6b].as_slice(), &range.nth(0).octets()].concat()
}

/// Reconciles the device and its entries. Returns the device's index, and whether any entry had to be changed.
pub(crate) async fn keep(
    netlink: &Netlink,
    topology: &Topology,
    mtu: u32,
    changes: &mut Vec<String>,
) -> Result<(u32, bool)> {
    let index = device(netlink, topology, mtu, changes).await.with_context(|| format!("cannot set up {OVERLAY}"))?;
    Ok((index, neighbours(netlink, index, topology).await.context("cannot set the overlay's neighbours")?))
}

fn is_ours(link: &LinkMessage, topology: &Topology) -> bool {
    let local = |info: &LinkInfo| matches!(info, LinkInfo::Data(InfoData::Vxlan(settings)) if settings.contains(&InfoVxlan::Local(topology.address)));
    link.attributes.contains(&LinkAttribute::Address(hardware_address(topology.pods.range)))
        && link
            .attributes
            .iter()
            .any(|attribute| matches!(attribute, LinkAttribute::LinkInfo(infos) if infos.iter().any(local)))
}

async fn device(netlink: &Netlink, topology: &Topology, mtu: u32, changes: &mut Vec<String>) -> Result<u32> {
    let links = netlink.0.link();
    let link = match netlink.link(OVERLAY).await {
        Some(link) if is_ours(&link, topology) => link,
        stale => {
            if let Some(stale) = stale {
                links.del(stale.header.index).execute().await?;
            }
            let vxlan = LinkVxlan::new(OVERLAY, NETWORK_ID).local(topology.address).port(port::VXLAN).learning(false);
            links.add(vxlan.address(hardware_address(topology.pods.range)).mtu(mtu).up().build()).execute().await?;
            changes.push(format!("made the link {OVERLAY}"));
            netlink.link(OVERLAY).await.context("it vanished")?
        }
    };
    let index = link.header.index;
    if netlink::mtu(&link) != Some(mtu) || !link.header.flags.contains(LinkFlags::Up) {
        links.set(LinkUnspec::new_with_index(index).mtu(mtu).up().build()).execute().await?;
        changes.push(format!("brought {OVERLAY} up with MTU {mtu}"));
    }
    for range in topology.ranges(topology.pods.range) {
        let own = range.network();
        if !netlink.holders(own).await?.contains(&index) {
            netlink.0.address().add(index, own, range.max_prefix_len()).replace().execute().await?;
            changes.push(format!("gave {OVERLAY} the address {own}"));
        }
    }
    Ok(index)
}

/// Where a neighbour or a forwarding entry leads.
#[derive(PartialEq)]
struct Destination {
    address: IpAddr,
    /// The link that VXLAN's packets must leave by.
    via: Option<u32>,
}

/// Returns an entry's hardware address, and where it leads.
fn entry(message: &NeighbourMessage) -> Option<(Vec<u8>, Destination)> {
    let mut address = None;
    let mut hardware = None;
    let mut via = None;
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(found)) => address = Some((*found).into()),
            // The kernel adds entries of its own for multicast groups.
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(found))
                if message.header.state == NeighbourState::Permanent =>
            {
                address = Some((*found).into())
            }
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                address = <[u8; 4]>::try_from(bytes.as_slice()).ok().map(IpAddr::from);
            }
            NeighbourAttribute::LinkLayerAddress(found) => hardware = Some(found.clone()),
            NeighbourAttribute::IfIndex(link) => via = Some(*link),
            _ => {}
        }
    }
    Some((hardware?, Destination { address: address?, via }))
}

/// Returns the entries of one family by hardware address. With no tunnel, an encrypted peer gets no forwarding entry.
fn wanted(topology: &Topology, family: AddressFamily, tunnel: Option<u32>) -> BTreeMap<Vec<u8>, Destination> {
    let entry = |(peer, range): &(Ipv4Addr, Cidr)| {
        let destination = match family {
            AddressFamily::Bridge if topology.encrypted.contains(peer) => {
                Destination { address: (*peer).into(), via: Some(tunnel?) }
            }
            AddressFamily::Bridge => Destination { address: (*peer).into(), via: None },
            AddressFamily::Inet6 => {
                Destination { address: topology.pods.range6_of(*range).map(IpNet::from)?.network(), via: None }
            }
            _ => Destination { address: range.nth(0).into(), via: None },
        };
        Some((hardware_address(*range), destination))
    };
    topology.peers.iter().filter_map(entry).collect()
}

async fn neighbours(netlink: &Netlink, index: u32, topology: &Topology) -> Result<bool> {
    let table = netlink.0.neighbours();
    let mut changed = false;
    let tunnel = netlink.link(WIREGUARD).await.map(|link| link.header.index);
    for family in [AddressFamily::Inet, AddressFamily::Bridge]
        .into_iter()
        .chain(topology.pods.cluster6.map(|_| AddressFamily::Inet6))
    {
        let forwarding = family == AddressFamily::Bridge;
        let mut missing = wanted(topology, family, tunnel);
        let found: Vec<NeighbourMessage> = table.get().set_address_family(family).execute().try_collect().await?;
        for mut message in found.into_iter().filter(|message| message.header.ifindex == index) {
            let Some((hardware, destination)) = entry(&message) else { continue };
            match missing.get(&hardware) {
                Some(wanted) if *wanted == destination => drop(missing.remove(&hardware)),
                // The entry is replaced below rather than deleted here, so that no packet is lost.
                Some(_) if forwarding => {}
                _ => {
                    // The kernel refuses a request that names a link which is gone.
                    if destination.via.is_some() {
                        message
                            .attributes
                            .retain(|attribute| matches!(attribute, NeighbourAttribute::LinkLayerAddress(_)));
                    }
                    table.del(message).execute().await?;
                    changed = true;
                }
            }
        }
        for (hardware, Destination { address, via }) in missing {
            let mut request = if forwarding {
                table.add_bridge(index, &hardware).destination(address).flags(NeighbourFlags::Own)
            } else {
                table.add(index, address).link_layer_address(&hardware)
            };
            request.message_mut().attributes.extend(via.map(NeighbourAttribute::IfIndex));
            request.replace().execute().await?;
            changed = true;
        }
    }
    Ok(changed)
}
