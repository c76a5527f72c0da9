//! The commands that run on a node.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::arguments::AgentTask;

pub fn run(task: Option<AgentTask>) -> Result<ExitCode> {
    // The journal adds the time and the name.
    tracing_subscriber::fmt().without_time().with_target(false).with_writer(std::io::stderr).init();
    // One thread is plenty, and keeps the agent small.
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4).build();
    match task {
        None => runtime()?.block_on(kubestead_node::run()),
        Some(AgentTask::Install) => runtime()?.block_on(kubestead_node::install()),
        Some(AgentTask::Balance) => runtime()?.block_on(kubestead_node::balancer::run()),
        Some(AgentTask::Connect { api: true, .. }) => kubestead_node::connect_api(),
        Some(AgentTask::Connect { wait, .. }) => kubestead_node::connect(Duration::from_secs(wait)),
        Some(AgentTask::Wipe { cluster }) => {
            let mounts = runtime()?.block_on(kubestead_node::wipe(cluster))?;
            // Each on a line of its own, whatever a login script has printed.
            mounts.iter().try_for_each(|mount| {
                crate::output::text(&format!("\n{} is a mount, so it and its data stay", mount.display()))
            })
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
