//! Keeps a command other than `apply` to its own job, so that it applies no pending edit of the cluster file.

use anyhow::Result;
use kubestead_plan::{Desired, Observed, job};
use kubestead_spec::{cluster, yaml};

use super::Engine;
use super::orders::prepare_rotation;
use super::restoring::prepare_restore;
use crate::ui::Event;

impl Engine {
    /// Replaces the cluster file with the one that was last applied, for a command other than `apply`. Returns whether
    /// the two differ, in which case everything must be observed again.
    pub(super) fn follow_applied_file(&mut self, observed: &Observed) -> Result<bool> {
        if self.recorder.applying().is_some() {
            return Ok(false);
        }
        let file = job::file(&self.run.desired, observed, &self.run.workspace.file.as_written());
        let Some(file) = file.map_err(|refusal| self.run.explain(refusal))? else { return Ok(false) };
        let file = cluster::load("the file that was last applied", yaml::to_string(&file).as_bytes())?;
        // The published file has its hosts' names filled in.
        if file.cluster == self.run.workspace.file.cluster || file.cluster == self.run.desired.cluster {
            return Ok(false);
        }
        let unless = if self.run.restoring.is_some() { ", unless you pass --overwrite" } else { "" };
        self.run.ui.event(Event::Notice(&format!(
            "{} differs from what was last applied. This command leaves that to `kubestead apply`{unless}.",
            self.run.workspace.path.display()
        )));
        self.run.workspace.file = file;
        self.run.desired =
            Desired { orders: std::mem::take(&mut self.run.desired.orders), ..self.run.workspace.desired()? };
        prepare_restore(&mut self.run)?;
        prepare_rotation(&mut self.run)?;
        self.run.reconnect(&self.run.desired.lock.clone());
        self.hosts_are_named = false;
        Ok(true)
    }
}
