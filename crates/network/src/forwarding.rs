//! The kernel settings that make a node forward packets. The agent maintains them, because a pod may not write them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use kubestead_sys::files::{self, Record};
use kubestead_sys::process;
use serde::{Deserialize, Serialize};

const IPV4_LINKS: &str = "/proc/sys/net/ipv4/conf";
const IPV6_LINKS: &str = "/proc/sys/net/ipv6/conf";

/// What the host forwarded before it became a node. The firewall continues to allow that traffic.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Earlier {
    pub ipv4: bool,
    pub ipv6: bool,
    /// The links that forwarded IPv4 although the host as a whole did not.
    pub links: BTreeSet<String>,
}

impl Record for Earlier {
    const FORMAT: u32 = 1;
}

fn forwards(links: &str, link: &str) -> bool {
    fs::read(Path::new(links).join(link).join("forwarding")).is_ok_and(|value| value != b"0\n")
}

impl Earlier {
    /// Reads the current kernel settings. This is for a host on which no node has run yet.
    pub fn measure() -> Result<Self> {
        let ipv4 = forwards(IPV4_LINKS, "all");
        let is_router = |link: &String| !ipv4 && link != "default" && forwards(IPV4_LINKS, link);
        let links = files::list(IPV4_LINKS.as_ref())?.into_iter().filter(is_router).collect();
        Ok(Self { ipv4, ipv6: forwards(IPV6_LINKS, "all"), links })
    }

    /// Reads the host's sysctl files. This is for a node that has turned forwarding on without recording the earlier
    /// state.
    pub async fn from_settings() -> Self {
        // NixOS keeps systemd-sysctl at another path, and has all its settings in /etc/sysctl.d.
        let script = "cat /etc/sysctl.conf; /lib/systemd/systemd-sysctl --cat-config || cat /etc/sysctl.d/*.conf; true";
        Self::parse(&process::run("sh", ["-c", script]).await.unwrap_or_default())
    }

    fn parse(settings: &str) -> Self {
        let mut earlier = Self::default();
        for (key, value) in settings.lines().filter_map(|line| line.split_once('=')) {
            let is_on = value.trim() != "0";
            match key.trim().trim_start_matches('-').replace('/', ".").as_str() {
                "net.ipv4.ip_forward" | "net.ipv4.conf.all.forwarding" => earlier.ipv4 = is_on,
                "net.ipv6.conf.all.forwarding" => earlier.ipv6 = is_on,
                other => {
                    let link = other.strip_prefix("net.ipv4.conf.").and_then(|rest| rest.strip_suffix(".forwarding"));
                    earlier.links.extend(link.filter(|link| is_on && *link != "default").map(Into::into));
                }
            }
        }
        earlier
    }

    /// Turns off the forwarding that the node turned on, because without the firewall the host would be an open router.
    pub fn restore(&self) -> Result<()> {
        for (links, was_on) in [(IPV4_LINKS, self.ipv4), (IPV6_LINKS, self.ipv6)] {
            if !was_on && forwards(links, "all") {
                fs::write(Path::new(links).join("all/forwarding"), "0").context("cannot turn off forwarding")?;
            }
        }
        for link in &self.links {
            files::optional(fs::write(Path::new(IPV4_LINKS).join(link).join("forwarding"), "1"))?;
        }
        Ok(())
    }
}

/// Makes links keep accepting IPv6 router advertisements. A host that forwards ignores them unless `accept_ra` is 2,
/// and a host that relies on them would lose its default route.
fn keep_listening() -> Result<()> {
    for link in files::list(IPV6_LINKS.as_ref())?
        .iter()
        .filter(|link| !["all", "default"].contains(&link.as_str()) && !link.starts_with("veth"))
    {
        let path = Path::new(IPV6_LINKS).join(link).join("accept_ra");
        if fs::read(&path).is_ok_and(|value| value == b"1\n") {
            fs::write(&path, "2").with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

/// Turns on forwarding where it is off, and returns a line for each change.
pub fn keep(ipv6: bool) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    for key in ["net.ipv4.ip_forward"].into_iter().chain(ipv6.then_some("net.ipv6.conf.all.forwarding")) {
        let path = Path::new("/proc/sys").join(key.replace('.', "/"));
        if fs::read(&path).with_context(|| format!("this kernel has no {key}"))? != b"1\n" {
            if key.contains("ipv6") {
                keep_listening()?;
            }
            fs::write(&path, "1").with_context(|| format!("cannot turn on {key}"))?;
            changes.push(format!("turned on {key}"));
        }
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use super::Earlier;

    #[test]
    fn the_last_line_of_the_hosts_settings_counts() {
        let settings = "#net.ipv6.conf.all.forwarding=1\nnet.ipv4.ip_forward=0\n-net/ipv4/ip_forward = 1\n";
        assert_eq!(Earlier::parse(settings), Earlier { ipv4: true, ..Earlier::default() });
        assert_eq!(Earlier::parse(&format!("{settings}net.ipv4.ip_forward = 0")), Earlier::default());
        assert_eq!(Earlier::parse("net.ipv4.conf.eth1.forwarding = 1").links, ["eth1".into()].into());
    }
}
