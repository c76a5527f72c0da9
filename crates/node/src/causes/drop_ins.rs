//! The drop-ins that change one of our units.

use kubestead_spec::node::Component;

use crate::{Root, systemd};

/// The settings whose values are shown. Any other value may hold a secret.
const LIMITS: [&str; 6] = ["MemoryMax", "MemoryLimit", "MemoryHigh", "CPUQuota", "TasksMax", "LimitNOFILE"];

pub(super) struct DropIn {
    pub path: String,
    /// The names and values that it sets. This is empty if the file has gone and systemd has not been told.
    settings: Vec<(String, String)>,
}

impl DropIn {
    pub fn new(path: String, text: &str) -> Self {
        // A line that ends in a backslash continues its value on the next.
        let text = text.replace("\\\n", " ");
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let pairs = pairs.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()));
        Self { path, settings: pairs.filter(|(name, _)| name.chars().all(|c| c.is_ascii_alphanumeric())).collect() }
    }

    /// Returns whether someone has put it there for this host or for our units. A distribution's drop-in for all
    /// services is on healthy hosts too.
    pub fn is_local(&self) -> bool {
        self.path.starts_with("/etc/") || self.path.contains("/kubestead-")
    }

    /// Returns its path, with the names of its settings and the values of its limits.
    pub fn describe(&self) -> String {
        let mut shown: Vec<String> = Vec::new();
        for (name, value) in &self.settings {
            shown.push(if LIMITS.contains(&name.as_str()) { format!("{name}={value}") } else { name.clone() });
        }
        shown.dedup();
        if shown.is_empty() { self.path.clone() } else { format!("{} ({})", self.path, shown.join(", ")) }
    }
}

/// Returns a unit's drop-ins in the order in which they apply, or none if systemd does not answer.
pub(super) async fn of(root: &Root, component: Component) -> Vec<DropIn> {
    let read = |path: String| {
        let text = root.read(&path).unwrap_or_default();
        DropIn::new(path, &text)
    };
    systemd::drop_ins(component).await.unwrap_or_default().into_iter().map(read).collect()
}

/// Returns the drop-in whose limit on memory is in force, and that setting.
pub(super) fn memory_limit(drop_ins: &[DropIn]) -> Option<(&str, String)> {
    let settings = drop_ins.iter().flat_map(|own| own.settings.iter().map(move |setting| (own.path.as_str(), setting)));
    let (path, (name, value)) = settings.rev().find(|(_, (name, _))| name == "MemoryMax" || name == "MemoryLimit")?;
    (!value.is_empty() && value != "infinity").then(|| (path, format!("{name}={value}")))
}
