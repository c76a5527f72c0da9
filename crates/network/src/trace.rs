//! Finds the firewall rules that drop the cluster's packets, by asking the kernel to trace those packets.
//!
//! The kernel names the very rule, whatever wrote it: `nft`, `iptables`, firewalld or ufw. It cannot name a rule of
//! `iptables-legacy`, or one outside the host.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_spec::layout::port;
use kubestead_sys::process;
use tokio::io::{AsyncBufReadExt, BufReader};

/// The table that marks packets for tracing. It exists only during a trace, and decides nothing.
pub const TABLE: &str = "kubestead-trace";
/// This is long enough for each failing check to be tried again.
const WINDOW: Duration = Duration::from_secs(4);
/// Each rule marks only this many packets, so that a busy node does not flood the trace.
const MARK: &str = "limit rate 100/second meta nftrace set 1";
const LONGEST_RULE: usize = 200;

/// The packets to trace.
pub struct Traffic {
    /// The node's own address.
    pub node: Ipv4Addr,
    pub check_pod: Option<Ipv4Addr>,
    /// The addresses of the other nodes whose packets matter.
    pub peers: BTreeSet<Ipv4Addr>,
    /// The TCP ports on which this node must be reachable from those nodes.
    pub own_ports: Vec<u16>,
}

/// A rule, or a chain's policy, that has dropped or rejected a packet.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct DroppingRule {
    /// The table's family and name, such as `ip filter`.
    pub table: String,
    pub chain: String,
    /// The rule as `nft` prints it, or `None` for the chain's policy.
    pub rule: Option<String>,
}

impl fmt::Display for DroppingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { table, chain, rule } = self;
        match rule {
            Some(rule) => write!(f, "the rule `{rule}` in chain {chain} of table {table}"),
            None => write!(f, "the policy `drop` of chain {chain} in table {table}"),
        }
    }
}

fn set(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("{{ {} }}", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

fn removal() -> String {
    format!("add table inet {TABLE}\ndelete table inet {TABLE}\n")
}

impl Traffic {
    /// Returns a script that replaces the table. Its chains come before those of iptables' table `raw`.
    fn script(&self) -> String {
        let node = self.node;
        let nodes = set(self.peers.iter().chain([&node]).collect::<BTreeSet<_>>());
        let tunnels = set([port::VXLAN, port::CALICO_VXLAN, port::WIREGUARD]);
        let mut matches = vec![
            format!("ip saddr {nodes} ip daddr {nodes} udp dport {tunnels}"),
            format!("ip saddr {nodes} ip daddr {node} tcp dport {}", set(&self.own_ports)),
            format!("ip saddr {node} ip daddr {nodes} tcp dport {}", port::API),
            format!("ip saddr {node} ip daddr {nodes} tcp sport {}", set(&self.own_ports)),
            format!("ip saddr {node} ip daddr {node} udp dport {}", port::DNS),
        ];
        for end in ["saddr", "daddr"] {
            matches.extend(self.check_pod.map(|pod| format!("ip {end} {pod} meta l4proto {{ tcp, udp }}")));
        }
        let rules: String = matches.iter().map(|packets| format!("    {packets} {MARK}\n")).collect();
        let chain = |hook: &str| format!("  chain {hook} {{\n    type filter hook {hook} priority -400\n{rules}  }}\n");
        format!("{}table inet {TABLE} {{\n{}{}}}\n", removal(), chain("prerouting"), chain("output"))
    }
}

/// Removes the counters from a rule, since they would make the same rule read differently each time.
fn without_counters(rule: &str) -> String {
    let mut words: Vec<&str> = rule.split_whitespace().collect();
    while let Some(at) = words.windows(5).position(|five| matches!(five, ["counter", "packets", _, "bytes", _])) {
        words.drain(at..at + 5);
    }
    words.join(" ").chars().take(LONGEST_RULE).collect()
}

/// Reads a line of `nft monitor trace`, and returns the rule if that is a foreign one which has dropped the packet.
fn dropping_rule(line: &str) -> Option<DroppingRule> {
    let words: Vec<&str> = line.strip_prefix("trace id ")?.trim_end().splitn(6, ' ').collect();
    let [_, family, table, chain, what, rest] = words[..] else { return None };
    let rule = match what {
        "rule" => Some(without_counters(rest.strip_suffix("(verdict drop)")?)),
        "policy" if rest.starts_with("drop") => None,
        _ => return None,
    };
    // Our own tables drop what policies forbid, and kube-proxy rejects what has no endpoint. Every firewall drops the
    // stray packets of connections that have ended.
    let is_expected = table.starts_with("kubestead")
        || table == "kube-proxy"
        || chain.starts_with("KUBE-")
        || rule.as_ref().is_some_and(|rule| rule.contains("ct state invalid"));
    (!is_expected).then(|| DroppingRule { table: format!("{family} {table}"), chain: chain.into(), rule })
}

async fn load(script: &str) -> Result<()> {
    process::finish(&mut process::command("nft", ["-f", "-"]), script.as_bytes(), process::QUICK).await.map(drop)
}

/// Watches the traffic for a few seconds, and returns the foreign rules that have dropped any of it.
pub async fn dropping_rules(traffic: &Traffic) -> Result<BTreeSet<DroppingRule>> {
    let mut command = process::command("nft", ["monitor", "trace"]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut monitor = command.spawn().context("cannot run `nft monitor`")?;
    let mut lines = BufReader::new(monitor.stdout.take().context("`nft monitor` has no output")?).lines();
    load(&traffic.script()).await?;
    let mut found = BTreeSet::new();
    let read = async {
        while let Ok(Some(line)) = lines.next_line().await {
            found.extend(dropping_rule(&line));
        }
    };
    let _ = tokio::time::timeout(WINDOW, read).await;
    load(&removal()).await?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(rest: &str) -> Option<String> {
        dropping_rule(&format!("trace id f556fcc7 {rest}")).map(|rule| rule.to_string())
    }

    #[test]
    fn a_rule_or_a_policy_that_drops_is_named_without_its_counters() {
        assert_eq!(
            read("ip filter INPUT rule udp dport 53 counter packets 7 bytes 420 reject (verdict drop)").unwrap(),
            "the rule `udp dport 53 reject` in chain INPUT of table ip filter"
        );
        assert_eq!(
            read("ip filter FORWARD policy drop ").unwrap(),
            "the policy `drop` of chain FORWARD in table ip filter"
        );
    }

    #[test]
    fn what_passes_or_is_meant_to_be_dropped_is_not_named() {
        for line in [
            "inet mine n policy accept ",
            "inet mine n rule udp dport 56 dnat ip to 10.9.0.1:99 (verdict accept)",
            r#"inet mine in rule udp dport 1 accept comment "(verdict drop)" (verdict accept)"#,
            r#"ip filter INPUT packet: iif "lo" ip saddr 10.9.0.1"#,
            "inet kubestead ingress rule drop (verdict drop)",
            "ip kube-proxy reject-chain rule reject (verdict drop)",
            "ip filter KUBE-SERVICES rule ip daddr 10.96.0.10 reject (verdict drop)",
            "ip filter ufw-before-input rule ct state invalid counter packets 1 bytes 40 drop (verdict drop)",
        ] {
            assert_eq!(read(line), None, "{line}");
        }
    }
}
