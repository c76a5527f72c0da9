//! Removing the overlay, and the packet rules of our components. Every other rule stays.

use anyhow::Result;
use kubestead_network::{DEVICE, rules};
use kubestead_sys::process;

/// The iptables chains of the kubelet and the portmap plugin.
const CHAINS: [&str; 5] = ["KUBE-FIREWALL", "KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY", "CNI-HOSTPORT-", "CNI-DN-"];

/// What `iptables-save` printed, to input for `iptables-restore --noflush` that removes our chains.
fn undo(saved: &str) -> Option<String> {
    let ours = |chain: &str| CHAINS.iter().any(|name| chain.starts_with(name));
    let table = |text: &str| {
        let name = text.lines().find(|line| line.starts_with('*'))?;
        let chains: Vec<&str> = text
            .lines()
            .filter_map(|line| line.strip_prefix(':')?.split(' ').next())
            .filter(|chain| ours(chain))
            .collect();
        let enters = |rule: &&str| !ours(rule) && rule.rsplit_once(" -j ").is_some_and(|(_, target)| ours(target));
        let jumps =
            text.lines().filter_map(|line| line.strip_prefix("-A ")).filter(enters).map(|rule| format!("-D {rule}\n"));
        let removals =
            ["-F", "-X"].into_iter().flat_map(|verb| chains.iter().map(move |chain| format!("{verb} {chain}\n")));
        (!chains.is_empty()).then(|| format!("{name}\n{}COMMIT\n", jumps.chain(removals).collect::<String>()))
    };
    Some(saved.split("\nCOMMIT").filter_map(table).collect::<String>()).filter(|script| !script.is_empty())
}

pub(super) async fn remove() -> Result<()> {
    kubestead_network::Netlink::open()?.remove_link(DEVICE).await?;
    if process::find("nft").is_some() {
        let tables = [format!("inet {}", rules::TABLE), "ip kube-proxy".into(), "ip6 kube-proxy".into()];
        let script: String = tables.iter().map(|table| format!("add table {table}\ndelete table {table}\n")).collect();
        process::finish(&mut process::command("nft", ["-f", "-"]), script.as_bytes(), process::QUICK).await?;
    }
    for program in ["iptables", "ip6tables"] {
        if let Some(script) = process::run(&format!("{program}-save"), [""; 0]).await.ok().as_deref().and_then(undo) {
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
            super::undo(saved).unwrap(),
            "*filter\n-D INPUT -j KUBE-FIREWALL\n-F KUBE-FIREWALL\n-X KUBE-FIREWALL\nCOMMIT\n"
        );
        assert_eq!(super::undo("*raw\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n"), None);
    }
}
