//! Loads our nftables tables, and checks kube-proxy's rules.

use anyhow::Result;
use kubestead_sys::process;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// Keeps one table equal to its rules.
#[derive(Default)]
pub struct Table {
    /// The rules that were loaded last, and how `nft` listed them then.
    loaded: Option<(String, String)>,
    /// The kernel's ruleset generation when the table was last found to be correct.
    seen: Option<u32>,
}

/// Returns the ruleset generation, which the kernel raises with each change to any table. Asking for it costs far less
/// than running `nft`.
fn generation() -> Option<u32> {
    const GET: u16 = 10 << 8 | 16;
    const NEW: u16 = 10 << 8 | 15;
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )
    .ok()?;
    // The request holds its length, its type and the request flag, then zeros for the sequence number, port and family.
    let request = [&20u32.to_ne_bytes()[..], &GET.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 12]].concat();
    rustix::net::send(&socket, &request, SendFlags::empty()).ok()?;
    let mut answer = [0; 128];
    rustix::net::recv(&socket, &mut answer, RecvFlags::DONTWAIT).ok()?;
    if answer[4..6] != NEW.to_ne_bytes() {
        return None;
    }
    // The generation is the first attribute of the answer.
    answer[24..].first_chunk().map(|bytes| u32::from_be_bytes(*bytes))
}

impl Table {
    /// Returns whether these are the rules that were loaded last, whatever has become of them since.
    pub fn has_loaded(&self, rules: &str) -> bool {
        self.loaded.as_ref().is_some_and(|(loaded, _)| loaded == rules)
    }

    /// Loads the rules unless the table already has them. Returns whether it had to load them.
    pub async fn keep(&mut self, name: &str, rules: String) -> Result<bool> {
        let list = || process::run("nft", ["list", "table", "inet", name]);
        let now = generation();
        if let Some((loaded, listing)) = &self.loaded
            && *loaded == rules
            && ((now.is_some() && now == self.seen) || list().await.is_ok_and(|found| found == *listing))
        {
            self.seen = now;
            return Ok(false);
        }
        process::finish(&mut process::command("nft", ["-f", "-"]), rules.as_bytes(), process::QUICK).await?;
        self.loaded = Some((rules, list().await?));
        self.seen = None;
        Ok(true)
    }
}

/// Returns whether kube-proxy's nftables table still has its rules for Services. kube-proxy itself notices their loss
/// only when a Service changes.
pub async fn has_service_rules() -> bool {
    match process::run("nft", ["list", "chain", "ip", "kube-proxy", "services"]).await {
        Ok(listing) => listing.contains("vmap"),
        Err(error) => !error.is::<process::Failed>(),
    }
}

/// Returns whether kube-proxy's rules for Services are still in place in its `iptables` mode.
pub async fn has_iptables_rules() -> bool {
    match process::run("iptables", ["--wait", "-t", "nat", "-S", "KUBE-SERVICES"]).await {
        Ok(listing) => listing.contains("KUBE-SVC-"),
        Err(error) => !error.is::<process::Failed>(),
    }
}
