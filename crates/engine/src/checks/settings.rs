//! Tries the user's flags and configuration on the real binaries, before any node gets them.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::Result;
use futures::stream;
use futures::stream::StreamExt;
use kubestead_plan::settings::Trial;
use kubestead_plan::{Observed, Plan, settings};
use kubestead_sys::process;

use crate::run::Run;
use crate::ui::Event;

const TRIALS_AT_ONCE: usize = 4;

/// Tries the user's settings on the binaries in the cache. A binary that the cache lacks is tried after it is
/// fetched.
pub(crate) async fn try_settings(run: &Run, plan: &Plan, observed: &Observed) -> Result<()> {
    let trials =
        if run.cluster().is_tuned() { settings::trials(&run.desired, observed, plan) } else { BTreeSet::new() };
    let verdicts: Vec<Result<()>> =
        stream::iter(&trials).map(|trial| try_setting(run, trial)).buffered(TRIALS_AT_ONCE).collect().await;
    verdicts.into_iter().collect()
}

async fn try_setting(run: &Run, trial: &Trial) -> Result<()> {
    let name = trial.component.binary().parse()?;
    let store = run.cache.store();
    if !store.has(&name, &trial.binary) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let mut command = tokio::process::Command::new(store.path(&name, &trial.binary));
    // The environment is cleared, so that the binary cannot find a cluster through a variable.
    command.args(&trial.arguments).env_clear().current_dir(&folder).stdin(Stdio::null()).kill_on_drop(true);
    if let Some(config) = &trial.config {
        std::fs::write(folder.path().join("config.json"), config)?;
        command.arg("--config=config.json");
    }
    match tokio::time::timeout(process::QUICK, command.output()).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(output) => {
            let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
            trial.verdict(output.status.success(), &said).map_err(|refusal| run.explain(refusal))
        }
        Err(error) => {
            run.ui.event(Event::Warning(&format!("cannot try the settings on {name} here: {error}")));
            Ok(())
        }
    }
}
