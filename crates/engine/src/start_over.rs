//! `apply --start-over`: a new cluster in a folder whose cluster is gone.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_plan::{Action, Observed, Plan, safeguards};

use crate::{Engine, Event};

impl Engine {
    /// With `--start-over`, makes the run plan as if the folder had never had a cluster. No file is changed.
    pub(crate) fn forget_lost_cluster(&mut self, observed: &Observed) {
        if safeguards::starts_over(&self.desired, observed) && self.applying.is_none() {
            self.desired.secrets = None;
            self.desired.recipients.clear();
            self.desired.lock.founded = None;
            self.desired.lock.revision = None;
        }
    }

    /// Renames the old secrets file once the plan has been agreed to. The file is kept in case its cluster turns up
    /// again.
    pub(crate) fn set_secrets_aside(&self, plan: &Plan) -> Result<()> {
        let path = self.workspace.secrets_path();
        if !self.desired.orders.start_over || !plan.has(Action::GenerateSecrets) || !path.exists() {
            return Ok(());
        }
        let aside = path.with_file_name(format!("secrets.{}.sops.yaml", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        std::fs::rename(&path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
        self.ui.event(Event::Notice(&format!("The lost cluster's secrets are now in {}.", aside.display())));
        Ok(())
    }
}
