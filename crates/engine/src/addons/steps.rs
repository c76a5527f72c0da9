//! Runs the steps for add-ons. An add-on that fails is recorded as failed, and the run goes on.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_addons::chart::Installation;
use kubestead_addons::manifests::Manifests;
use kubestead_addons::namespace::Presence;
use kubestead_addons::prune::Pruning;
use kubestead_addons::{Api, Object, RETRYING, Record, State, health, namespace};
use kubestead_plan::addons::{Addon, Source, declared};
use kubestead_plan::{Action, Disruption, Observed, Operation, Plan, Step, serving};
use kubestead_spec::{Diagnostic, Name};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::compare::check_late;
use super::files::AddonFiles;
use super::tools::{addon_api, open_helm};
use crate::run::Run;
use crate::ui::Event;
use crate::wait::await_control_plane;
use kubestead_addons::digests;

const POLL: Duration = Duration::from_millis(500);

/// The add-ons whose step has run, each with the error message if the step failed.
pub(super) type Outcomes = watch::Sender<BTreeMap<Name, Option<String>>>;

pub(crate) struct AddonSteps<'a> {
    pub(super) run: &'a Run,
    pub(super) files: AddonFiles<'a>,
    pub(super) outcomes: &'a Outcomes,
}

impl AddonSteps<'_> {
    /// Waits for the steps that the plan has for an add-on's dependencies. Returns the first dependency that has failed
    /// in this run.
    async fn failed_dependency<'a>(&self, addon: &'a Addon, plan: &Plan) -> Result<Option<&'a Name>> {
        let is_planned =
            |name: &Name| plan.steps().any(|step| step.action() == Action::ApplyAddon && step.addon() == Some(name));
        let mut outcomes = self.outcomes.subscribe();
        let outcomes = outcomes
            .wait_for(|outcomes| addon.depends_on.iter().all(|name| outcomes.contains_key(name) || !is_planned(name)))
            .await?;
        Ok(addon.depends_on.iter().find(|name| outcomes.get(*name).is_some_and(Option::is_some)))
    }

    /// Installs or updates an add-on. On an error, `record` holds the state that a failure at that point implies.
    async fn install(
        &self,
        api: &Api,
        addon: &Addon,
        record: &mut Record,
        step: &Step,
        plan: &Plan,
        observed: &Observed,
    ) -> Result<()> {
        let chart = self.files.chart(addon)?;
        let mut objects = self.files.objects(addon).await?;
        let digest = digests::of_objects(&objects)?;
        let blocker = self.failed_dependency(addon, plan).await?;
        let is_repeat = record.inputs == Some(digest) && record.is_applied();
        let may_lose_claims = step.disruption == Disruption::Destroy;
        if !is_repeat {
            record.inherit_jobs(&objects, api.records().await?.values().flatten());
        }
        record.follow(addon);
        record.set_objects(&objects)?;
        if chart.is_none() {
            record.inputs = Some(digest);
            record.release = None;
        }
        if let Some(other) = blocker {
            record.state = State::Pending;
            bail!("it waits for the add-on {other}");
        }
        if chart.is_some() || objects.iter().any(|object| namespace::is_of(addon, object)) {
            let ended = await_former_namespace(self.run, api, addon).await;
            ended.inspect_err(|_| record.state = State::Failed)?;
        }
        if let Some(chart) = &chart {
            let wanted = &self.files.wanted(api, observed).await?.listed();
            let installed = Installation { api, addon, chart, wanted, may_lose_claims }
                .install(record, async || open_helm(self.run, observed).await)
                .await;
            record.state = State::Failed;
            objects = installed?.into();
        } else {
            // The record is saved before any object is written, so that no object ever exists that no record lists.
            record.set(State::Pending, "a run has begun to apply it");
            api.save(&addon.name, record).await?;
            let manifests = Manifests {
                api,
                name: &addon.name,
                objects: &objects,
                adopt: addon.adopt,
                is_repeat,
                may_lose_claims,
                timeout: addon.timeout.duration(),
                seen: &Default::default(),
            };
            let applied = apply_objects(self.run, &manifests, addon, record).await;
            record.state = State::Failed;
            applied?;
        }
        if addon.wait {
            record.set(State::Unready, "its objects are not ready yet");
            api.save(&addon.name, record).await?;
            await_objects(self.run, api, addon, record, &objects).await?;
        }
        record.set(State::Ready, "");
        Ok(())
    }

    async fn apply_addon(&self, addon: &Addon, step: &Step, plan: &Plan, observed: &Observed) -> Result<()> {
        let api = &addon_api(self.run, observed).await?;
        check_late(&self.files, api, addon, observed).await?;
        let before = api.record(&addon.name).await?.unwrap_or_default();
        let mut record = before.clone();
        let Err(error) = self.install(api, addon, &mut record, step, plan, observed).await else {
            return api.save(&addon.name, &record).await;
        };
        let message = format!("{error:#}");
        record.set(
            if matches!(record.state, State::Pending | State::Unready) { record.state } else { State::Failed },
            &message,
        );
        // The failure may be that the new record cannot be saved. In that case none of its objects has been written, so
        // the stored record is marked as failed instead.
        if api.save(&addon.name, &record).await.is_err() {
            let mut stored = api.record(&addon.name).await?.unwrap_or(before);
            stored.set(State::Failed, &message);
            api.save(&addon.name, &stored).await.context(message)?;
        }
        Err(error)
    }

    async fn prune_addon(&self, name: &Name, titles: &[String], step: &Step, observed: &Observed) -> Result<()> {
        let api = &addon_api(self.run, observed).await?;
        let wanted = &self.files.wanted(api, observed).await?;
        let may_destroy = step.disruption == Disruption::Destroy;
        Pruning { api, name, wanted, titles, may_destroy }.run(async || open_helm(self.run, observed).await).await
    }

    /// Runs an add-on's step and returns whether it succeeded. Only a failed first install of the network add-on ends
    /// the run, since no node becomes ready without it.
    pub(crate) async fn run_addon_step(
        &self,
        name: &Name,
        step: &Step,
        plan: &Plan,
        observed: &Observed,
    ) -> Result<bool> {
        let addons = declared(self.run.cluster(), observed);
        let addon =
            if step.action() == Action::ApplyAddon { addons.iter().find(|addon| addon.name == *name) } else { None };
        // Old objects stay until their replacements are in place. Any failed chart blocks the deletion, because it is
        // unknown which objects that chart would have taken over.
        let may_succeed_it = |other: &&Addon| other.name == *name || matches!(other.source, Source::Chart(..));
        let has_failed = |other: &&Addon| self.outcomes.borrow().get(&other.name).is_some_and(Option::is_some);
        if addon.is_none()
            && let Some(other) = addons.iter().filter(may_succeed_it).find(has_failed)
        {
            self.run.ui.event(Event::Warning(&format!(
                "what has left the add-on {name} stays while {} fails, since it may be moving there",
                other.name
            )));
            return Ok(false);
        }
        let outcome = async {
            await_control_plane(self.run, observed, async || self.run.api_server(observed).await.map(drop)).await?;
            match &step.operation {
                Operation::PruneAddon { deletions, .. } | Operation::RemoveAddon { deletions, .. } => {
                    self.prune_addon(name, deletions, step, observed).await
                }
                _ => self.apply_addon(addon.context("the file has no such add-on")?, step, plan, observed).await,
            }
        };
        let fault = outcome.await.err().map(|error| format!("{error:#}"));
        self.outcomes.send_modify(|outcomes| drop(outcomes.insert(name.clone(), fault.clone())));
        let Some(fault) = &fault else { return Ok(true) };
        if addon.is_some_and(|addon| addon.is_network) && !serving::has_pod_network(observed) {
            return Err(anyhow!(Diagnostic::new(
                fault,
                "no node gets ready without it; mend that, or name another chart in network.helm"
            )));
        }
        Ok(false)
    }
}

