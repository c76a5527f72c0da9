//! `status` as text.

use std::collections::BTreeMap;

use kubestead_commands::status::{AddonStatus, CertificateEntry, NodeStatus, Revocation, Status};

use super::{count, headed};

/// The most certificates that one row lists, so that the row fits a terminal.
const PER_ROW: usize = 4;

fn time_left(seconds: i64) -> String {
    match seconds / 60 {
        _ if seconds <= 0 => "expired".into(),
        minutes @ ..120 => count(minutes as usize, "minute"),
        minutes @ 120..2880 => format!("{} hours", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    }
}

/// Returns the lines of the table of certificates. A node's certificates share a row if they show the same time left,
/// and those that expire first come first.
fn certificates(entries: &[CertificateEntry]) -> Vec<String> {
    let mut holders = BTreeMap::<_, Vec<&CertificateEntry>>::new();
    for entry in entries {
        holders.entry(&entry.node).or_default().push(entry);
    }
    let mut rows = Vec::new();
    for (node, mut entries) in holders {
        entries.sort_by_key(|entry| entry.seconds_left);
        for row in entries
            .chunk_by(|a, b| time_left(a.seconds_left) == time_left(b.seconds_left))
            .flat_map(|alike| alike.chunks(PER_ROW))
        {
            let names = row.iter().map(|entry| entry.name.as_str()).collect::<Vec<_>>().join(", ");
            rows.push([
                node.as_ref().map_or("cluster".into(), ToString::to_string),
                time_left(row[0].seconds_left),
                names,
            ]);
        }
    }
    headed(["HOLDER", "TIME LEFT", "CERTIFICATES"], rows)
}

fn nodes(nodes: &[NodeStatus]) -> Vec<String> {
    let row = |node: &NodeStatus| {
        let address = node.address.map(|address| address.to_string());
        let version = node.version.map(|version| version.to_string());
        let role = format!("{}{}", node.role, if node.joined { ", joined" } else { "" });
        let state = format!(
            "{}{}",
            if node.healthy { "healthy" } else { "not healthy" },
            if node.paused { ", paused" } else { "" }
        );
        [node.name.to_string(), role, address.unwrap_or("-".into()), version.unwrap_or("-".into()), state]
    };
    let mut rows = headed(["NODE", "ROLE", "ADDRESS", "VERSION", "STATE"], nodes.iter().map(row)).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (node, row) in nodes.iter().zip(rows) {
        lines.push(row);
        lines.extend(node.waiting.iter().map(|reason| format!("    {reason}")));
    }
    lines
}

fn addons(addons: &[AddonStatus]) -> Vec<String> {
    let row = |addon: &AddonStatus| {
        [addon.name.to_string(), format!("{:?}", addon.state).to_lowercase(), addon.message.clone()]
    };
    if addons.is_empty() { Vec::new() } else { headed(["ADD-ON", "STATE", ""], addons.iter().map(row)) }
}

pub fn revoked(nodes: &[Revocation]) -> String {
    let line = |node: &Revocation| {
        format!("{} is revoked, and has lost its roles. Its certificates last until {}.\n", node.name, node.until)
    };
    let cure = "Kubernetes lets any kubelet's certificate read Services, and in 1.31 pods too. Only rotating the CA ends \
        that sooner: `kubestead rotate ca`.";
    if nodes.is_empty() { String::new() } else { nodes.iter().map(line).collect::<String>() + cure }
}

/// Formats the status as text. The overall verdict comes last, so that it is still in view when the output has
/// scrolled.
pub fn text(status: &Status) -> String {
    let verdict = match status.waiting.first() {
        Some(reason) if reason.ends_with(kubestead_plan::NO_CLUSTER) => {
            "The cluster does not exist. `kubestead apply` makes it.".into()
        }
        Some(reason) => format!("The cluster is not healthy: {reason}"),
        None => format!("The cluster is {}.", if status.healthy { "healthy" } else { "not healthy" }),
    };
    let certificates = if status.certificates.is_empty() { Vec::new() } else { certificates(&status.certificates) };
    let age = |seconds: i64| if seconds < 60 { "less than a minute".into() } else { time_left(seconds) };
    let backup = match &status.backup {
        Some(last) => format!("The last backup is {} old, on {}.", age(last.age_seconds), last.node),
        None if status.certificates.is_empty() => String::new(),
        None => "No node that answers has a backup yet.".into(),
    };
    let notes: Vec<String> =
        [backup].into_iter().chain(status.warnings.iter().map(|warning| format!("warning: {warning}"))).collect();
    let parts = [
        certificates.join("\n"),
        revoked(&status.revoked),
        notes.join("\n").trim().into(),
        addons(&status.addons).join("\n"),
        nodes(&status.nodes).join("\n"),
        verdict,
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
