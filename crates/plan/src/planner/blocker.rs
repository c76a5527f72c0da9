//! Why a rule cannot return its steps.

use kubestead_spec::VersionRequest;

use crate::Refusal;

#[derive(Debug)]
pub enum Blocker {
    /// The user must change the file or the cluster first.
    Refused(Refusal),
    /// The steps depend on a release that cannot be guessed, so they wait until it has been locked.
    NotLocked(VersionRequest),
}

impl From<Refusal> for Blocker {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// A plan that has no step to lock a release is refused for the lack of one.
impl From<Blocker> for Refusal {
    fn from(blocker: Blocker) -> Self {
        match blocker {
            Blocker::Refused(refusal) => refusal,
            Blocker::NotLocked(release) => {
                Self::new(format!("Kubernetes {release} is not locked yet"), "run `kubestead apply`")
            }
        }
    }
}
