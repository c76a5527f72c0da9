//! Reads and updates two records: the cluster's of what was applied, and the lock's of which cluster a folder has.

use anyhow::{Context, Result};
use kubestead_plan::record::Author;
use kubestead_plan::{Disruption, Observed, Step, record};
use kubestead_protocol::lease::is_lost;
use kubestead_protocol::{Holder, call};
use kubestead_spec::ClusterId;
use kubestead_spec::applied::Applied;

use crate::observe::fetch_records;
use crate::run::Run;
use crate::ui::Event;

/// Keeps the record of what one run applies.
#[derive(Default)]
pub(crate) struct Recorder {
    applying: Option<Applied>,
}

impl Recorder {
    /// Returns the record of what this run applies. There is one once the user has agreed to the plan.
    pub fn applying(&self) -> Option<&Applied> {
        self.applying.as_ref()
    }

    /// Whether the cluster's record lacks what this run would put in force, though there may be no step for it.
    pub fn is_behind(&self, run: &Run, observed: &Observed) -> bool {
        let is_unfinished = observed.recorded.as_ref().is_some_and(|recorded| recorded.applied.former.is_some());
        let finishes = is_unfinished && run.desired.orders.job.is_none();
        self.applying.is_none() && (finishes || record::needs_revision(&run.desired, observed))
    }

    /// Decides the record of what this run applies, unless that was done for an earlier plan of the run.
    async fn decide(&mut self, run: &Run, holder: &Holder, observed: &Observed) -> Applied {
        if let Some(applied) = self.applying.take() {
            return applied;
        }
        let mut author = None;
        if record::needs_revision(&run.desired, observed) {
            let mut checkout = None;
            if let Some(history) = &run.history {
                checkout = history.checkout(&run.cluster().named_paths()).await;
            }
            author = Some(Author {
                id: ClusterId(kubestead_pki::random()).to_string(),
                by: format!("{} on {}", holder.user, holder.host),
                checkout,
            });
        }
        let mut file = run.workspace.file.as_written();
        // A restore may have put the backup's version in the place of the file's.
        file["spec"]["version"] = run.cluster().spec.version.to_string().into();
        record::next(&run.desired, observed, file, author)
    }

    /// Records what this run puts in force, once the user has agreed to it and before any step.
    pub async fn begin(&mut self, run: &mut Run, holder: &Holder, observed: &Observed) -> Result<()> {
        let applied = self.decide(run, holder, observed).await;
        keep_record(run, self.applying.insert(applied), observed).await
    }

    /// Records that no steps are left.
    pub async fn finish(&mut self, run: &mut Run, holder: &Holder, observed: &Observed) -> Result<()> {
        let applied = record::finished(&run.desired, self.decide(run, holder, observed).await);
        keep_record(run, self.applying.insert(applied), observed).await
    }
}

/// Writes this run's record to the lock, and then to each control-plane node. Nothing is written until a node has
/// served, since the lock would otherwise stop the run that follows a killed founding.
pub(crate) async fn keep_record(run: &mut Run, applied: &Applied, observed: &Observed) -> Result<()> {
    if !observed.has_served() {
        return Ok(());
    }
    let lock = record::lock(&run.desired, observed, applied);
    if lock != run.desired.lock {
        run.desired.lock = lock;
        write_record_in_lock(run);
    }
    for (node, answer) in fetch_records(run, observed).await {
        // A run with no steps may hold no lease, so another may have recorded something newer meanwhile.
        if matches!(&answer, Ok(Some(stored)) if stored == applied || stored.serial > applied.serial) {
            continue;
        }
        let put = run.links.ask(node, &call::put_applied(applied.clone())).await;
        match put.with_context(|| format!("{node} has not recorded what is applied")) {
            Err(error) if is_lost(&error) => return Err(error),
            // This is only a warning, because a full disk must not block the very change that fixes it.
            Err(error) if answer.is_ok() => run.ui.event(Event::Warning(&format!("{error:#}"))),
            _ => {}
        }
    }
    Ok(())
}

/// Records in the lock how far `destroy` has come before the stages in `rest`, so that a killed run can be
/// repeated.
pub(crate) fn record_destruction(run: &mut Run, rest: &[Vec<Step>]) {
    if rest.len() == 1 {
        return clear_founding(run);
    }
    let deletes = rest.first().into_iter().flatten().any(|step| step.disruption == Disruption::Destroy);
    if let Some(founded) = run.desired.lock.founded.as_mut().filter(|founded| deletes && !founded.is_being_destroyed) {
        founded.is_being_destroyed = true;
        write_record_in_lock(run);
    }
}

/// Writes the lock, and only warns if that fails. A CI job may have a read-only checkout, and git's history then
/// shows that it is current.
fn write_record_in_lock(run: &Run) {
    if let Err(error) = run.workspace.write_lock(&run.desired.lock) {
        run.ui.event(Event::Warning(&format!("the lock does not record this run: {error:#}")));
    }
}

/// Takes the cluster out of the lock, so that the next `apply` may found one.
pub(crate) fn clear_founding(run: &mut Run) {
    let lock = &mut run.desired.lock;
    let had_revision = lock.revision.take().is_some();
    if lock.founded.take().is_some() || had_revision {
        write_record_in_lock(run);
    }
}
