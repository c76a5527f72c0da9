//! The errors that say that a run does not have the lease.

use kubestead_protocol::Holder;
use kubestead_spec::Diagnostic;

/// Why a run may no longer have the lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.diagnostic())]
pub(crate) enum Lapsed {
    Suspended,
    Superseded,
    Unanswered,
}

impl Lapsed {
    pub fn diagnostic(&self) -> Diagnostic {
        match self {
            Self::Suspended => Diagnostic::new(
                "this run was suspended for so long that another may have changed the cluster",
                "run this again",
            ),
            Self::Superseded => Diagnostic::new("another run may have had the lease meanwhile", "run this again"),
            Self::Unanswered => Diagnostic::new(
                "the lease is lost, since most control-plane agents have stopped answering",
                "run this again once they are back",
            ),
        }
    }
}

/// Whether an error means that the run must not go on with what it has observed.
pub fn is_lost(error: &anyhow::Error) -> bool {
    error.is::<Lapsed>() || error.is::<LeaseHeld>()
}

/// Another run has the lease.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnostic())]
pub(crate) struct LeaseHeld(pub Holder);

impl LeaseHeld {
    pub fn diagnostic(&self) -> Diagnostic {
        Diagnostic::new(
            format!("the cluster is being changed by {}", self.0),
            "wait for it to end, or stop it; the lease ends with it",
        )
    }
}
