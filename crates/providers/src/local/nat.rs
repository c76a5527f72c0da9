//! Sets up NAT and forwarding, by which an online cluster reaches the internet.
//!
//! Forwarding is turned on only for the cluster's link and for the links of the default routes, and never for the whole
//! host. Traffic that arrives on those links is still forwarded only to those who have asked for it. The last cluster
//! to be removed turns off what Kubestead turned on.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kubestead_spec::Cidr;
use kubestead_sys::{files, process};

use super::routes;
use crate::claim;

pub(super) struct Nat {
    link: String,
    subnet: Cidr,
    /// A folder with an empty file for each host link on which Kubestead turned forwarding on.
    changed: PathBuf,
}

fn forwarding(link: &str) -> String {
    format!("/proc/sys/net/ipv4/conf/{link}/forwarding")
}

fn forwards(link: &str) -> bool {
    fs::read(forwarding(link)).is_ok_and(|value| value != b"0\n")
}

impl Nat {
    pub fn new(link: &str, subnet: Cidr, changed: PathBuf) -> Self {
        Self { link: link.to_owned(), subnet, changed }
    }

    pub async fn is_loaded(&self) -> bool {
        let uplinks_forward = routes::uplinks().await.is_ok_and(|links| links.iter().all(|link| forwards(link)));
        uplinks_forward
            && forwards(&self.link)
            && process::run("nft", ["list", "chain", "ip", &self.link, "strangers"]).await.is_ok()
    }

    async fn replace_table(&self, chains: Option<String>) -> Result<()> {
        let table = &self.link;
        let new = chains.map(|chains| format!("table ip {table} {{\n{chains}}}\n")).unwrap_or_default();
        let script = format!("add table ip {table}\ndelete table ip {table}\n{new}");
        process::finish(&mut process::command("nft", ["-f", "-"]), script.as_bytes(), process::QUICK).await.map(drop)
    }

    /// Adds or removes the rules that accept the cluster's traffic in iptables' `FORWARD` chain. Docker and ufw drop
    /// forwarded packets in that chain, and only a rule in the same chain lets them pass.
    async fn let_through(&self, wanted: bool) -> Result<()> {
        let Ok(chain) = process::run("iptables", ["--wait", "-S", "FORWARD"]).await else { return Ok(()) };
        for direction in ["-i", "-o"] {
            let present = chain.lines().any(|rule| rule == format!("-A FORWARD {direction} {} -j ACCEPT", self.link));
            let verb = match (wanted && chain.contains("-P FORWARD DROP"), present) {
                (true, false) => "-I",
                (false, true) => "-D",
                _ => continue,
            };
            process::run("iptables", ["--wait", verb, "FORWARD", direction, &self.link, "-j", "ACCEPT"]).await?;
        }
        Ok(())
    }

    pub async fn load(&self) -> Result<()> {
        let link = &self.link;
        let subnet = self.subnet;
        let _turn = claim::wait(&self.changed.with_extension("lock")).await?;
        let closed: Vec<String> = routes::uplinks().await?.into_iter().filter(|link| !forwards(link)).collect();
        for uplink in &closed {
            files::write(&self.changed.join(uplink), "", files::PUBLIC)?;
        }
        // Traffic to a port that Docker or a similar tool publishes later goes through DNAT, and so is not dropped.
        let strangers: String = files::list(&self.changed)?
            .iter()
            .map(|uplink| {
                format!(" iifname {uplink:?} ct state != {{ established, related }} ct status & dnat == 0 drop\n")
            })
            .collect();
        let chains = format!(
            "chain outbound {{\n type nat hook postrouting priority srcnat\n ip saddr {subnet} oifname != {link:?} masquerade\n }}\n\
             chain inbound {{\n type filter hook forward priority filter\n oifname {link:?} ct state != {{ established, related }} drop\n }}\n\
             chain strangers {{\n type filter hook forward priority filter\n{strangers} }}\n"
        );
        self.replace_table(Some(chains)).await?;
        for uplink in &closed {
            fs::write(forwarding(uplink), "1").with_context(|| format!("cannot turn on forwarding for {uplink}"))?;
        }
        fs::write(forwarding(link), "1")?;
        self.let_through(true).await
    }

    pub async fn unload(&self) -> Result<()> {
        let _turn = claim::wait(&self.changed.with_extension("lock")).await?;
        self.let_through(false).await?;
        self.replace_table(None).await?;
        if process::run("nft", ["list", "tables"]).await?.contains("table ip ks-") {
            return Ok(());
        }
        // If someone has since turned on forwarding for the whole host, it stays on.
        for link in files::list(&self.changed)?.iter().filter(|_| !forwards("all")) {
            files::optional(fs::write(forwarding(link), "0"))?;
        }
        files::remove(&self.changed)
    }
}
