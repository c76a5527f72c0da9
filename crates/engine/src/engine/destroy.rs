//! Removing a cluster.

use anyhow::{Result, bail};
use kubestead_plan::{Observed, Permits, Step, ownership, permit_destroy, plan_destroy, plan_last_start, safeguards};
use kubestead_spec::{BadInput, ClusterId, Name};

use super::Engine;
use crate::execute::{Executor, Record};
use crate::lease;
use crate::lease::Lease;
use crate::observe::{observe_machines, observe_provider, observe_record, observe_zones};
use crate::record::clear_founding;
use crate::run::Run;
use crate::ui::Event;

impl Engine {
    /// Removes everything that is marked with the cluster's ID. `id` gives that ID if the secrets file is lost.
    /// `forgotten` names borrowed hosts to leave as they are.
    pub async fn destroy(&mut self, id: Option<ClusterId>, forgotten: &[Name], permits: Permits) -> Result<Vec<Step>> {
        let holder = lease::holder("destroy");
        let borrows = self.run.cluster().spec.provider.borrows();
        let nodes = self.run.cluster().nodes();
        if let Some(name) = forgotten.iter().find(|name| {
            !borrows
                || (nodes.iter().all(|node| node.name != **name) && !self.run.desired.lock.hosts.contains_key(*name))
        }) {
            bail!(BadInput::new(
                format!("{name} is not one of the file's hosts"),
                "--forget is for a host of yours that is gone"
            ));
        }
        let has_zones = !self.run.desired.lock.zones.is_empty();
        if !borrows
            && !has_zones
            && self.run.provider.rented().is_none()
            && self.run.provider.inventory().await?.owner.is_none()
        {
            safeguards::require_destroyable(&self.run.desired, &Observed::default(), id, permits)?;
            // A run that was killed after its last step has left its claim behind. Taking and dropping the claim
            // removes it.
            drop(self.run.provider.claim(&holder));
            clear_founding(&mut self.run);
            return Ok(Vec::new());
        }
        let _claim = self.run.provider.claim(&holder)?;
        let mut observed = observe_provider(&self.run).await?;
        match (id, observed.owner) {
            (Some(id), Some(owner)) if id != owner => {
                bail!(BadInput::new(
                    format!("the cluster {} has the ID {owner}, not {id}", self.run.cluster().name()),
                    "check which cluster you mean"
                ))
            }
            (Some(_), _) | (_, None) => {}
            (None, _) => ownership(&self.run.desired, &observed).map_err(|mut refusal| {
                refusal.why.cure += "; or, to destroy that cluster without its secrets, pass its ID to --cluster-id";
                self.run.explain(refusal)
            })?,
        }
        // A broken cluster must still be destroyable, so the lease needs no majority. It only shows that no other run
        // is active.
        let lease = Lease::new(holder, self.run.links.clone());
        let mut done = Vec::new();
        if observed.owner.is_some()
            && let Ok(seen) = observe_machines(&self.run).await
        {
            observed = seen;
            done = self.start_control_plane(&mut observed, &lease, permits).await?;
            lease::extend(&lease, self.run.cluster(), &observed).await?;
            observe_last_applied(&self.run, &mut observed).await?;
        }
        if observed.owner.is_some() || safeguards::founded(&self.run.desired).is_some() || has_zones {
            safeguards::require_destroyable(&self.run.desired, &observed, id, permits)?;
        }
        // DNS records may remain after somebody else has deleted the machines.
        if observed.owner.is_none() && has_zones {
            observed.owner = id.or(self.run.desired.secrets.as_ref().map(|secrets| secrets.cluster_id));
        }
        if observed.owner.is_some() {
            observe_zones(&self.run, &mut observed).await?;
        }
        let plan = plan_destroy(self.run.cluster(), &observed, forgotten)?;
        if plan.is_empty() {
            clear_founding(&mut self.run);
            return Ok(Vec::new());
        }
        permit_destroy(self.run.cluster(), &observed, permits)?;
        self.run.ask_consent(&plan, false)?;
        Executor::new(&mut self.run, &self.addons, &lease, Record::Destruction).execute(&plan, &mut observed).await?;
        if !std::mem::take(&mut self.run.desired.lock.zones).is_empty() {
            self.run.workspace.write_lock(&self.run.desired.lock)?;
        }
        if !self.run.desired.lock.hosts.is_empty() {
            self.run
                .workspace
                .write_lock(&kubestead_plan::hosts::released(&self.run.desired, &self.run.workspace.file.cluster))?;
        }
        self.run.ui.event(Event::Notice("The cluster file, the secrets and the lock stay."));
        done.extend(plan.stages.into_iter().flatten());
        Ok(done)
    }

    /// Starts stopped control-plane machines and returns the steps that ran. A machine that does not start only causes
    /// a warning.
    async fn start_control_plane(
        &mut self,
        observed: &mut Observed,
        lease: &Lease,
        permits: Permits,
    ) -> Result<Vec<Step>> {
        let plan = plan_last_start(&self.run.desired, observed);
        if plan.is_empty() {
            return Ok(Vec::new());
        }
        permit_destroy(self.run.cluster(), observed, permits)?;
        self.run.ask_consent(&plan, false)?;
        if let Err(error) = self.executor(lease).execute(&plan, observed).await {
            self.run.ui.event(Event::Warning(&format!("{error:#}")));
        }
        *observed = observe_machines(&self.run).await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }
}

/// Reads the cluster's record. The API is asked only if the nodes have no record, since the API may be what is
/// broken.
async fn observe_last_applied(run: &Run, observed: &mut Observed) -> Result<()> {
    observe_record(run, observed).await?;
    if observed.recorded.is_none() && observed.has_served() {
        let api = async { run.api_server(observed).await?.observe().await };
        observed.api = api.await.map_err(|error| format!("{error:#}"));
        observe_record(run, observed).await?;
    }
    Ok(())
}
