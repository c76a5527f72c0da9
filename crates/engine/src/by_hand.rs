//! What an administrator does to machines by hand: running commands, reading logs and switching power.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, StreamExt};
use kubestead_plan::{Machine, MachineState, Observed};
use kubestead_protocol::Request;
use kubestead_providers::Transport;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;
use kubestead_spec::{BadInput, Diagnostic, Name, yaml};
use kubestead_sys::process;
use tokio::process::Command;

use crate::{Engine, PARALLEL, lease};

/// A program that takes over the terminal.
pub struct Handover {
    pub command: Command,
    /// Whether the program needs this process and its engine to stay alive. If not, it may replace the process by exec.
    pub needs_us: bool,
    /// An in-memory file that must stay open while the program runs.
    pub memory: Option<File>,
}

pub struct LogOptions {
    pub component: Option<Component>,
    pub lines: Option<u32>,
    pub follow: bool,
}

pub enum Logs {
    Program(Handover),
    /// Log lines from the agent of a node that has no login, such as one that joined by a token.
    Text(String),
}

impl LogOptions {
    fn command(&self) -> Vec<String> {
        let mut words = vec!["journalctl".into(), "--no-pager".into(), "--quiet".into()];
        words.extend(self.component.map(|component| format!("--unit={}", component.unit())));
        words.extend(self.lines.map(|lines| format!("--lines={lines}")));
        words.extend(self.follow.then(|| "--follow".into()));
        words
    }
}

fn words(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}

impl Engine {
    /// Returns the provider's machines, after checking that they belong to this cluster.
    pub(crate) async fn own_machines(&self) -> Result<Observed> {
        let observed = self.glance_at_provider().await?;
        ensure!(
            observed.owner.is_some() && !observed.machines.is_empty(),
            Diagnostic::new(format!("the cluster {} has no machines", self.cluster().name()), "run `kubestead apply`")
        );
        self.require_ours(&observed)?;
        Ok(observed)
    }

    pub(crate) fn find(&self, observed: &Observed, node: &str) -> Result<Name> {
        if let Some(name) = observed.machines.keys().find(|name| name.as_str() == node) {
            return Ok(name.clone());
        }
        ensure!(
            self.cluster().nodes().iter().all(|declared| declared.name.as_str() != node),
            Diagnostic::new(format!("{node} does not exist yet"), "run `kubestead apply`")
        );
        let names = || observed.machines.keys().map(Name::as_str);
        let cure =
            match names().find(|name| name.ends_with(&format!("-{node}"))).or_else(|| yaml::nearest(node, names())) {
                Some(name) => format!("did you mean {name}?"),
                None => "`kubestead status` lists the nodes".into(),
            };
        bail!(BadInput::new(format!("there is no node {node:?}"), cure))
    }

    pub(crate) async fn running(&self, observed: &Observed, node: &Name) -> Result<Transport> {
        let stopped = observed.machines.get(node).is_none_or(|machine| matches!(machine.state, MachineState::Stopped));
        ensure!(
            !stopped,
            Diagnostic::new(format!("{node} is stopped"), format!("run `kubestead machine start {node}`"))
        );
        self.provider.transport(node).await
    }

    /// Returns the local command that runs `arguments` as root on a node.
    pub async fn exec(&self, node: &str, arguments: &[String], terminal: bool) -> Result<Handover> {
        let observed = match self.cluster().spec.provider.borrows() {
            // The login is the user's own, so no other host has to be asked, and this host need not be a node yet.
            true => {
                let machine = |node: NodeDecl<'_>| (node.name, Machine::new(None, MachineState::Blank));
                Observed { machines: self.cluster().nodes().into_iter().map(machine).collect(), ..Observed::default() }
            }
            false => self.own_machines().await?,
        };
        let name = match self.find(&observed, node) {
            Err(_) if self.joined(node).await.is_some() => {
                bail!(BadInput::new(
                    format!("{node} joined by a token, and Kubestead has no login there"),
                    "use your own; `logs`, `pause` and `resume` work"
                ))
            }
            found => found?,
        };
        let transport = self.running(&observed, &name).await?;
        // The command runs through a shell, so that a missing program gives the usual message and exit status.
        let command = transport.shell(r#"exec "$@""#, &words(arguments), terminal);
        Ok(Handover { command, needs_us: transport.needs_us(), memory: None })
    }

    /// Returns the name if the node is not in the file and has joined by a token. Its agent can be called afterwards.
    async fn joined(&self, node: &str) -> Option<Name> {
        let name: Name =
            node.parse().ok().filter(|name| self.cluster().nodes().iter().all(|declared| declared.name != *name))?;
        self.observe_machines().await.ok()?.is_joined(&name).then_some(name)
    }

    pub async fn logs(&self, node: &str, options: &LogOptions) -> Result<Logs> {
        if self.cluster().is_pulled() {
            ensure!(
                !options.follow,
                BadInput::new("with no login, a journal cannot be followed", "leave out --follow")
            );
            let name = self.find(&self.observe_machines().await?, node)?;
            return self.log_lines(&name, options).await.map(Logs::Text);
        }
        match self.joined(node).await {
            Some(_) if options.follow => bail!(BadInput::new(
                format!("{node} joined by a token, so its journal cannot be followed"),
                "leave out --follow"
            )),
            Some(name) => self.log_lines(&name, options).await.map(Logs::Text),
            None => self.exec(node, &options.command(), false).await.map(Logs::Program),
        }
    }

    pub(crate) async fn log_lines(&self, node: &Name, options: &LogOptions) -> Result<String> {
        if self.cluster().is_pulled() || self.links.is_forwarded(node) || !self.caller.is_command_line() {
            let request = Request::Logs { component: options.component, lines: options.lines.unwrap_or(u32::MAX) };
            return Ok(String::from_utf8_lossy(&self.links.exchange(node, &request, &[]).await?.1).into_owned());
        }
        self.provider.transport(node).await?.run(&words(&options.command()), &[], process::QUICK).await
    }

    /// Switches the power of machines on or off, all at once. `consent` is called after the names have been checked.
    pub async fn power(&self, nodes: &[String], on: bool, consent: impl FnOnce() -> Result<()>) -> Result<Vec<Name>> {
        if self.cluster().spec.provider.borrows() {
            bail!(BadInput::new("this provider cannot switch the power of your own hosts", "use their console"));
        }
        let observed = self.own_machines().await?;
        let mut nodes = nodes.iter().map(|node| self.find(&observed, node)).collect::<Result<Vec<_>>>()?;
        nodes.sort();
        nodes.dedup();
        consent()?;
        // Switching off takes no claim, so that it waits for no other run, as with a real machine.
        let _claim = if on { Some(self.provider.claim(&lease::holder("machine start"))?) } else { None };
        if on && observed.provider_work.is_some() {
            self.provider.check()?;
            self.provider.machines()?.prepare(self.secrets()?.cluster_id).await?;
        }
        let switch = async |node: &Name| {
            if on { self.provider.machines()?.start(node).await } else { self.provider.machines()?.stop(node).await }
        };
        self.on_each(&nodes, switch).await.map(|()| nodes)
    }

    pub(crate) async fn on_each(&self, nodes: &[Name], work: impl AsyncFn(&Name) -> Result<()>) -> Result<()> {
        let work = async |node| work(node).await.with_context(|| format!("on {node}"));
        crate::failure::summarise(
            stream::iter(nodes).map(work).buffered(PARALLEL).filter_map(async |result| result.err()).collect().await,
        )
    }
}
