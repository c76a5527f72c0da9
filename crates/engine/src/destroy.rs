//! Removing a cluster.

use anyhow::{Result, bail};
use kubestead_plan::{Observed, Permits, Step, ownership, permit_destroy, plan_destroy, plan_last_start, safeguards};
use kubestead_spec::{BadInput, ClusterId, Name};

use crate::lease::{self, Lease};
use crate::{Engine, Event};

impl Engine {
    /// Removes everything that is marked with the cluster's ID. `id` gives that ID if the secrets file is lost.
    /// `forgotten` names borrowed hosts to leave as they are.
    pub async fn destroy(&mut self, id: Option<ClusterId>, forgotten: &[Name], permits: Permits) -> Result<Vec<Step>> {
        let (holder, borrows) = (lease::holder("destroy"), self.cluster().spec.provider.borrows());
        let nodes = self.cluster().nodes();
        if let Some(name) = forgotten.iter().find(|name| {
            !borrows || (nodes.iter().all(|node| node.name != **name) && !self.desired.lock.hosts.contains_key(*name))
        }) {
            bail!(BadInput::new(
                format!("{name} is not one of the file's hosts"),
                "--forget is for a host of yours that is gone"
            ));
        }
        let has_zones = !self.desired.lock.zones.is_empty();
        if !borrows
            && !has_zones
            && self.provider.rented().is_none()
            && self.provider.inventory().await?.owner.is_none()
        {
            safeguards::require_destroyable(&self.desired, &Observed::default(), id, permits)?;
            // A run that was killed after its last step has left its claim behind. Taking and dropping the claim
            // removes it.
            drop(self.provider.claim(&holder));
            self.clear_founding();
            return Ok(Vec::new());
        }
        let _claim = self.provider.claim(&holder)?;
        let mut observed = self.observe_provider().await?;
        match (id, observed.owner) {
            (Some(id), Some(owner)) if id != owner => {
                bail!(BadInput::new(
                    format!("the cluster {} has the ID {owner}, not {id}", self.cluster().name()),
                    "check which cluster you mean"
                ))
            }
            (Some(_), _) | (_, None) => {}
            (None, _) => ownership(&self.desired, &observed).map_err(|mut refusal| {
                refusal.why.cure += "; or, to destroy that cluster without its secrets, pass its ID to --cluster-id";
                self.explain(refusal)
            })?,
        }
        // A broken cluster must still be destroyable, so the lease needs no majority. It only shows that no other run
        // is active.
        let lease = Lease::new(holder, self.links.clone());
        let mut done = Vec::new();
        if observed.owner.is_some()
            && let Ok(seen) = self.observe_machines().await
        {
            observed = seen;
            done = self.start_control_plane(&mut observed, &lease, permits).await?;
            lease.extend(self.cluster(), &observed).await?;
            self.observe_last_applied(&mut observed).await?;
        }
        if observed.owner.is_some() || safeguards::founded(&self.desired).is_some() || has_zones {
            safeguards::require_destroyable(&self.desired, &observed, id, permits)?;
        }
        // DNS records may remain after somebody else has deleted the machines.
        observed.owner = observed
            .owner
            .or(id.or(self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id)).filter(|_| has_zones));
        if observed.owner.is_some() {
            self.observe_zones(&mut observed).await?;
        }
        let plan = plan_destroy(self.cluster(), &observed, forgotten)?;
        if plan.is_empty() {
            self.clear_founding();
            return Ok(Vec::new());
        }
        permit_destroy(self.cluster(), &observed, permits)?;
        self.destroys = true;
        self.consent(&plan, false)?;
        self.execute(&plan, &mut observed, &lease).await?;
        if !std::mem::take(&mut self.desired.lock.zones).is_empty() {
            self.workspace.write_lock(&self.desired.lock)?;
        }
        if !self.desired.lock.hosts.is_empty() {
            self.workspace.write_lock(&kubestead_plan::hosts::released(&self.desired, &self.workspace.file.cluster))?;
        }
        self.ui.event(Event::Notice("The cluster file, the secrets and the lock stay."));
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
        let plan = plan_last_start(&self.desired, observed);
        if plan.is_empty() {
            return Ok(Vec::new());
        }
        permit_destroy(self.cluster(), observed, permits)?;
        self.consent(&plan, false)?;
        if let Err(error) = self.execute(&plan, observed, lease).await {
            self.ui.event(Event::Warning(&format!("{error:#}")));
        }
        *observed = self.observe_machines().await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }

    /// Reads the cluster's record. The API is asked only if the nodes have no record, since the API may be what is
    /// broken.
    async fn observe_last_applied(&self, observed: &mut Observed) -> Result<()> {
        self.observe_record(observed).await?;
        if observed.recorded.is_none() && observed.has_served() {
            let api = async { self.api_server(observed).await?.observe().await };
            observed.api = api.await.map_err(|error| format!("{error:#}"));
            self.observe_record(observed).await?;
        }
        Ok(())
    }
}
