//! What one pass found and did.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use kubestead_protocol::Status;
use kubestead_render::Probe;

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

/// How much of the host should already be correct. A change to such a part counts as a repair.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Expected {
    /// Nothing has to be correct yet, because the generation, the roster or a fact is new.
    #[default]
    Nothing,
    /// Only what is on disk should be correct, because the agent has just started, and perhaps the host has too.
    Disk,
    Everything,
}

#[derive(Default)]
pub(super) struct Findings {
    pub status: Status,
    /// The probes that failed. The next pass starts as soon as one of them passes.
    pub pending: BTreeSet<Probe>,
    /// Whether something failed that no probe can check, so that the agent has to try it again.
    pub retry: bool,
    /// Whether the next pass should come soon, because a unit is restarting and no probe can tell its old process from
    /// its new one.
    pub soon: bool,
    /// Whether a job is running. A job has a timeout of its own.
    pub working: bool,
    pub expected: Expected,
    pub repairs: Vec<(Drift, String)>,
    /// The files that this pass has written.
    pub written: BTreeSet<PathBuf>,
    /// Reasons to wait that may be mere results of the other reasons, and so are listed after them.
    pub last: Vec<String>,
}

impl Findings {
    pub fn wait(&mut self, reason: impl Into<String>) {
        self.status.waiting.push(reason.into());
    }

    pub fn wait_last(&mut self, reason: impl Into<String>) {
        self.last.push(reason.into());
    }

    /// Records a failure that the user must fix. From `tries`, a waiting run can tell whether the failure is new.
    pub fn block(&mut self, reason: String, tries: u32) {
        self.status.blocked.get_or_insert((reason.clone(), tries));
        self.wait(reason);
    }

    /// Records an error as a reason to wait, so that one failed part of the pass does not stop the other parts.
    pub fn attempt<T>(&mut self, result: Result<T>) -> Option<T> {
        self.retry |= result.is_err();
        result.map_err(|error| self.wait(format!("{error:#}"))).ok()
    }

    pub fn repaired(&mut self, kind: Drift, what: String) {
        tracing::warn!("repair: {what}");
        self.repairs.push((kind, what));
    }

    /// Logs a change, and counts it as a repair if that part of the host should already have been correct.
    pub fn changed(&mut self, kind: Drift, what: String) {
        let outlasts_a_boot = matches!(kind, Drift::File | Drift::Binary | Drift::Certificate);
        if self.expected >= if outlasts_a_boot { Expected::Disk } else { Expected::Everything } {
            self.repaired(kind, what);
        } else {
            tracing::info!("{what}");
        }
    }

    /// Records the result of `files::ensure`, or of a similar function that returns whether it wrote the file.
    pub fn wrote(&mut self, path: &str, result: Result<bool>) {
        if self.attempt(result) == Some(true) {
            self.written.insert(path.into());
            self.changed(Drift::File, format!("wrote {path}"));
        }
    }
}
