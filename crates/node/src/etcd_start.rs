//! The guard on etcd's first start.
//!
//! etcd reads its `initial-cluster` settings only when it finds no data. They describe the cluster to found or
//! to join until this member has had data, and from then on a cluster that cannot be joined. So a member that
//! loses its data fails to start, even when systemd starts it with no agent watching.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use kubestead_pki::Signed;
use kubestead_spec::Name;
use kubestead_spec::layout;
use kubestead_spec::node::NodeSpec;
use kubestead_sys::files;

use crate::{Agent, etcd, halt};

pub(crate) fn initial_cluster(members: &BTreeMap<Name, Ipv4Addr>) -> String {
    members.iter().map(|(name, address)| format!("{name}={}", etcd::peer_url(*address))).collect::<Vec<_>>().join(",")
}

/// Prevents etcd from starting empty, by recording that this member has had data even if no pass has seen any.
pub(crate) fn bar_empty_start(agent: &Agent) -> Result<()> {
    agent.state().note_etcd_data()?;
    let Some(generation) = agent.generation() else { return Ok(()) };
    files::write(&agent.root.at(layout::ETCD_ENVIRONMENT), unjoinable(&generation.spec), files::PRIVATE)
}

pub(crate) fn unjoinable(spec: &NodeSpec) -> String {
    environment("existing", &[(spec.name.clone(), spec.address)].into(), "none")
}

pub(crate) fn environment(state: &str, members: &BTreeMap<Name, Ipv4Addr>, token: &str) -> String {
    let variables = [("", initial_cluster(members)), ("_STATE", state.into()), ("_TOKEN", token.into())];
    variables
        .iter()
        .map(|(suffix, value)| format!("ETCD_INITIAL_CLUSTER{suffix}={}\n", kubestead_spec::shell_quote(value)))
        .collect()
}

/// Accepts a record that tells this member to found or to join a cluster. If etcd has removed the member, its old data
/// is first moved aside.
pub(crate) async fn enlist(agent: &Agent, record: Signed) -> Result<()> {
    if !agent.state().must_start_over(&record)? {
        return agent.change(|state| state.found(record));
    }
    let _hold = halt::hold(agent).await?;
    halt::kill_control_plane(&agent.root).await?;
    let data = agent.root.at(layout::ETCD_DATA).join("member");
    let aside = agent.root.at(layout::ETCD_DATA).join("member.removed");
    if data.exists() {
        files::remove_tree(&aside)?;
        std::fs::rename(&data, &aside).and_then(|()| files::sync_parent(&aside))?;
    }
    agent.upkeep().damage = None;
    agent.change(|state| state.found(record))
}
