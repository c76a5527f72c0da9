//! The kernel's links and addresses.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};

#[derive(Clone)]
pub struct Netlink(pub(crate) rtnetlink::Handle);

pub(crate) fn mtu(link: &LinkMessage) -> Option<u32> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::Mtu(mtu) => Some(*mtu),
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

    /// With its addresses and routes. One that does not exist is no error.
    pub async fn remove_link(&self, name: &str) -> Result<()> {
        let Ok(Some(link)) = self.0.link().get().match_name(name).execute().try_next().await else { return Ok(()) };
        self.0.link().del(link.header.index).execute().await.with_context(|| format!("cannot remove the link {name}"))
    }

    /// The MTU of the link that has an address, if one has.
    pub async fn mtu_at(&self, address: Ipv4Addr) -> Result<Option<u32>> {
        let Some(index) = self.holders(address).await?.first().copied() else { return Ok(None) };
        let link = self.0.link().get().match_index(index).execute().try_next().await.context("cannot read a link")?;
        Ok(link.as_ref().and_then(mtu))
    }
}
