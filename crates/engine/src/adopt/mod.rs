//! `adopt`: taking over a cluster that kubeadm runs.

mod discover;
mod document;
mod read;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use kubestead_plan::adoption::{self, Hosts, Unsaved};
use kubestead_plan::{Action, Disruption, Observed, Plan, Step};
use kubestead_protocol::Report;
use kubestead_providers::borrowed::closed_paths;
use kubestead_spec::cluster::Provider;
use kubestead_spec::lock::{Arch, Release};
use kubestead_spec::{BadInput, Diagnostic, Name, Version};

pub use self::discover::Discovery;
use crate::Engine;
use crate::lease::{self, Lease};
use crate::link::LeaseHeld;

impl Engine {
    /// Returns the steps that `adopt` would run now. Only the cache is written to.
    pub async fn plan_adoption(&mut self) -> Result<Plan> {
        let observed = self.observe_adoption().await?;
        match self.draft_adoption(observed).await? {
            Some((plan, _)) => Ok(plan),
            None => self.plan().await,
        }
    }

    /// Adopts the cluster. Returns the steps that ran, once Kubestead manages the cluster and it serves.
    pub async fn adopt(&mut self) -> Result<Vec<Step>> {
        let holder = lease::holder("adopt");
        let _claim = self.provider.claim(&holder)?;
        self.desired = self.workspace.desired()?;
        let lease = Lease::new(holder, self.links.clone());
        Box::pin(self.take_over(&lease)).await
    }

    async fn take_over(&mut self, lease: &Lease) -> Result<Vec<Step>> {
        let (mut observed, mut done) = (self.observe_adoption().await?, Vec::new());
        // Observe again, since what was seen before the lease was held may be another run's work in progress.
        if observed.owner.is_some() && lease.extend(self.cluster(), &observed).await? {
            observed = self.observe_adoption().await?;
        }
        if let Some((plan, mut observed)) = self.draft_adoption(observed).await? {
            self.consent(&plan, false)?;
            if self.desired.recipients.is_empty() {
                self.desired.recipients = vec![self.workspace.own_recipient(self.ui.as_ref())?];
            }
            self.execute(&plan, &mut observed, lease).await?;
            done.extend(plan.stages.into_iter().flatten());
            done.extend(self.follow_adoption(&plan.later, lease).await?);
        }
        done.extend(self.converge(lease).await?);
        Ok(done)
    }

    /// Runs the restarts that end an adoption without asking again, since the user agreed to them with the adoption's
    /// plan. Any other plan is left for the normal run, which asks for its own consent.
    async fn follow_adoption(&mut self, agreed: &[Step], lease: &Lease) -> Result<Vec<Step>> {
        let mut observed = self.observe_for_plan().await?;
        let plan = self.plan_for(&observed)?;
        let is_agreed = |step: &Step| {
            agreed.iter().any(|other| {
                other.action() == step.action() && other.target() == step.target() && other.restarts == step.restarts
            })
        };
        let is_harmless = |step: &Step| step.action() == Action::PublishObjects && step.disruption == Disruption::None;
        if !plan.steps().all(|step| is_agreed(step) || is_harmless(step)) {
            return Ok(Vec::new());
        }
        self.execute(&plan, &mut observed, lease).await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }

    /// Observes the machines, after waiting for the end of any trial that a killed run has left on a node.
    async fn observe_adoption(&self) -> Result<Observed> {
        let cause = "only the provider `ssh` can name the hosts of a cluster to adopt";
        ensure!(
            matches!(self.cluster().spec.provider, Provider::Ssh(_)),
            BadInput::new(cause, "`kubestead adopt --from ADDRESS` writes such a file")
        );
        let observed = self.observe_machines().await?;
        observed.owner.map_or(Ok(()), |_| self.require_ours(&observed))?;
        let is_adopting = self.desired.secrets.as_ref().is_some_and(|secrets| secrets.is_being_adopted());
        let moving =
            observed.reports().filter(|(_, report)| is_adopting && report.generation.is_some() && !report.proven);
        let moving: Vec<&Name> = moving.map(|(name, _)| name).collect();
        for node in &moving {
            self.await_takeover(node).await?;
        }
        if moving.is_empty() { Ok(observed) } else { self.observe_machines().await }
    }

    /// Waits until a node is healthy with its first generation. Fails if the node rolls back to kubeadm's files.
    pub(crate) async fn await_takeover(&self, node: &Name) -> Result<Box<Report>> {
        let pool = self.cluster().nodes().into_iter().find(|own| own.name == *node).and_then(|own| own.pool);
        let (trial, started) = (self.cluster().rollout(pool).health_timeout.duration(), std::time::Instant::now());
        let (mut waiting, mut revision) = (self.waiting(), u64::MAX);
        let report = loop {
            let reason = match self.links.report(node, Some(revision)).await {
                Ok(report) if report.proven || report.generation.is_none() => break report,
                Ok(report) => {
                    revision = report.revision;
                    report.status.waiting.first().cloned().unwrap_or_default()
                }
                Err(error) if error.is::<LeaseHeld>() => return Err(error),
                Err(error) => {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                    format!("{error:#}")
                }
            };
            // The engine's timeout starts only when the node's health timeout has expired.
            if started.elapsed() < trial {
                waiting = self.waiting();
            }
            waiting.on(node.as_str(), &reason)?;
        };
        let Some(failure) = report.failed.as_ref().filter(|_| !report.proven) else { return Ok(report) };
        Err(anyhow!(Diagnostic::new(
            format!(
                "{node} was not healthy in time, and has gone back to kubeadm's files: {}{}",
                failure.reason,
                self.last_lines(node, failure.components.first().copied()).await
            ),
            "no further node was changed; correct the file or raise rollout.healthTimeout, and run this again"
        )))
    }

