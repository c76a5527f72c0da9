//! The command `logs`, for one node or for several.

use std::process::{ExitCode, Stdio};

use anyhow::{Result, bail};
use kubestead_commands::logs::{Logs, follow, merged};
use kubestead_engine::workspace::read_cluster;
use kubestead_engine::{Event, Ui};
use kubestead_protocol::JournalQuery;
use kubestead_spec::node::Component;
use kubestead_spec::{BadInput, yaml};

use super::Cli;
use crate::{arguments, handover, output};

/// Takes the component off the end of the words, if they name one after a node. A last word that only resembles a
/// component is a typing mistake, unless `is_node` knows it.
fn take_component(words: &mut Vec<String>, is_node: impl Fn(&str) -> bool) -> Result<Option<Component>> {
    let [_, .., last] = words.as_slice() else { return Ok(None) };
    match last.parse::<Component>() {
        Ok(component) => {
            words.pop();
            Ok(Some(component))
        }
        Err(unknown) if yaml::nearest(last, Component::ALL.map(Component::name)).is_some() && !is_node(last) => {
            bail!(BadInput(unknown))
        }
        Err(_) => Ok(None),
    }
}

impl Cli<'_> {
    pub(super) async fn logs(&self, options: arguments::Logs) -> Result<ExitCode> {
        let mut nodes = options.words;
        // Generated names begin with the cluster's, which may itself resemble a component's.
        let is_node = |word: &str| match read_cluster(&self.file()) {
            Ok(file) => {
                word.starts_with(&format!("{}-", file.cluster.name()))
                    || file.cluster.nodes().iter().any(|node| node.name.as_str() == word)
            }
            Err(_) => self.is_on_node(),
        };
        let component = take_component(&mut nodes, is_node)?;
        let query = JournalQuery { component, lines: options.lines, since: options.since, sortable: false };
        let viewpoint = self.viewpoint(self.terminal.clone()).await?;
        let warn = |text: &str| self.terminal.event(Event::Warning(text));

        if let [node] = nodes.as_slice() {
            match viewpoint.logs(node, query, options.follow).await? {
                Logs::Text(text) => output::text(&text)?,
                Logs::Program(mut journal) => {
                    journal.command.stdin(Stdio::null());
                    return handover::run(journal).await;
                }
            }
        } else if options.follow {
            // The signal is caught so that the connections to the hosts are closed, and their folders removed.
            tokio::select! {
                biased;
                interrupted = tokio::signal::ctrl_c() => interrupted?,
                ended = follow(&viewpoint, &nodes, query, output::text, warn) => ended?,
            }
        } else {
            let (text, failures) = merged(&viewpoint, &nodes, query).await?;
            output::text(&text)?;
            failures.iter().for_each(|failure| warn(&format!("{failure:#}")));
            if !failures.is_empty() {
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> Result<(String, Option<Component>)> {
        let mut words: Vec<String> = text.split(' ').map(Into::into).collect();
        let component = take_component(&mut words, |word| word == "etcd2")?;
        Ok((words.join(" "), component))
    }

    #[test]
    fn only_a_last_word_after_a_node_is_a_component() {
        assert_eq!(split("a kubelet").unwrap(), ("a".into(), Some(Component::Kubelet)));
        assert_eq!(split("a b etcd").unwrap(), ("a b".into(), Some(Component::Etcd)));
        assert_eq!(split("a demo-w-1").unwrap(), ("a demo-w-1".into(), None));
        assert_eq!(split("etcd").unwrap(), ("etcd".into(), None));
        assert_eq!(split("etcd1 etcd2").unwrap(), ("etcd1 etcd2".into(), None));
        assert!(split("a kubelte").unwrap_err().is::<BadInput>());
    }
}
