//! What a run has found out about namespaces and about the pods of add-ons.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_k8s::Namespace;
use kubestead_spec::Name;
use kubestead_spec::cluster::PodSecurity;

use super::levels::level_of;
use super::standards::Needs;

/// What a run has seen of the cluster's namespaces.
#[derive(Debug, Clone, Default)]
pub struct Namespaces {
    /// Every Namespace object, by its name.
    pub objects: BTreeMap<String, Namespace>,
    /// The levels that the namespaces' workloads need. This is filled in only if [`super::needs_survey`] returns true.
    pub needs: Needs,
    /// Those of the [`super::departed_addons`] that are still in the cluster.
    pub remaining_addons: BTreeSet<Name>,
}

/// What the objects of one add-on mean for Pod Security.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AddonPods {
    pub needs: Needs,
    /// The levels that the add-on's own Namespace objects set, by their names.
    pub(super) labels: BTreeMap<String, PodSecurity>,
}

impl AddonPods {
    /// Records the level that one of the add-on's Namespace objects sets, if it sets one.
    pub fn add_namespace(&mut self, name: &str, object: &Namespace) {
        self.labels.extend(level_of(object).map(|level| (name.to_owned(), level)));
    }
}
