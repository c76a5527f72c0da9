//! Keeps a command other than `apply` to its own job, so that it applies no pending edit of the cluster file.

use anyhow::Result;
use kubestead_plan::{Desired, Observed, job};
use kubestead_spec::{cluster, yaml};

use crate::{Engine, Event};

impl Engine {
    /// Replaces the cluster file with the one that was last applied, for a command other than `apply`. Returns whether
    /// the two differ, in which case everything must be observed again.
    pub(crate) fn follow_applied_file(&mut self, observed: &Observed) -> Result<bool> {
        if self.applying.is_some() {
            return Ok(false);
        }
        let file = job::file(&self.desired, observed, &self.workspace.file.as_written());
        let Some(file) = file.map_err(|refusal| self.explain(refusal))? else { return Ok(false) };
        let file = cluster::load("the file that was last applied", yaml::to_string(&file).as_bytes())?;
        // The published file has its hosts' names filled in.
        if file.cluster == self.workspace.file.cluster || file.cluster == self.desired.cluster {
            return Ok(false);
        }
        let unless = if self.restoring.is_some() { ", unless you pass --overwrite" } else { "" };
        self.ui.event(Event::Notice(&format!(
            "{} differs from what was last applied. This command leaves that to `kubestead apply`{unless}.",
            self.workspace.path.display()
        )));
        self.workspace.file = file;
        self.desired = Desired { orders: std::mem::take(&mut self.desired.orders), ..self.workspace.desired()? };
        self.settle_restoring()?;
        self.settle_rotation()?;
        self.provider =
            kubestead_providers::for_cluster(self.cluster(), &self.workspace.path, &self.desired.lock, &self.cache);
        self.links.start_over(self.provider.clone());
        self.api.disconnect();
        self.hosts_are_named = false;
        Ok(true)
    }
}
