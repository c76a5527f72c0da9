//! Decides which scenarios a run asks for.

use super::scenario::Scenario;

/// Returns whether this run has time for the long scenarios. `scripts/soak` says so with `LONG_SCENARIOS`.
pub fn long() -> bool {
    std::env::var_os("LONG_SCENARIOS").is_some()
}

pub(super) struct Selection {
    /// A scenario is chosen if `test::scenario` contains one of these names. If the list is empty, every scenario is
    /// chosen.
    pub names: Vec<String>,
    /// If this is false, a long scenario is chosen only by its function's whole name.
    pub includes_long: bool,
}

impl Selection {
    /// Takes the names from `SCENARIOS`, in which spaces separate them.
    pub fn from_environment() -> Self {
        let names = std::env::var("SCENARIOS").unwrap_or_default();
        Self { names: names.split_whitespace().map(String::from).collect(), includes_long: long() }
    }

    /// Returns the positions of the chosen scenarios, without those that they need.
    pub fn choose<S>(&self, test: &str, scenarios: &[Scenario<S>]) -> Vec<usize> {
        (0..scenarios.len()).filter(|index| self.wants(test, &scenarios[*index])).collect()
    }

    fn wants<S>(&self, test: &str, scenario: &Scenario<S>) -> bool {
        let full_name = format!("{test}::{}", scenario.name);
        if scenario.is_long() && !self.includes_long {
            return self.names.iter().any(|name| *name == full_name || full_name.ends_with(&format!("::{name}")));
        }
        self.names.is_empty() || self.names.iter().any(|name| full_name.contains(name))
    }
}
