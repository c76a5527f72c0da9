//! What applying objects does to a cluster.

use std::fmt;

use anyhow::Result;
use kubestead_plan::{Change, Setting};
use serde_json::Value;

use crate::{Id, claims, diff};

#[derive(Debug, Default)]
pub struct Effect {
    pub changes: Vec<Change>,
    /// Whether an object is deleted, either for good or to be recreated.
    pub deletes: bool,
    /// The claims that the cluster deletes because a StatefulSet is scaled down.
    pub lost_claims: Vec<Id>,
}

/// The error for an edit that would delete claims without the user's consent.
#[derive(Debug)]
pub(crate) struct LosesClaims(Vec<Id>);

impl fmt::Display for LosesClaims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let claims: Vec<String> = self.0.iter().map(Id::to_string).collect();
        write!(f, "fewer replicas would delete {}; `kubestead plan` says how to agree to that", claims.join(", "))
    }
}

impl std::error::Error for LosesClaims {}

impl Effect {
    pub(crate) fn of_creation(id: &Id) -> Self {
        Self { changes: vec![Change::live(Setting::object(id), None, Some("new".into()))], ..Self::default() }
    }

    pub(crate) fn of_new_run(job: &Id) -> Self {
        let change =
            Change::live(Setting::object(job), Some("as it was".into()), Some("made anew, and run once".into()));
        Self { changes: vec![change], deletes: true, ..Self::default() }
    }

    pub(crate) fn of_edit(id: &Id, live: &Value, would_be: &Value, hidden: bool) -> Self {
        let lost_claims = claims::scaled_away(id, live, would_be);
        Self { changes: diff::changes(id, live, would_be, hidden), deletes: false, lost_claims }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.changes.extend(other.changes);
        self.deletes |= other.deletes;
        self.lost_claims.extend(other.lost_claims);
    }

    pub(crate) fn require_no_loss(&self) -> Result<()> {
        if self.lost_claims.is_empty() { Ok(()) } else { Err(LosesClaims(self.lost_claims.clone()).into()) }
    }
}
