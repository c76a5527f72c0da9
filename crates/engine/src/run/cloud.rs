//! Keeps the provider, the observed state and the desired state in sync when the machines come from a cloud.

use anyhow::Result;
use kubestead_plan::{Learned, Observed};

use super::Run;

impl Run {
    /// Gives the cloud provider the cluster's ID and login keys. The secrets may have been created or rotated since the
    /// last call.
    pub(crate) fn brief_provider(&self) -> Result<()> {
        let Some((rented, secrets)) = self.provider.rented().zip(self.desired.secrets.as_ref()) else { return Ok(()) };
        rented
            .brief(secrets.cluster_id, secrets.login_keys()?.into_iter().map(|key| (key.private, key.public)).collect())
    }

    /// Copies what the provider has seen or done into `observed`, without a request to the cloud.
    pub(crate) fn take_cloud_state(&self, observed: &mut Observed) {
        if let Some(rented) = self.provider.rented() {
            observed.set_cloud_state(self.cluster(), rented.cloud_state());
        }
    }

    pub(crate) fn learn(&mut self, observed: &Observed) {
        if let Some(cloud_state) = &observed.cloud_state {
            self.desired.learned = Learned::from(self.cluster(), cloud_state);
        }
    }
}
