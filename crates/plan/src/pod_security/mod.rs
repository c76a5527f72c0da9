//! Pod Security: which namespaces need a label, and whether the pods of add-ons would be admitted.
//!
//! The API servers enforce one level in every namespace that has no label. Before that level rises, the workloads are
//! surveyed, and each namespace whose pods would be refused gets a label. A record in the cluster says for which level
//! that has been done, so a restore of older data brings another survey.

mod addons;
mod labels;
mod standards;

use std::collections::{BTreeMap, BTreeSet};

use kubestead_k8s::{ConfigMap, Namespace};
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, PodSecurity};

pub use self::addons::AddonPods;
pub(crate) use self::addons::check_addons;
pub(crate) use self::labels::writes;
pub use self::labels::{Label, departed_addons};
pub use self::standards::{Need, Needs, WORKLOAD_LISTS};
use crate::nodespec::tenants::enforced_level;
use crate::{Api, Observed};

/// The API servers admit every pod in this namespace, whatever its labels say.
pub const EXEMPT_NAMESPACE: &str = "kube-system";
/// The path of the record. It must be written after the labels.
pub const RECORD: &str = "/api/v1/namespaces/kubestead-system/configmaps/pod-security";

/// What a run has seen of the cluster's namespaces.
#[derive(Debug, Clone, Default)]
pub struct Namespaces {
    /// Every Namespace object, by its name.
    pub objects: BTreeMap<String, Namespace>,
    /// The levels that the namespaces' workloads need. This is filled in only if [`needs_survey`] returns true.
    pub needs: Needs,
    /// Those of the [`departed_addons`] that are still in the cluster.
    pub remaining_addons: BTreeSet<Name>,
}

fn parse_level(text: &str) -> Option<PodSecurity> {
    serde_json::from_value(text.into()).ok()
}

/// Returns the level that every pod in a namespace with no label is known to meet.
fn settled_level(observed: &Observed, api: &Api) -> PodSecurity {
    let record = api.object::<ConfigMap>(RECORD).unwrap_or_default();
    let recorded = record.text("level").and_then(parse_level).unwrap_or(PodSecurity::Privileged);
    observed.specs().filter_map(enforced_level).fold(recorded, PodSecurity::min)
}

/// Returns whether the cluster may have workloads that the file's level would refuse.
pub fn needs_survey(cluster: &Cluster, observed: &Observed, api: &Api) -> bool {
    settled_level(observed, api) < cluster.pod_security()
}
