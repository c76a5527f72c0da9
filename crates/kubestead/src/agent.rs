//! The commands that run on a node.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use kubestead_node::JoinOptions;
use kubestead_spec::layout;

use crate::arguments::{AgentTask, Global, Join};
use crate::progress::Terminal;

pub fn run(global: &Global, task: Option<AgentTask>, join: Join) -> Result<ExitCode> {
    // The journal adds the time and the name.
    tracing_subscriber::fmt().without_time().with_target(false).with_writer(std::io::stderr).init();
    // One thread is plenty, and keeps the agent small.
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4).build();
    match task {
        None => match join.bootstrap_config_name {
            None => runtime()?.block_on(kubestead_node::run(kubestead_control::run)),
            Some(config) => runtime()?.block_on(kubestead_node::join(JoinOptions {
                config,
                namespace: join.bootstrap_config_namespace,
                invitation: join.invitation.unwrap_or(Path::new(layout::INVITATION_FOLDER).join("invitation.json")),
                name: join.name,
                address: join.address,
                patience: global.timeout.duration(),
            })),
        },
        Some(AgentTask::Install) => runtime()?.block_on(kubestead_node::install()),
        Some(AgentTask::Balance) => runtime()?.block_on(kubestead_node::balancer::run()),
        Some(AgentTask::Connect { api: true, .. }) => kubestead_node::connect_api(),
        Some(AgentTask::Connect { wait, .. }) => kubestead_node::connect(Duration::from_secs(wait)),
        Some(AgentTask::Wipe { cluster }) => {
            Terminal::new(global.yes).confirm("Delete this node's pods and data for good?")?;
            let mounts = runtime()?.block_on(kubestead_node::wipe(cluster))?;
            // Each on a line of its own, whatever a login script has printed.
            mounts.iter().try_for_each(|mount| {
                crate::output::text(&format!("\n{} is a mount, so it and its data stay", mount.display()))
            })
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
