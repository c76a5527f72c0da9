//! What a control-plane node holds in place of the user's secrets file.

use anyhow::{Context, Result};
use kubestead_pki::Secrets;
use kubestead_protocol::call;
use kubestead_providers::inside::own_agent;
use kubestead_spec::Name;
use kubestead_spec::roster::Roster;
use kubestead_sys::process;

/// The name, secrets and roster that this node's agent holds.
pub struct OwnNode {
    pub node: Name,
    pub secrets: Secrets,
    pub recipients: Vec<String>,
    pub roster: Roster,
}

impl OwnNode {
    pub async fn ask() -> Result<Self> {
        let mut agent = own_agent().await?;
        let secrets = agent.ask(&call::get_secrets(), process::QUICK).await?;
        let secrets = Secrets::from_value(serde_json::from_slice(&secrets).unwrap_or_default())?;
        let report = agent.ask(&call::last_report(), process::QUICK).await?;
        let roster = agent.ask(&call::get_roster(), process::QUICK).await?.context("this node has no roster yet")?;
        let spec = report.generation.context("this node is not configured yet")?.spec;
        let roster = roster.open(secrets.cluster_id, &secrets.trusted_signers()?)?;
        Ok(Self {
            node: spec.name,
            secrets,
            recipients: spec.backup.map(|backup| backup.recipients).unwrap_or_default(),
            roster,
        })
    }
}
