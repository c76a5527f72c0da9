//! Gives the import the hosts' variables, and reports those that it cannot use or never asks for.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::yaml::{Kind, Node};
use serde_json::Value;

use crate::ansible::Host;
use crate::draft::{Draft, few};
use crate::source::VAULT;

const PASSWORDS: &str = "left out: Kubestead logs in with a key, and needs sudo without a password";
const SSH_OPTIONS: &str = "left out: put these options in your OpenSSH configuration";

#[derive(Default)]
pub struct Reader {
    read: BTreeSet<&'static str>,
    /// The hosts that each note applies to, keyed by the note's setting and reason.
    notes: BTreeMap<(String, String), Vec<String>>,
}

/// Converts a value to JSON, keeping every scalar as the text that was typed. Fails with the reason if only Ansible can
/// know the value, because it is encrypted or a Jinja template.
fn plain(node: &Node) -> Result<Value, &'static str> {
    match &node.kind {
        _ if node.is_null() => Ok("".into()),
        Kind::Scalar { text, .. } if text.contains(VAULT) => Err("left out, since it is encrypted"),
        Kind::Scalar { text, .. } if text.contains("{{") || text.contains("{%") => {
            Err("left out, since it is a Jinja template")
        }
        Kind::Scalar { text, .. } => Ok(text.trim().into()),
        Kind::List(items) => items.iter().map(plain).collect(),
        Kind::Map(entries) => {
            entries.iter().map(|(key, value)| Ok((text(&plain(key)?).to_owned(), plain(value)?))).collect()
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn flag(value: &Value) -> Option<bool> {
    match text(value).to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Returns the items of a list, or of comma-separated text.
pub fn items(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.clone(),
        Value::String(own) => own.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Value::from).collect(),
        other => vec![other.clone()],
    }
}

impl Reader {
    /// Records a note about a host's setting. Hosts with the same setting and reason share one line of the report.
    pub fn note(&mut self, host: &Host, setting: &str, reason: impl Into<String>) {
        self.notes.entry((setting.into(), reason.into())).or_default().push(host.name.clone());
    }

    /// Returns a host's variable, and marks it as read. Returns `None` if it is unset or empty, and also, with a note,
    /// if it is encrypted or a template.
    pub fn get(&mut self, host: &Host, key: &'static str) -> Option<Value> {
        self.read.insert(key);
        let value = plain(&host.variables.get(key)?.value).map_err(|reason| self.note(host, key, reason)).ok()?;
        let is_empty = value == ""
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|own| own.is_empty());
        (!is_empty).then_some(value)
    }

    /// Parses a setting that may go by several names, of which the last that is set counts. If the value does not
    /// parse, a note says that it is not `what`.
    pub fn parsed<T>(
        &mut self,
        host: &Host,
        keys: &[&'static str],
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let (key, value) = keys.iter().filter_map(|key| Some((key, self.get(host, key)?))).collect::<Vec<_>>().pop()?;
        let parsed = value.as_str().and_then(parse);
        if parsed.is_none() {
            self.note(host, key, format!("left out, since it is not {what}"));
        }
        parsed
    }

    /// Returns a setting of the whole cluster, from the first host that has a value. Hosts that differ get a note.
    pub fn shared(&mut self, hosts: &[&Host], key: &'static str) -> Option<Value> {
        let values: Vec<_> = hosts.iter().map(|host| (*host, self.get(host, key))).collect();
        let (first, value) = values.iter().find(|(_, value)| value.is_some())?;
        for (host, _) in values.iter().filter(|(_, own)| own != value) {
            self.note(host, key, format!("the value of {} now holds for every node", first.name));
        }
        value.clone()
    }

    /// Adds the collected notes to the draft, and reports the variables that were never read. These take one line for
    /// each file, which has their names but not their values.
    pub fn report(self, hosts: &[&Host], draft: &mut Draft) {
        for ((setting, reason), mut names) in self.notes {
            names.dedup();
            draft.note(
                setting,
                if names.len() == hosts.len() { reason } else { format!("{reason} (on {})", few(names)) },
            );
        }
        let mut unread = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (key, variable) in
            hosts.iter().flat_map(|host| &host.variables).filter(|(key, _)| !self.read.contains(&***key))
        {
            match key.strip_prefix("ansible_") {
                Some(rest) if rest.ends_with("pass") || rest.ends_with("password") => draft.note(&**key, PASSWORDS),
                Some("ssh_args" | "ssh_common_args" | "ssh_extra_args") => draft.note(&**key, SSH_OPTIONS),
                _ => drop(unread.entry(&variable.file).or_default().insert(key)),
            }
        }
        for (file, keys) in unread {
            draft.note(file, format!("these variables are left out: {}", Vec::from_iter(keys).join(", ")));
        }
    }
}
