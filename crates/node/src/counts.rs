//! What the agent counts for its metrics.

use std::collections::BTreeMap;

use kubestead_spec::node::Component;
use tokio::time::Instant;

/// The kind of thing that was repaired.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Drift {
    File,
    Binary,
    Certificate,
    Unit,
    Network,
    Kernel,
}

impl Drift {
    pub const ALL: [Self; 6] = [Self::File, Self::Binary, Self::Certificate, Self::Unit, Self::Network, Self::Kernel];

    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Binary => "binary",
            Self::Certificate => "certificate",
            Self::Unit => "unit",
            Self::Network => "network",
            Self::Kernel => "kernel",
        }
    }
}

/// The agent's counters, which start at zero when the agent starts.
pub(crate) struct Counts {
    pub passes: u64,
    pub last_pass: Instant,
    pub renewals: u64,
    pub repairs: BTreeMap<Drift, u64>,
    pub restarts: BTreeMap<Component, u64>,
}

impl Default for Counts {
    fn default() -> Self {
        let repairs = Drift::ALL.map(|kind| (kind, 0)).into();
        Self { passes: 0, last_pass: Instant::now(), renewals: 0, repairs, restarts: BTreeMap::new() }
    }
}
