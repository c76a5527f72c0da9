//! What a step sends to nodes, as far as the planner can know it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use kubestead_spec::Name;
use kubestead_spec::lock::Arch;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::roster::Roster;

use crate::Learned;

/// The document that the planner has built for a step. No output shows it.
#[derive(Debug, Clone, PartialEq)]
pub enum Payload {
    /// The spec of the node's next generation.
    Spec(PlannedSpec),
    /// The roster that the node is sent.
    Roster(Arc<PlannedRoster>),
}

#[derive(Clone, PartialEq)]
pub struct PlannedSpec {
    /// The spec, with hashes in place of its secrets. Nodes that are alike share one, so its name, address and pod
    /// range may be another node's, or placeholders.
    pub spec: Arc<NodeSpec>,
    /// The architecture of its binaries. A machine that the plan creates may turn out to have another.
    pub arch: Arch,
    /// Whether this is a new node's first spec, and a later step of the same plan is to change it.
    pub is_interim: bool,
    /// The cloud's values that the spec was built with.
    pub learned: Learned,
}

/// The spec is left out, since the user's own commands and flags in it may hold passwords.
impl fmt::Debug for PlannedSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlannedSpec")
            .field("arch", &self.arch)
            .field("is_interim", &self.is_interim)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct PlannedRoster {
    /// The roster of the nodes that were known when the plan was made.
    pub roster: Arc<Roster>,
    /// The nodes whose entries only the run can settle, since they leave or are new.
    pub unsettled: BTreeSet<Name>,
}
