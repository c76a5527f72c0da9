//! Running each Job once for each edit of its work.
//!
//! A Job's work is its spec without the fields in `STEERING`. A Job that we create has the hash of its work in an
//! annotation. It is created without its `ttlSecondsAfterFinished`, and gets that only once the add-on's record has the
//! same hash. So whenever a run is killed, either the Job or the record shows that the work was started.

use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_k8s::edit;
use kubestead_spec::Digest;
use serde_json::Value;
use tokio::time::Instant;

use crate::api::{Found, Live, Place};
use crate::data::Storage;
use crate::digests::{TTL, work};
use crate::faults::Immutable;
use crate::manifests::Manifests;
use crate::{Api, Effect, Object, Record};

/// The annotation with the hash of a Job's work.
const WORK: &str = "kubestead.dev/job";

fn marked_work(live: &Live) -> Option<&str> {
    live.metadata.annotation(WORK)
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Next {
    /// The Job has run, and the cluster has removed it.
    Rest,
    Create,
    /// The Job in the cluster already does this work, or is not ours to delete, so it is updated in place.
    Update,
    Replace,
}

/// Decides what to do with a Job. `live` is the Job in the cluster, and whether it is ours.
fn decide(job: &Object, live: Option<(&Live, bool)>, last_started: Option<Digest>) -> Next {
    let work = work(job);
    let Some((live, is_ours)) = live.filter(|(live, _)| !live.metadata.is_terminating()) else {
        return if job.expires() && last_started == Some(work) { Next::Rest } else { Next::Create };
    };
    let is_outdated = match marked_work(live) {
        Some(marked) => marked != work.to_string(),
        // A Job has no hash if it was adopted, or was created when records had format 1.
        None => last_started.is_some_and(|started| started != work),
    };
    if is_ours && is_outdated { Next::Replace } else { Next::Update }
}

/// Deletes a Job of ours and waits for its pods to end, so that two runs never overlap.
pub(crate) async fn retire(api: &Api, job: &Found, timeout: Duration) -> Result<()> {
    ensure!(
        !Storage::read(api).await?.guards(job),
        "it has changed, and making it anew would delete a claim that it owns; give the changed Job another name"
    );
    api.send_deletion(job, "Foreground").await?;
    await_end(api, &job.place, timeout).await
}

async fn await_end(api: &Api, place: &Place, timeout: Duration) -> Result<()> {
    let is_gone = api.await_gone(place, Instant::now() + timeout).await?;
    ensure!(is_gone, "the former Job is still being deleted, and the new one starts once its pods have ended");
    Ok(())
}

impl Manifests<'_> {
    /// Returns the body and the query of the request that applies a Job.
    fn job_request(&self, job: &Object, live: Option<&Live>) -> (Value, String) {
        let (mut body, query) = self.request(job, live);
        // An existing Job without the annotation does not get one, so that an unchanged file needs no write.
        if live.is_none_or(|live| self.api.owns(live) && marked_work(live).is_some()) {
            edit::set_annotation(&mut body, WORK, work(job).to_string());
        }
        (body, query)
    }

    async fn examine_job(&self, job: &Object, place: &Place, record: &Record) -> Result<(Next, Effect, Option<Live>)> {
        let live = self.api.client.get_as::<Live>(&place.path).await?;
        let mut next = decide(job, live.as_ref().map(|live| (live, self.api.owns(live))), record.last_started(&job.id));
        if let (Next::Update, Some(found)) = (next, &live) {
            let may_be_outdated = self.api.owns(found) && marked_work(found).is_none() && !self.is_repeat;
            match self.edit_effect(job, place, found, &self.job_request(job, Some(found))).await {
                Err(error) if may_be_outdated && error.is::<Immutable>() => next = Next::Replace,
                effect => return Ok((next, effect?, live)),
            }
        }
        let effect = match next {
            Next::Replace => {
                // The new Job is validated first, so that an invalid edit does not get the existing Job deleted.
                self.api.require_valid(place, &self.job_request(job, None).0).await?;
                Effect::of_new_run(&place.id)
            }
            Next::Create => Effect::of_creation(&place.id),
            Next::Rest | Next::Update => Effect::default(),
        };
        Ok((next, effect, live))
    }

    pub(crate) async fn compare_job(&self, job: &Object, place: &Place, record: &Record) -> Result<Effect> {
        self.examine_job(job, place, record).await.map(|(_, effect, _)| effect)
    }

    async fn note_started(&self, job: &Object, work: Option<Digest>, record: &mut Record) -> Result<()> {
        if record.last_started(&job.id) != work {
            let mut changed = record.clone();
            changed.set_started(&job.id, work);
            self.api.save(self.name, &changed).await?;
            *record = changed;
        }
        Ok(())
    }

    /// Creates the Job without its time to live, so that it does not expire yet, and returns it.
    async fn start_job(&self, job: &Object, place: &Place) -> Result<Live> {
        let (mut body, query) = self.job_request(job, None);
        if let Some(spec) = body["spec"].as_object_mut() {
            spec.shift_remove(TTL);
        }
        self.api.patch(place, &body, &query).await.map(Live::new)
    }

    async fn update_job(&self, job: &Object, place: &Place, live: &Live) -> Result<()> {
        let (mut body, query) = self.job_request(job, Some(live));
        // Without the UID, this write would recreate a Job that has just expired.
        edit::require_uid(&mut body, live.metadata.uid.as_deref());
        match self.api.patch(place, &body, &query).await {
            Err(_) if job.expires() && self.api.client.get(&place.path).await?.is_none() => Ok(()),
            written => written.map(drop),
        }
    }

    /// Creates, updates or replaces a Job as needed. It saves the record when it starts the Job.
    pub(crate) async fn apply_job(&self, job: &Object, place: &Place, record: &mut Record) -> Result<Effect> {
        let (next, effect, live) = self.examine_job(job, place, record).await?;
        let (live, needs_write) = match (next, live) {
            (Next::Rest, _) => return Ok(effect),
            (Next::Update, Some(live)) => (live, !effect.changes.is_empty() || !self.is_repeat),
            (Next::Replace, Some(live)) => {
                // A record of format 1 may list this work as started, though the API had refused it.
                if record.last_started(&job.id) == Some(work(job)) {
                    self.note_started(job, None, record).await?;
                }
                retire(self.api, &Found { place: place.clone(), live }, self.timeout).await?;
                (self.start_job(job, place).await?, job.expires())
            }
            _ => {
                await_end(self.api, place, self.timeout).await?;
                (self.start_job(job, place).await?, job.expires())
            }
        };
        self.note_started(job, Some(work(job)), record).await?;
        if needs_write {
            self.update_job(job, place, &live).await?;
        }
        Ok(effect)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::job;

    fn made_from(job: &Object) -> Live {
        Live::new(json!({"metadata": {"annotations": {WORK: work(job)}}}))
    }

    #[test]
    fn a_changed_job_runs_whether_the_former_is_there_or_not() {
        for ttl in [None, Some(0)] {
            let old = job("a", "one", ttl);
            let new = job("a", "two", ttl);
            let mut going = made_from(&old);
            going.edit(|json| json["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into());
            let next = |live: Option<&Live>| decide(&new, live.map(|live| (live, true)), Some(work(&old)));
            assert_eq!(next(Some(&made_from(&old))), Next::Replace);
            assert_eq!(next(Some(&Live::default())), Next::Replace);
            assert_eq!([next(Some(&going)), next(None)], [Next::Create; 2]);
        }
    }

    #[test]
    fn a_job_that_has_started_does_not_start_again() {
        let old = job("a", "one", Some(0));
        let new = job("a", "two", Some(0));
        // A run was killed before it could save the record.
        assert_eq!(decide(&new, Some((&made_from(&new), true)), Some(work(&old))), Next::Update);
        assert_eq!(decide(&new, Some((&Live::default(), true)), Some(work(&new))), Next::Update);
        assert_eq!(decide(&new, None, Some(work(&new))), Next::Rest);
    }

    #[test]
    fn a_borrowed_job_is_never_replaced() {
        let old = job("a", "one", None);
        let new = job("a", "two", None);
        assert_eq!(decide(&new, Some((&made_from(&old), false)), Some(work(&old))), Next::Update);
    }

    #[test]
    fn labels_and_steering_are_not_work() {
        let mut steered = job("a", "one", Some(60));
        steered.body["metadata"]["labels"] = json!({"team": "shop"});
        steered.body["spec"]["suspend"] = true.into();
        assert_eq!(work(&steered), work(&job("a", "one", None)));
        steered.body["spec"]["backoffLimit"] = 9.into();
        assert_ne!(work(&steered), work(&job("a", "one", None)));
    }
}