    /// Plans the adoption, or returns `None` if it is finished. Afterwards the desired state includes what the plan
    /// would write to the user's files.
    async fn draft_adoption(&mut self, mut observed: Observed) -> Result<Option<(Plan, Observed)>> {
        let is_finished = self.desired.secrets.as_ref().is_some_and(|secrets| !secrets.is_being_adopted());
        if is_finished && observed.has_served() {
            return Ok(None);
        }
        let mut unsaved = Unsaved { secrets: self.desired.secrets.is_none(), ..Unsaved::default() };
        let (mut hosts, endpoint) = self.read_cluster(&mut observed).await?;
        if unsaved.secrets {
            let old = document::read(&self.workspace)?;
            let api = observed.api.as_ref().map_err(|why| anyhow!("{why}"))?;
            let new = adoption::complete(old.clone(), self.cluster(), &hosts, api, endpoint);
            if new != old {
                document::require_faithful(&self.workspace, &old)?;
                hosts = self.take_document(&new, hosts)?;
                observed = Observed { api: observed.api, etcd: observed.etcd, ..self.observe_machines().await? };
                unsaved.file = Some((old, new));
            }
        }
        let version = adoption::version(&hosts, &observed).map_err(|refusal| self.explain(refusal))?;
        if self.cluster().spec.version.admits(version) {
            unsaved.lock = self.choose_releases(version, &observed).await?;
        }
        observed.closed = closed_paths(self.provider.as_ref(), &adoption::paths(self.cluster(), &observed)).await;
        let plan = self.checked(adoption::plan(&self.desired, &observed, &hosts, version, &unsaved), &observed)?;
        self.try_settings(&plan, &observed).await?;
        Ok(Some((plan, observed)))
    }

    /// Switches to another cluster file, in memory. That file lists the same hosts in the same order, perhaps by other
    /// names. Returns `hosts` under the new names.
    fn take_document(&mut self, new: &serde_json::Value, mut hosts: Hosts) -> Result<Hosts> {
        let before: Vec<Name> = self.cluster().nodes().into_iter().map(|node| node.name).collect();
        self.workspace.file = document::load(&self.workspace.path, new)?;
        let secrets = self.desired.secrets.take();
        self.desired = self.workspace.desired()?;
        self.desired.secrets = secrets;
        let renamed: Vec<(Name, Name)> =
            before.into_iter().zip(self.cluster().nodes()).map(|(old, new)| (old, new.name)).collect();
        if renamed.iter().any(|(old, new)| old != new) {
            self.provider =
                kubestead_providers::for_cluster(self.cluster(), &self.workspace.path, &self.desired.lock, &self.cache);
            self.links.start_over(self.provider.clone());
        }
        Ok(renamed.into_iter().filter_map(|(old, new)| Some((new, hosts.remove(&old)?))).collect())
    }

    /// Adds the releases to the lock in memory, so that the plan can show etcd's version. Returns whether the lock has
    /// to be written.
    async fn choose_releases(&mut self, version: Version, observed: &Observed) -> Result<bool> {
        let before = self.desired.lock.clone();
        let mut arches: std::collections::BTreeSet<Arch> =
            observed.machines.values().map(|machine| machine.arch).collect();
        arches.extend(self.desired.runs_tools().then_some(Arch::OURS));
        for arch in arches {
            let mut release = match self.desired.locked(version.into(), arch) {
                Some(locked) => locked.clone(),
                None => self.cache.resolve(&self.workspace.artifacts(), version.into(), arch).await?,
            };
            let place = self.desired.lock.releases.iter().position(|other| *other == release);
            self.fit_etcd(&mut release).await?;
            match place {
                Some(place) => self.desired.lock.releases[place] = release,
                None => self.desired.lock.releases.push(release),
            }
        }
        Ok(self.desired.lock != before)
    }

    /// Replaces a release's etcd if an adopted cluster needs another version. Every release that is locked for an
    /// adopted cluster goes through this function.
    pub(crate) async fn fit_etcd(&self, release: &mut Release) -> Result<()> {
        match self.desired.secrets.as_ref().and_then(|secrets| adoption::etcd_instead(secrets, release)) {
            Some(version) => self.cache.with_etcd(&self.workspace.artifacts(), release, version).await,
            None => Ok(()),
        }
    }
}
