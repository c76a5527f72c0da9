//! Reads a node's journal.

use anyhow::Result;
use kubestead_protocol::{JournalQuery, call};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_sys::process;

use crate::run::Run;

/// Returns whether only its agent can give a node's journal, because this run has no login there.
fn is_read_by_agent(run: &Run, node: &Name) -> bool {
    run.cluster().is_pulled() || run.links.is_forwarded(node) || !run.caller.is_command_line()
}

pub async fn log_lines(run: &Run, node: &Name, query: JournalQuery) -> Result<String> {
    if is_read_by_agent(run, node) {
        // Agents of an earlier release know only the plainer request.
        let is_plain = query.since.is_none() && !query.sortable;
        let call =
            if is_plain { call::logs(query.component, query.lines.unwrap_or(u32::MAX)) } else { call::journal(query) };
        return run.links.ask(node, &call).await;
    }
    let arguments = query.arguments();
    let command: Vec<&str> = ["journalctl"].into_iter().chain(arguments.iter().map(String::as_str)).collect();
    run.provider.transport(node).await?.run(&command, &[], process::QUICK).await
}

/// Returns a component's last log lines, to append to an error. They come from the last process that exited by
/// itself, if there is one, since after a rollback the journal goes on with a healthy process.
pub(crate) async fn last_lines(run: &Run, node: &Name, component: Option<Component>) -> String {
    let Some(component) = component else { return String::new() };
    let query = JournalQuery { component: Some(component), lines: Some(1000), ..JournalQuery::default() };
    let Ok(journal) = log_lines(run, node, query).await else { return String::new() };
    let lines: Vec<&str> = journal.lines().collect();
    let is_own = |line: &&str| line.contains(&format!(" {component}["));
    let ended = lines.iter().rposition(|line| !is_own(line) && line.contains("Main process exited"));
    let own: Vec<&str> = lines[..ended.unwrap_or(lines.len())].iter().copied().filter(is_own).collect();
    let shown = if own.is_empty() { &lines } else { &own };
    format!("\nthe last lines from {component}:\n{}", shown[shown.len().saturating_sub(10)..].join("\n"))
}
