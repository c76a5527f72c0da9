//! `apply --start-over`: a new cluster in a folder whose cluster is gone.

use anyhow::Result;
use kubestead_plan::{Action, Observed, Plan, safeguards};

use super::Engine;
use crate::run::Run;
use crate::ui::Event;

impl Engine {
    /// With `--start-over`, makes the run plan as if the folder had never had a cluster. No file is changed.
    pub(super) fn forget_lost_cluster(&mut self, observed: &Observed) {
        if safeguards::starts_over(&self.run.desired, observed) && self.recorder.applying().is_none() {
            self.run.desired.secrets = None;
            self.run.desired.recipients.clear();
            self.run.desired.lock.founded = None;
            self.run.desired.lock.revision = None;
        }
    }
}

/// Renames the old secrets file once the plan has been agreed to. The file is kept in case its cluster turns up
/// again.
pub(super) fn set_secrets_aside(run: &Run, plan: &Plan) -> Result<()> {
    let path = run.workspace.secrets_path();
    if !run.desired.orders.start_over || !plan.has(Action::GenerateSecrets) || !path.exists() {
        return Ok(());
    }
    let aside = run.workspace.set_secrets_aside()?;
    run.ui.event(Event::Notice(&format!("The lost cluster's secrets are now in {}.", aside.display())));
    Ok(())
}
