//! Reads and updates two records: the cluster's of what was applied, and the lock's of which cluster a folder has.

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use kubestead_plan::record::{self, Author, Recorded};
use kubestead_plan::{Disruption, Observed, Step, objects};
use kubestead_protocol::{Error, Holder, Request, Response};
use kubestead_spec::applied::Applied;
use kubestead_spec::{ClusterId, Name};

use crate::{Engine, Event, git, lease};

/// Returns whether an agent refused the request, as one that keeps no record does. The run that upgrades it gives it
/// one.
fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused(_)))
}

/// Returns the cluster file that is published in the API as a record, for a cluster whose nodes have no record yet.
fn published(observed: &Observed) -> Option<Applied> {
    let file = objects::complete_file(observed.api.as_ref().ok()?)?;
    Some(Applied { serial: 0, file, former: None, revision: None })
}

impl Engine {
    /// Fetches the record from each control-plane node that answers and has served.
    async fn records<'a>(&self, observed: &'a Observed) -> Vec<(&'a Name, Result<Option<Applied>>)> {
        let ask = async |node: &Name| match self.links.call(node, &Request::GetApplied, &[]).await? {
            Response::Applied(applied) => Ok(applied.map(|applied| *applied)),
            _ => bail!(Error::Malformed),
        };
        let is_control_plane = |node: &Name| observed.spec(node).is_some_and(|spec| spec.components.etcd.is_some());
        let nodes = self.control_plane(observed).into_iter().filter(|(node, _)| is_control_plane(node));
        join_all(nodes.map(async |(node, _)| (node, ask(node).await))).await
    }

    pub(crate) async fn observe_record(&self, observed: &mut Observed) -> Result<()> {
        let (mut found, mut failure) = (Vec::new(), None);
        for (node, answer) in self.records(observed).await {
            match answer {
                Ok(applied) => found.extend(applied),
                Err(error) if is_refusal(&error) => {}
                Err(error) => failure = Some(error.context(format!("cannot read on {node} what was last applied"))),
            }
        }
        if let Some(failure) = failure.filter(|_| found.is_empty()) {
            return Err(failure);
        }
        let newest = found.into_iter().max_by_key(|applied| applied.serial);
        let Some(mut recorded) = newest.or_else(|| published(observed)).map(Recorded::new) else { return Ok(()) };
        if let Some(checkout) = recorded.applied.revision.as_ref().and_then(|revision| revision.checkout.as_ref())
            && self.caller.is_command_line()
            && !self.has_resumed
            && !recorded.is_known_to(&self.desired.lock)
        {
            recorded.is_in_history = git::contains(&self.workspace.path, checkout).await;
        }
        observed.recorded = Some(recorded);
        Ok(())
    }

    /// Whether the cluster's record lacks what this run would put in force, though there may be no step for it.
    pub(crate) fn is_unrecorded(&self, observed: &Observed) -> bool {
        let is_unfinished = observed.recorded.as_ref().is_some_and(|recorded| recorded.applied.former.is_some());
        let finishes = is_unfinished && self.desired.orders.job.is_none();
        self.applying.is_none() && (finishes || record::needs_revision(&self.desired, observed))
    }

    /// Decides the record of what this run applies, unless that was done for an earlier plan of the run.
    async fn settle_record(&mut self, holder: &Holder, observed: &Observed) {
        if self.applying.is_none() {
            let mut author = None;
            if record::needs_revision(&self.desired, observed) {
                author = Some(Author {
                    id: ClusterId(kubestead_pki::random()).to_string(),
                    by: format!("{} on {}", holder.user, holder.host),
                    checkout: git::checkout(&self.workspace.path, &self.cluster().named_paths()).await,
                });
            }
            let mut file = self.workspace.file.as_written();
            // A restore may have put the backup's version in the place of the file's.
            file["spec"]["version"] = self.cluster().spec.version.to_string().into();
            self.applying = Some(record::next(&self.desired, observed, file, author));
        }
    }

    /// Records what this run puts in force, once the user has agreed to it and before any step.
    pub(crate) async fn begin_record(&mut self, holder: &Holder, observed: &Observed) -> Result<()> {
        self.settle_record(holder, observed).await;
        self.keep_record(observed).await
    }

    /// Records that no steps are left.
    pub(crate) async fn finish_record(&mut self, holder: &Holder, observed: &Observed) -> Result<()> {
        self.settle_record(holder, observed).await;
        self.applying = self.applying.take().map(|applied| record::finished(&self.desired, applied));
        self.keep_record(observed).await
    }

    /// Writes this run's record to the lock, and then to each control-plane node. Nothing is written until a node has
    /// served, since the lock would otherwise stop the run that follows a killed founding.
    pub(crate) async fn keep_record(&mut self, observed: &Observed) -> Result<()> {
        let Some(applied) = self.applying.clone().filter(|_| observed.has_served()) else { return Ok(()) };
        let lock = record::lock(&self.desired, observed, &applied);
        if lock != self.desired.lock {
            self.desired.lock = lock;
            self.write_record_in_lock();
        }
        for (node, answer) in self.records(observed).await {
            // A run with no steps may hold no lease, so another may have recorded something newer meanwhile.
            if matches!(&answer, Ok(Some(held)) if *held == applied || held.serial > applied.serial) {
                continue;
            }
            let put = self.links.tell(node, Request::PutApplied(applied.clone().into())).await;
            match put.with_context(|| format!("{node} has not recorded what is applied")) {
                Err(error) if lease::is_lost(&error) => return Err(error),
                // This is only a warning, because a full disk must not block the very change that fixes it.
                Err(error) if answer.is_ok() => self.ui.event(Event::Warning(&format!("{error:#}"))),
                _ => {}
            }
        }
        Ok(())
    }

    /// Records in the lock how far `destroy` has come before the stages in `rest`, so that a killed run can be
    /// repeated.
    pub(crate) fn record_destruction(&mut self, rest: &[Vec<Step>]) {
        if rest.len() == 1 {
            return self.clear_founding();
        }
        let deletes = rest.first().into_iter().flatten().any(|step| step.disruption == Disruption::Destroy);
        if let Some(founded) =
            self.desired.lock.founded.as_mut().filter(|founded| deletes && !founded.is_being_destroyed)
        {
            founded.is_being_destroyed = true;
            self.write_record_in_lock();
        }
    }

    /// Writes the lock, and only warns if that fails. A CI job may have a read-only checkout, and git's history then
    /// shows that it is current.
    fn write_record_in_lock(&self) {
        if let Err(error) = self.workspace.write_lock(&self.desired.lock) {
            self.ui.event(Event::Warning(&format!("the lock does not record this run: {error:#}")));
        }
    }

    /// Takes the cluster out of the lock, so that the next `apply` may found one.
    pub(crate) fn clear_founding(&mut self) {
        let lock = &mut self.desired.lock;
        let had_revision = lock.revision.take().is_some();
        if lock.founded.take().is_some() || had_revision {
            self.write_record_in_lock();
        }
    }
}
