//! The kernel's links, addresses and routes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage};

#[derive(Clone)]
pub struct Netlink(pub(crate) rtnetlink::Handle);

/// The host's own links, by name.
#[derive(Debug, Default)]
pub struct HostLinks {
    /// The links that have the node's address or a default route.
    pub uplinks: BTreeSet<String>,
    /// Those uplinks that are bridges, and so may have virtual machines on them.
    pub bridged_uplinks: BTreeSet<String>,
    /// The other bridges and the VPNs, which lead to the host's containers, virtual machines and clients.
    pub guests: BTreeSet<String>,
}

fn name(link: &LinkMessage) -> Option<&str> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::IfName(name) => Some(name.as_str()),
        _ => None,
    })
}

fn kind(link: &LinkMessage) -> Option<&InfoKind> {
    let infos = link.attributes.iter().filter_map(|attribute| match attribute {
        LinkAttribute::LinkInfo(infos) => Some(infos),
        _ => None,
    });
    infos.flatten().find_map(|info| match info {
        LinkInfo::Kind(kind) => Some(kind),
        _ => None,
    })
}

pub(crate) fn mtu(link: &LinkMessage) -> Option<u32> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::Mtu(mtu) => Some(*mtu),
        _ => None,
    })
}

pub(crate) fn link_of(route: &RouteMessage) -> Option<u32> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    })
}

fn address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

/// Returns a route's destination, or `None` for a default route.
pub(crate) fn destination(route: &RouteMessage) -> Option<IpNet> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(to) => IpNet::new(address(to)?, route.header.destination_prefix_length).ok(),
        _ => None,
    })
}

pub(crate) fn gateway(route: &RouteMessage) -> Option<IpAddr> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(by) => address(by),
        _ => None,
    })
}

pub(crate) fn route_to(range: IpNet, link: u32) -> Result<RouteMessageBuilder<IpAddr>> {
    Ok(RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(range.network(), range.prefix_len())?
        .output_interface(link))
}

impl Netlink {
    /// Opens a netlink socket. It must be called within a Tokio runtime.
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Returns the indexes of the links that have this address.
    pub(crate) async fn holders(&self, address: IpAddr) -> Result<Vec<u32>> {
        let found = self.0.address().get().set_address_filter(address).execute();
        found.map_ok(|message| message.header.index).try_collect().await.context("cannot list addresses")
    }

    /// Looks up a link by name. Any error gives `None`, because the kernel answers an unknown name with an error.
    pub(crate) async fn link(&self, name: &str) -> Option<LinkMessage> {
        self.0.link().get().match_name(name).execute().try_next().await.ok().flatten()
    }

    /// Returns the routes of the main table. It leaves out the cached path MTUs, which the kernel also lists as routes.
    pub(crate) async fn routes(&self, ipv6: bool) -> Result<Vec<RouteMessage>> {
        let mut routes = Vec::new();
        for family in [RouteMessageBuilder::<Ipv4Addr>::new().build()]
            .into_iter()
            .chain(ipv6.then(|| RouteMessageBuilder::<Ipv6Addr>::new().build()))
        {
            // A kernel without IPv6 answers a request for IPv6 routes with the routes of every family.
            let asked = family.header.address_family;
            let all = self.0.route().get(family).execute();
            let main = all.try_filter(|RouteMessage { header, .. }| {
                std::future::ready(
                    header.address_family == asked
                        && header.table == RouteHeader::RT_TABLE_MAIN
                        && !header.flags.contains(RouteFlags::Cloned),
                )
            });
            routes.extend(main.try_collect::<Vec<_>>().await.context("cannot list routes")?);
        }
        Ok(routes)
    }

    /// Removes a link with its addresses and routes. It is not an error if the link does not exist.
    pub async fn remove_link(&self, name: &str) -> Result<()> {
        let Some(link) = self.link(name).await else { return Ok(()) };
        self.0.link().del(link.header.index).execute().await.with_context(|| format!("cannot remove the link {name}"))
    }

    /// Finds the host's uplinks, and the links that lead to the host's own guests.
    pub async fn host_links(&self, address: Ipv4Addr) -> Result<HostLinks> {
        let mut uplinks = self.holders(address.into()).await?;
        let routes = self.routes(false).await?;
        uplinks.extend(routes.iter().filter(|route| destination(route).is_none()).filter_map(link_of));
        let all: Vec<LinkMessage> = self.0.link().get().execute().try_collect().await.context("cannot list links")?;
        let mut links = HostLinks::default();
        for link in &all {
            let Some(name) = name(link).filter(|name| *name != crate::devices::WIREGUARD) else { continue };
            let kind = kind(link);
            let is_uplink = uplinks.contains(&link.header.index);
            if is_uplink {
                links.uplinks.insert(name.into());
            } else if matches!(kind, Some(InfoKind::Bridge | InfoKind::Tun | InfoKind::Wireguard)) {
                links.guests.insert(name.into());
            }
            if is_uplink && kind == Some(&InfoKind::Bridge) {
                links.bridged_uplinks.insert(name.into());
            }
        }
        Ok(links)
    }

    /// Returns the MTU of the link that has this address, or `None` if no link has it.
    pub async fn mtu_at(&self, address: Ipv4Addr) -> Result<Option<u32>> {
        let Some(index) = self.holders(address.into()).await?.first().copied() else { return Ok(None) };
        let link = self.0.link().get().match_index(index).execute().try_next().await.context("cannot read a link")?;
        Ok(link.as_ref().and_then(mtu))
    }
}
