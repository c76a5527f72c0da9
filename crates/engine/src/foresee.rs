//! Checks a plan before it runs: whether the binaries accept the user's settings, and what obstacles the plan would
//! meet in the cluster.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::Result;
use futures::future::join_all;
use futures::stream::{self, StreamExt};
use kubestead_plan::foresight::{self, Workloads};
use kubestead_plan::settings::{self, Trial};
use kubestead_plan::{Action, KeyChange, Observed, Operation, Plan, Route};
use kubestead_spec::{Name, VersionRequest};
use kubestead_sys::process;

use crate::{Engine, Event};

const TRIALS_AT_ONCE: usize = 4;

impl Engine {
    /// Adds warnings about what a plan would meet to its notes. Fails if a binary rejects the user's settings.
    pub(crate) async fn foresee(&self, plan: &mut Plan, observed: &Observed) -> Result<()> {
        let upgrade = Some(Route::new(&self.desired, observed).target())
            .filter(|_| plan.steps().any(|step| step.action() == Action::ReconfigureNode));
        let removed = async { Some(self.removed_apis(observed, upgrade?).await) };
        let (tried, drains, removed) =
            tokio::join!(self.try_settings(plan, observed), self.foresee_drains(plan, observed), removed);
        plan.notes.extend(
            drains.unwrap_or_else(|error| vec![format!("warning: cannot tell what the drains will meet: {error:#}")]),
        );
        let begins = plan.steps().any(|step| matches!(step.operation, Operation::UpdateSecrets(KeyChange::Begin(_))));
        if begins
            && plan.shown().any(|step| step.action() == Action::AwaitBundles)
            && !self.desired.orders.restart_workloads
        {
            let warning = self.warning_of_cached(&self.with_old_bundle(observed).await?);
            plan.notes.extend(warning.map(|warning| {
                format!("warning: {warning}; --restart-workloads restarts those that have a controller")
            }));
        }
        plan.notes.extend(removed.into_iter().flatten().map(|warning| format!("warning: {warning}")));
        tried
    }

    async fn foresee_drains(&self, plan: &Plan, observed: &Observed) -> Result<Vec<String>> {
        if !plan.steps().any(|step| step.action() == Action::DrainNode) {
            return Ok(Vec::new());
        }
        let client = self.api_server(observed).await?.client;
        let (pods, budgets, volumes) = tokio::try_join!(
            client.list("/api/v1/pods"),
            client.list("/apis/policy/v1/poddisruptionbudgets"),
            client.list("/api/v1/persistentvolumes"),
        )?;
        Ok(foresight::of_drains(plan, &Workloads { pods, budgets, volumes }))
    }

    /// Returns warnings about APIs that are in use and that the upgrade to `to` removes. Every API server is asked,
    /// since each knows only of its own clients.
    pub(crate) async fn removed_apis(&self, observed: &Observed, to: VersionRequest) -> BTreeSet<String> {
        let Some(from) = Route::new(&self.desired, observed).from.filter(|from| from.minor < to.minor) else {
            return BTreeSet::new();
        };
        let ask = async |node: &Name| {
            let server = self.api.one(node.as_str(), self.provider.api(node), self.secrets()?).await?;
            anyhow::Ok(foresight::of_removed_apis(&server.client.text("/metrics").await?, from, to))
        };
        let serving = observed.reports().filter(|(name, report)| {
            report.proven && observed.spec(name).is_some_and(|spec| spec.api_version().is_some())
        });
        let answers = join_all(serving.map(|(node, _)| ask(node))).await.into_iter();
        answers
            .flat_map(|answer| {
                answer.unwrap_or_else(|error| [format!("cannot tell which removed APIs are in use: {error:#}")].into())
            })
            .collect()
    }

    /// Tries the user's settings on the binaries in the cache. A binary that the cache lacks is tried after it is
    /// fetched.
    pub(crate) async fn try_settings(&self, plan: &Plan, observed: &Observed) -> Result<()> {
        let trials =
            if self.cluster().is_tuned() { settings::trials(&self.desired, observed, plan) } else { BTreeSet::new() };
        let verdicts: Vec<Result<()>> =
            stream::iter(&trials).map(|trial| self.try_one(trial)).buffered(TRIALS_AT_ONCE).collect().await;
        verdicts.into_iter().collect()
    }

    async fn try_one(&self, trial: &Trial) -> Result<()> {
        let (name, store) = (trial.component.binary().parse()?, self.cache.store());
        if !store.has(&name, &trial.binary) {
            return Ok(());
        }
        let (folder, mut command) =
            (tempfile::tempdir()?, tokio::process::Command::new(store.path(&name, &trial.binary)));
        // The environment is cleared, so that the binary cannot find a cluster through a variable.
        command.args(&trial.arguments).env_clear().current_dir(&folder).stdin(Stdio::null()).kill_on_drop(true);
        if let Some(config) = &trial.config {
            std::fs::write(folder.path().join("config.json"), config)?;
            command.arg("--config=config.json");
        }
        match tokio::time::timeout(process::QUICK, command.output()).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(output) => {
                let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
                trial.verdict(output.status.success(), &said).map_err(|refusal| self.explain(refusal))
            }
            Err(error) => {
                self.ui.event(Event::Warning(&format!("cannot try the settings on {name} here: {error}")));
                Ok(())
            }
        }
    }
}
