//! Maintains the node's firewall. A pass does this first, so that the firewall is up before the node forwards packets
//! or listens.

use anyhow::{Context, Result};
use kubestead_network::firewall::{self, TABLE};
use kubestead_network::forwarding::Earlier;
use kubestead_network::{Netlink, Table};
use kubestead_spec::node::NodeSpec;
use kubestead_sys::files::{self, Record};

use super::{Drift, Findings};
use crate::Agent;
use crate::packet_rules::{self, FORWARDING};
use crate::wait::{RosterReader, Wait};

#[derive(Default)]
pub(super) struct Firewall {
    table: Table,
    earlier: Option<Earlier>,
}

impl Firewall {
    /// Returns whether the firewall has been set up on this host, so that `nft` is installed.
    pub fn has_begun(&self, agent: &Agent) -> bool {
        self.earlier.is_some() || agent.root.state(FORWARDING).exists()
    }

    async fn earlier(&mut self, agent: &Agent) -> Result<Earlier> {
        let path = agent.root.state(FORWARDING);
        let has_run = agent.state().generations.is_proven();
        let earlier = match self.earlier.clone().or_else(|| Earlier::load(&path).ok().flatten()) {
            Some(known) => known,
            None if has_run => Earlier::from_settings().await,
            None => Earlier::measure()?,
        };
        self.earlier = Some(earlier.clone());
        earlier.save(&path).map(|_| earlier)
    }

    /// Loads the firewall's table. If `repairs` is false, the table is loaded only when the wanted rules change, as
    /// with a new roster, and changes that someone else has made to it are left alone.
    pub async fn keep(
        &mut self,
        agent: &Agent,
        netlink: &Netlink,
        spec: &NodeSpec,
        repairs: bool,
        findings: &mut Findings,
    ) -> Result<()> {
        let Some(settings) = &spec.firewall else { return Ok(()) };
        let roster = agent.roster().ok_or(Wait::Roster(RosterReader::Firewall))?;
        let links = netlink.host_links(spec.address).await?;
        let earlier = self.earlier(agent).await?;
        let is_stranded = agent.is_stranded();
        let rules =
            firewall::Firewall { spec, settings, roster: &roster, links: &links, earlier: &earlier, is_stranded }
                .compile();
        let is_new = !self.table.has_loaded(&rules);
        if (is_new || repairs) && self.table.keep(TABLE, rules).await.context("cannot load the firewall")? {
            let change = format!("loaded the nftables table {TABLE}");
            if is_new { tracing::info!("{change}") } else { findings.changed(Drift::Network, change) }
        }
        Ok(())
    }

    /// Removes the table from a host that goes back to kubeadm, or to an agent which would not keep it.
    pub async fn open(&mut self, agent: &Agent) -> Result<()> {
        if self.has_begun(agent) {
            packet_rules::remove_tables(&[&format!("inet {TABLE}")]).await?;
            files::remove(&agent.root.state(FORWARDING))?;
            *self = Self::default();
        }
        Ok(())
    }
}
