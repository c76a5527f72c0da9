//! Pod Security: which namespaces need a label, and whether the pods of add-ons would be admitted.
//!
//! The API servers enforce one level in every namespace that has no label. Before that level rises, the workloads are
//! surveyed, and each namespace whose pods would be refused gets a label. A record in the cluster says for which level
//! that has been done, so a restore of older data brings another survey.

mod addons;
mod findings;
mod labels;
mod levels;
mod standards;

use kubestead_k8s::ConfigMap;
use kubestead_spec::cluster::{Cluster, PodSecurity};

pub(crate) use self::addons::check_addons;
pub use self::findings::{AddonPods, Namespaces};
pub(crate) use self::labels::writes;
pub use self::labels::{Label, departed_addons};
pub use self::levels::EXEMPT_NAMESPACE;
use self::levels::parse_level;
pub use self::standards::{Need, Needs, WORKLOAD_LISTS};
use crate::nodespec::tenants::enforced_level;
use crate::{Api, Observed};

/// The path of the record. It must be written after the labels.
pub const RECORD: &str = "/api/v1/namespaces/kubestead-system/configmaps/pod-security";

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
