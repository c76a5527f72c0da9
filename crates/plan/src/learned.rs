//! What a run learns from the cloud, and passes on to nodes.

use kubestead_spec::cloud_state::CloudState;
use kubestead_spec::cluster::Cluster;

/// Values that nodes need, and that come from the cloud instead of the cluster file.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Learned {
    /// The address of the cloud's load balancer, if that balancer serves the API.
    pub balancer: Option<String>,
    pub operator_keys: Vec<String>,
}

impl Learned {
    /// A placeholder for the address of a load balancer that an earlier step of the same plan creates.
    pub const UNMADE: &str = "the-new-balancer.invalid";

    pub fn from(cluster: &Cluster, cloud_state: &CloudState) -> Self {
        let address = cloud_state.balancer.as_ref().and_then(|own| own.address.as_deref()).unwrap_or(Self::UNMADE);
        let serves_api = cluster.spec.load_balancer.as_ref().is_some_and(|own| own.api);
        Self {
            balancer: serves_api.then(|| address.to_ascii_lowercase()),
            operator_keys: cloud_state.operator_keys.clone(),
        }
    }
}
