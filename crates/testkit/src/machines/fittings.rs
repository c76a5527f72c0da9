//! Builds a script that does inside a machine what a cloud does from outside: addresses, firewall rules and volumes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;

use super::volume::Device;

/// Inbound traffic that a firewall lets through.
#[derive(Clone, Debug, PartialEq)]
pub struct Admit {
    pub from: Ipv4Net,
    /// The IP protocol number: 1 is ICMP, 6 is TCP and 17 is UDP.
    pub protocol: u8,
    pub ports: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Fittings {
    pub private: Vec<Ipv4Net>,
    pub filter: Option<Vec<Admit>>,
    /// The device of each attached volume, and its path in the machine.
    pub volumes: BTreeMap<String, (Device, String)>,
}

/// Returns the firewall's nftables table. Its chain runs after connection tracking, and before any address translation
/// could hide the public address.
fn table(public: Ipv4Addr, rules: &[Admit]) -> String {
    let rule = |Admit { from, protocol, ports }: &Admit| {
        let ports = ports.as_ref().map(|ports| format!("th dport {}-{}", ports.start(), ports.end()));
        format!("ip saddr {from} meta l4proto {protocol} {} accept\n", ports.unwrap_or_default())
    };
    format!(
        "table ip cloud {{\nchain inbound {{\ntype filter hook prerouting priority -160\n\
         iifname != eth0 accept\nip daddr != {public} accept\nct state established,related accept\n{}drop\n}}\n}}\n",
        rules.iter().map(rule).collect::<String>()
    )
}

impl Fittings {
    /// Returns the script that applies these settings. It can run repeatedly, and removes what an earlier script made
    /// that is no longer wanted.
    pub fn script(&self, public: Ipv4Addr) -> String {
        let mut make = String::new();
        let mut undo = String::new();
        for address in &self.private {
            make += &format!("ip address replace {address} dev eth0\n");
            undo += &format!("ip address delete {address} dev eth0\n");
        }
        for (Device { node, major, minor }, path) in self.volumes.values() {
            make += &format!("[ -b {node} ] || mknod -m 660 {node} b {major} {minor}\n");
            make += &format!("[ -L '{path}' ] || {{ mkdir -p \"$(dirname '{path}')\"; ln -s {node} '{path}'; }}\n");
            undo += &format!("rm -f '{path}' {node}\n");
        }
        let table = self.filter.as_ref().map(|rules| table(public, rules)).unwrap_or_default();
        format!(
            "nft -f - <<'END'\ntable ip cloud\ndelete table ip cloud\n{table}END\n\
             cat >/run/unfit.new <<'END'\n{undo}END\n\
             touch /run/unfit\ngrep -vxFf /run/unfit.new /run/unfit | sh\nmv /run/unfit.new /run/unfit\n{make}"
        )
    }
}