async fn apply_objects(run: &Run, manifests: &Manifests<'_>, addon: &Addon, record: &mut Record) -> Result<()> {
    let started = Instant::now();
    if addon.privileged {
        // The namespace must have its label before the first pod is created. An error in applying the namespace is
        // ignored here, because it occurs again below.
        let is_its_own = |object: &&Object| namespace::is_of(addon, object);
        let first: Vec<Object> = manifests.objects.iter().filter(is_its_own).cloned().collect();
        Manifests { objects: &first, ..*manifests }.apply(record).await;
        namespace::label(manifests.api, addon).await?;
    }
    loop {
        match manifests.apply(record).await.1 {
            None => return Ok(()),
            Some(faults) if faults.may_pass && started.elapsed() < RETRYING.min(addon.timeout.duration()) => {
                run.ui.event(Event::Waiting { target: addon.name.as_str(), reason: &faults.to_string() });
                sleep(POLL * 2).await;
            }
            Some(faults) => bail!(faults),
        }
    }
}

/// Shows what an add-on waits for and pauses, or fails with that reason once the add-on's timeout has passed.
async fn pause(run: &Run, addon: &Addon, started: Instant, reason: &str) -> Result<()> {
    if started.elapsed() >= addon.timeout.duration() {
        bail!("after {}, {reason}", addon.timeout);
    }
    run.ui.event(Event::Waiting { target: addon.name.as_str(), reason });
    sleep(POLL).await;
    Ok(())
}

/// Waits for an add-on's namespace to go if it has been deleted, since it cannot be made again until then.
async fn await_former_namespace(run: &Run, api: &Api, addon: &Addon) -> Result<()> {
    let started = Instant::now();
    while namespace::presence(api, &addon.namespace).await? == Presence::Terminating {
        pause(run, addon, started, &format!("the namespace {} is still being deleted", addon.namespace)).await?;
    }
    Ok(())
}

async fn await_objects(run: &Run, api: &Api, addon: &Addon, record: &Record, objects: &[Object]) -> Result<()> {
    let started = Instant::now();
    loop {
        match health::unready(api, record, objects).await {
            Ok(None) => return Ok(()),
            Ok(Some(reason)) => pause(run, addon, started, &reason).await?,
            Err(error) => pause(run, addon, started, &format!("{error:#}")).await?,
        }
    }
}
