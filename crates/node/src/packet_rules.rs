//! Removing the overlay, the firewall, and the packet rules of our components. Every other rule stays.

use std::net::Ipv4Addr;

use anyhow::Result;
use kubestead_network::forwarding::Earlier;
use kubestead_network::{Netlink, devices, firewall, rules, trace, wireguard};
use kubestead_sys::files::Record;
use kubestead_sys::process;

use crate::Root;

/// The record of what the host forwarded before it became a node.
pub(crate) const FORWARDING: &str = "forwarding.json";
const FLANNEL_BRIDGE: &str = "cni0";
const KUBELET: [&str; 3] = ["KUBE-FIREWALL", "KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"];
/// The prefixes of the chains that kube-proxy makes in its `iptables` mode.
const PROXY: &str = "KUBE-SERVICES KUBE-EXTERNAL-SERVICES KUBE-NODEPORTS KUBE-POSTROUTING KUBE-MARK-MASQ KUBE-FORWARD KUBE-PROXY- \
    KUBE-SVC- KUBE-SVL- KUBE-SEP- KUBE-EXT- KUBE-FW-";
/// The portmap plugin has a chain for each pod, and three that it shares with other users, such as Podman.
const PORTMAP_POD: &str = "CNI-DN-";
const PORTMAP_SHARED: &str = "CNI-HOSTPORT-";
const OUR_NETWORK: &str = r#"name: \"kubestead\""#;

fn target(rule: &str) -> &str {
    rule.rsplit_once(" -j ").map_or("", |(_, target)| target)
}

fn undo_table(text: &str, all: bool) -> Option<String> {
    let name = text.lines().find(|line| line.starts_with('*'))?;
    let rules: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("-A ")).collect();
    let chains: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next()).collect();
    let our_pods: Vec<&str> = rules.iter().filter(|rule| rule.contains(OUR_NETWORK)).map(|rule| target(rule)).collect();
    let alone = chains.iter().all(|chain| !chain.starts_with(PORTMAP_POD) || our_pods.contains(chain));
    let is_ours = |chain: &str| {
        let of_pods = (chain.starts_with(PORTMAP_POD) && our_pods.contains(&chain))
            || (alone && chain.starts_with(PORTMAP_SHARED));
        PROXY.split_whitespace().any(|start| chain.starts_with(start)) || (all && (KUBELET.contains(&chain) || of_pods))
    };
    let enters = |rule: &&&str| is_ours(target(rule)) && !rule.split(' ').next().is_some_and(is_ours);
    let ours = || chains.iter().filter(|chain| is_ours(chain));
    let jumps = rules.iter().filter(enters).map(|rule| format!("-D {rule}\n"));
    let removals = ["-F", "-X"].into_iter().flat_map(|verb| ours().map(move |chain| format!("{verb} {chain}\n")));
    ours().next().map(|_| format!("{name}\n{}COMMIT\n", jumps.chain(removals).collect::<String>()))
}

/// Turns the output of `iptables-save` into input for `iptables-restore --noflush`. That input removes all our chains
/// if `all` is set, and otherwise only kube-proxy's.
fn undo(saved: &str, all: bool) -> Option<String> {
    Some(saved.split("\nCOMMIT").filter_map(|table| undo_table(table, all)).collect::<String>())
        .filter(|script| !script.is_empty())
}

pub(crate) async fn remove_all(root: &Root, address: Option<Ipv4Addr>) -> Result<()> {
    let netlink = Netlink::open()?;
    netlink.remove_link(devices::OVERLAY).await?;
    wireguard::remove(&netlink).await?;
    netlink.remove_routes().await?;
    if let Some((earlier, address)) = Earlier::load(&root.state(FORWARDING)).ok().flatten().zip(address) {
        // Forwarding stays on if the host now has other bridges or VPNs, whose guests may rely on it.
        if netlink.host_links(address).await?.guests.iter().all(|link| link == FLANNEL_BRIDGE) {
            earlier.restore()?;
        }
    }
    let tables = [rules::TABLE, firewall::TABLE, trace::TABLE].map(|table| format!("inet {table}"));
    remove_tables(&tables.each_ref().map(String::as_str)).await?;
    remove_rules(true).await
}

/// Removes nftables tables, each given as a family and a name. A table that does not exist is not an error.
pub(crate) async fn remove_tables(tables: &[&str]) -> Result<()> {
    if process::find("nft").is_some() {
        let script: String = tables.iter().map(|table| format!("add table {table}\ndelete table {table}\n")).collect();
        process::finish(&mut process::command("nft", ["-f", "-"]), script.as_bytes(), process::QUICK).await?;
    }
    Ok(())
}

/// Removes kube-proxy's rules. It leaves them behind when it stops, and they would go on sending traffic to pods that
/// no longer exist.
pub(crate) async fn remove_service_rules() -> Result<()> {
    remove_rules(false).await
}

async fn remove_rules(all: bool) -> Result<()> {
    remove_tables(&["ip kube-proxy", "ip6 kube-proxy"]).await?;
    for program in ["iptables", "ip6tables"] {
        if let Some(script) =
            process::run(&format!("{program}-save"), [""; 0]).await.ok().as_deref().and_then(|saved| undo(saved, all))
        {
            let mut restore = process::command(&format!("{program}-restore"), ["--noflush", "--wait"]);
            process::finish(&mut restore, script.as_bytes(), process::QUICK).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_our_chains_and_the_jumps_into_them_go() {
        let saved = "*raw\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n*filter\n:INPUT DROP [0:0]\n:KUBE-FIREWALL - [0:0]\n:theirs - [0:0]\n\
            -A INPUT -j KUBE-FIREWALL\n-A INPUT -j theirs\n-A KUBE-FIREWALL -j DROP\nCOMMIT\n";
        assert_eq!(
            super::undo(saved, true).unwrap(),
            "*filter\n-D INPUT -j KUBE-FIREWALL\n-F KUBE-FIREWALL\n-X KUBE-FIREWALL\nCOMMIT\n"
        );
        assert_eq!(super::undo("*raw\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n", true), None);
    }

    #[test]
    fn another_users_published_ports_stay() {
        let rule = |network: &str, chain: &str| {
            format!(r#"CNI-HOSTPORT-DNAT --comment "dnat name: \"{network}\"" -j {chain}"#)
        };
        let ours = rule("kubestead", "CNI-DN-1");
        let theirs = rule("podman", "CNI-DN-2");
        let saved = format!("*nat\n:CNI-HOSTPORT-DNAT -\n:CNI-DN-1 -\n:CNI-DN-2 -\n-A {ours}\n-A {theirs}\nCOMMIT\n");
        assert_eq!(super::undo(&saved, true).unwrap(), format!("*nat\n-D {ours}\n-F CNI-DN-1\n-X CNI-DN-1\nCOMMIT\n"));
    }
}
