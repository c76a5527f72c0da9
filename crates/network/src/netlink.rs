//! The kernel's links, addresses and routes.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage};

#[derive(Clone)]
pub struct Netlink(pub(crate) rtnetlink::Handle);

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

impl Netlink {
    /// Must be called within a Tokio runtime.
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// The indexes of the links that have an address.
    pub(crate) async fn holders(&self, address: Ipv4Addr) -> Result<Vec<u32>> {
        let found = self.0.address().get().set_address_filter(IpAddr::V4(address)).execute();
        found.map_ok(|message| message.header.index).try_collect().await.context("cannot list addresses")
    }

    /// The kernel answers an unknown name with an error.
    pub(crate) async fn link(&self, name: &str) -> Option<LinkMessage> {
        self.0.link().get().match_name(name).execute().try_next().await.ok().flatten()
    }

    /// Those of the main table.
    pub(crate) async fn routes(&self) -> Result<Vec<RouteMessage>> {
        let all = self.0.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
        let main = all.try_filter(|route| std::future::ready(route.header.table == RouteHeader::RT_TABLE_MAIN));
        main.try_collect().await.context("cannot list routes")
    }

    /// With its addresses and routes. One that does not exist is no error.
    pub async fn remove_link(&self, name: &str) -> Result<()> {
        let Some(link) = self.link(name).await else { return Ok(()) };
        self.0.link().del(link.header.index).execute().await.with_context(|| format!("cannot remove the link {name}"))
    }

    /// The MTU of the link that has an address, if one has.
    pub async fn mtu_at(&self, address: Ipv4Addr) -> Result<Option<u32>> {
        let Some(index) = self.holders(address).await?.first().copied() else { return Ok(None) };
        let link = self.0.link().get().match_index(index).execute().try_next().await.context("cannot read a link")?;
        Ok(link.as_ref().and_then(mtu))
    }
}
