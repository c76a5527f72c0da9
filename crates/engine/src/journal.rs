//! Reads a node's journal.

use anyhow::Result;
use kubestead_protocol::call;
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_sys::process;

use crate::run::Run;

pub struct LogOptions {
    pub component: Option<Component>,
    pub lines: Option<u32>,
    pub follow: bool,
}

impl LogOptions {
    /// Returns the `journalctl` command line for these options.
    pub fn command(&self) -> Vec<String> {
        let mut words = vec!["journalctl".into(), "--no-pager".into(), "--quiet".into()];
        words.extend(self.component.map(|component| format!("--unit={}", component.unit())));
        words.extend(self.lines.map(|lines| format!("--lines={lines}")));
        if self.follow {
            words.push("--follow".into());
        }
        words
    }
}

pub async fn log_lines(run: &Run, node: &Name, options: &LogOptions) -> Result<String> {
    if run.cluster().is_pulled() || run.links.is_forwarded(node) || !run.caller.is_command_line() {
        return run.links.ask(node, &call::logs(options.component, options.lines.unwrap_or(u32::MAX))).await;
    }
    let command = options.command();
    let arguments: Vec<&str> = command.iter().map(String::as_str).collect();
    run.provider.transport(node).await?.run(&arguments, &[], process::QUICK).await
}

/// Returns a component's last log lines, to append to an error. They come from the last process that exited by
/// itself, if there is one, since after a rollback the journal goes on with a healthy process.
pub(crate) async fn last_lines(run: &Run, node: &Name, component: Option<Component>) -> String {
    let Some(component) = component else { return String::new() };
    let options = LogOptions { component: Some(component), lines: Some(1000), follow: false };
    let Ok(journal) = log_lines(run, node, &options).await else { return String::new() };
    let lines: Vec<&str> = journal.lines().collect();
    let is_own = |line: &&str| line.contains(&format!(" {component}["));
    let ended = lines.iter().rposition(|line| !is_own(line) && line.contains("Main process exited"));
    let own: Vec<&str> = lines[..ended.unwrap_or(lines.len())].iter().copied().filter(is_own).collect();
    let shown = if own.is_empty() { &lines } else { &own };
    format!("\nthe last lines from {component}:\n{}", shown[shown.len().saturating_sub(10)..].join("\n"))
}
