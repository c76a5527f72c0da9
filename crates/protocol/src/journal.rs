//! Which lines of a node's journal are wanted.

use jiff::Timestamp;
use kubestead_spec::node::Component;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct JournalQuery {
    pub component: Option<Component>,
    pub lines: Option<u32>,
    pub since: Option<Timestamp>,
    /// Whether each entry begins with its exact time in UTC, so that the journals of several nodes can be merged.
    pub sortable: bool,
}

impl JournalQuery {
    /// Returns the arguments of `journalctl` for this query.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = vec!["--no-pager".into(), "--quiet".into()];
        words.extend(self.component.map(|component| format!("--unit={}", component.unit())));
        words.extend(self.lines.map(|lines| format!("--lines={lines}")));
        words.extend(self.since.map(|since| format!("--since=@{}", since.as_second().max(0))));
        if self.sortable {
            words.extend(["--utc".into(), "--output=short-iso-precise".into()]);
        }
        words
    }
}
