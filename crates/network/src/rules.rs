//! Compiles a topology to nftables rules, without I/O. Only addresses and numbers are inserted into the text.

use crate::Topology;

pub const TABLE: &str = "kubestead";

/// Returns a script that replaces the table in one transaction. `policy` is what [`crate::policy::compile`] has made.
pub(crate) fn with_policy(topology: &Topology, policy: &str) -> String {
    let services = topology.services;
    let pods = topology.pods.cluster;
    let own = topology.pods.range;
    // The node's own pods take this address for a broadcast, and could not answer it.
    let check_pod = crate::check_pod::address(own);
    let ipv6 = topology.pods.cluster6.zip(topology.pods.range6_of(own));
    let outbound6 =
        ipv6.map(|(pods, own)| format!("ip6 saddr {own} ip6 daddr != {pods} masquerade")).unwrap_or_default();
    // A pod's reply to the node's own address would cross the link between the nodes unencrypted, so that address is
    // masqueraded.
    let encrypted = topology.peers.iter().filter(|(peer, _)| topology.encrypted.contains(peer));
    let encrypted: Vec<String> = encrypted.map(|(_, range)| range.to_string()).collect();
    let from_node = if encrypted.is_empty() {
        String::new()
    } else {
        format!("ip saddr {} ip daddr {{ {} }} masquerade", topology.address, encrypted.join(", "))
    };
    format!(
        "\
add table inet {TABLE}
delete table inet {TABLE}
table inet {TABLE} {{
  chain prerouting {{
    type filter hook prerouting priority raw
    iifname \"veth*\" fib saddr . iif oif missing drop comment \"a pod sends only from its own address\"
  }}
  chain postrouting {{
    type filter hook postrouting priority filter
    ip daddr {services} drop comment \"what kube-proxy did not translate stays on the node\"
  }}
  chain outbound {{
    type nat hook postrouting priority srcnat + 5
    ip saddr {own} ip daddr != {pods} masquerade
    ip saddr {check_pod} ip daddr {own} masquerade
    {outbound6}
    {from_node}
  }}
{policy}}}
"
    )
}
