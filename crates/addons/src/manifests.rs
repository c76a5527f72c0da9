//! Comparing and applying a list of objects.
//!
//! What an add-on makes is stamped, and is then its own: drift in it is overwritten. An object that was there before is
//! only borrowed. It gets the fields that nobody else has set otherwise, and is never deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures::stream::{self, StreamExt};
use kubestead_kubeapi::refusal;
use kubestead_plan::Change;
use kubestead_spec::Locked;
use kubestead_spec::{Digest, Name};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::{MANAGER, Place, STAMP, is_applied_by, is_going};
use crate::{Api, Id, Object, PARALLEL, Record, diff, ready};

const ADDON_LABEL: &str = "kubestead.dev/addon";
/// The API takes a moment to serve a new kind.
const ESTABLISHING: Duration = Duration::from_secs(20);
const LISTED: usize = 5;

/// An add-on's objects, and how they are to be applied.
pub struct Manifests<'a> {
    pub api: &'a Api,
    pub name: &'a Name,
    pub objects: &'a [Object],
    pub adopt: bool,
    /// Whether these very objects have all been applied before.
    pub is_repeat: bool,
    /// The add-on's record as it was before.
    pub before: &'a Record,
    /// The version in which each object was last seen to be right, which saves asking the API to compare it.
    pub seen: &'a Mutex<BTreeMap<Id, Value>>,
}

/// Why some objects could not be applied or compared.
#[derive(Debug)]
pub struct Faults {
    lines: Vec<String>,
    /// Whether all may pass by themselves, as when a webhook or another add-on's kind is not there yet.
    pub may_pass: bool,
}

impl std::fmt::Display for Faults {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.lines[..self.lines.len().min(LISTED)].join("; "))?;
        self.lines.len().checked_sub(LISTED + 1).map_or(Ok(()), |more| write!(f, "; and {} more", more + 1))
    }
}

impl std::error::Error for Faults {}

pub fn digest(objects: &[Object]) -> Result<Digest> {
    Ok(Digest::of(&serde_json::to_vec(objects)?))
}

pub(crate) fn creation(id: &Id) -> Change {
    Change::live(id.to_string(), None, Some("new".into()))
}

/// The changes of those that went well, and the faults of the rest.
pub(crate) fn gather<'a>(
    outcomes: impl IntoIterator<Item = (&'a Object, Result<Vec<Change>>)>,
) -> (Vec<Change>, Option<Faults>) {
    let (mut changes, mut faults) = (Vec::new(), Faults { lines: Vec::new(), may_pass: true });
    for (object, outcome) in outcomes {
        match outcome {
            Ok(own) => changes.extend(own),
            Err(error) => {
                let cure = if refusal(&error) == Some(409) {
                    " (it was there before; `adopt: true` takes it over)"
                } else {
                    ""
                };
                let reason = error.root_cause().to_string();
                faults.lines.push(format!(
                    "{}: {}{cure}",
                    object.id,
                    object.scrub(&reason.split_whitespace().collect::<Vec<_>>().join(" "))
                ));
                faults.may_pass &= !matches!(refusal(&error), Some(400 | 409 | 422))
                    && !reason.contains("failed to create typed patch");
            }
        }
    }
    (changes, Some(faults).filter(|faults| !faults.lines.is_empty()))
}

impl Manifests<'_> {
    /// What is sent for an object, and the query that goes with it.
    fn request(&self, object: &Object, live: Option<&Value>) -> (Value, String) {
        // Kubestead's own objects are nobody's to adopt.
        let is_own = live.is_none_or(|live| self.api.owns(live) || (self.adopt && !is_applied_by(live, "kubestead")));
        let mut body = object.body.clone();
        if is_own {
            body["metadata"]["annotations"][STAMP] = self.api.cluster.to_string().into();
            body["metadata"]["labels"][ADDON_LABEL] = self.name.as_str().into();
        } else {
            // A manifest that was exported from this cluster has it.
            body["metadata"]
                .get_mut("annotations")
                .and_then(Value::as_object_mut)
                .map(|annotations| annotations.shift_remove(STAMP));
        }
        (body, format!("fieldManager={MANAGER}&force={is_own}"))
    }

    async fn keep_at(&self, object: &Object, place: &Place, write: bool, was_hidden: bool) -> Result<Vec<Change>> {
        let (live, seen) = (self.api.client.get(&place.path).await?, || self.seen.locked());
        let (body, query) = self.request(object, live.as_ref());
        let changes = match &live {
            None if object.expires() && self.before.spent.contains(&object.digest()) => return Ok(Vec::new()),
            None => vec![creation(&place.id)],
            Some(live) if seen().get(&object.id) == Some(&live["metadata"]["resourceVersion"]) => Vec::new(),
            Some(live) => {
                ensure!(!is_going(live), "it is still being deleted");
                let would_be = self.api.patch(place, &body, &format!("{query}&dryRun=All")).await?;
                let changes = diff::changes(&place.id, live, &would_be, object.hidden || was_hidden);
                seen().extend(
                    changes.is_empty().then(|| (object.id.clone(), live["metadata"]["resourceVersion"].clone())),
                );
                changes
            }
        };
        // A new list may claim a field whose value is there already, and only a claimed one goes when it leaves.
        if write && (!changes.is_empty() || !self.is_repeat) {
            self.api.patch(place, &body, &query).await?;
        }
        Ok(changes)
    }

    async fn keep(&self, object: &Object, write: bool, was_hidden: bool) -> Result<Vec<Change>> {
        let defines =
            |other: &Object| other.id.is_definition() && other.body["spec"]["group"] == object.id.group.as_str();
        let started = Instant::now();
        loop {
            match self.api.place(&object.id, object.version()).await? {
                Some(place) => return self.keep_at(object, &place, write, was_hidden).await,
                None if !write => return Ok(vec![creation(&object.id)]),
                None if self.objects.iter().any(defines) && started.elapsed() < ESTABLISHING => {
                    sleep(Duration::from_millis(100)).await
                }
                None => bail!(
                    "the API has no such kind in {}; list the add-on that brings it in `dependsOn`",
                    object.version()
                ),
            }
        }
    }

    async fn each(&self, write: bool) -> (Vec<Change>, Option<Faults>) {
        let (mut ordered, mut outcomes): (Vec<&Object>, _) = (self.objects.iter().collect(), Vec::new());
        ordered.sort_by_key(|object| object.id.rank());
        // The values that these replace may have been encrypted, though these are not.
        let earlier = if write || self.is_repeat { Vec::new() } else { self.before.objects().unwrap_or_default() };
        let was_hidden = |id: &Id| earlier.iter().any(|old| old.hidden && old.id == *id);
        for rank in ordered.chunk_by(|one, other| one.id.rank() == other.id.rank()) {
            let keep = async |object: &&Object| self.keep(object, write, was_hidden(&object.id)).await;
            outcomes.extend(stream::iter(rank).map(keep).buffered(PARALLEL).collect::<Vec<_>>().await);
        }
        gather(ordered.into_iter().zip(outcomes))
    }

    /// What applying would change, by the API's own dry run.
    pub async fn compare(&self) -> (Vec<Change>, Option<Faults>) {
        self.each(false).await
    }

    /// CRDs and namespaces go first. An object that fails holds up no other.
    pub async fn apply(&self) -> (Vec<Change>, Option<Faults>) {
        self.each(true).await
    }

    /// For the record, once they have been applied.
    pub async fn spent(&self) -> BTreeSet<Digest> {
        let mut spent = BTreeSet::new();
        for job in self.objects.iter().filter(|object| object.expires()) {
            if self.before.spent.contains(&job.digest())
                || self.api.live(&job.id).await.is_ok_and(|live| live.is_some())
            {
                spent.insert(job.digest());
            }
        }
        spent
    }
}

/// The first object that is not ready, and why.
pub async fn unready(api: &Api, objects: &[Object]) -> Result<Option<String>> {
    for object in objects {
        let reason =
            match api.live(&object.id).await.map_err(|error| anyhow!("{}: {}", object.id, error.root_cause()))? {
                Some((place, live)) => ready::waits(&place.id, &live),
                None => (!object.expires()).then(|| "it does not exist".into()),
            };
        if let Some(reason) = reason {
            return Ok(Some(format!("{} is not ready: {reason}", object.id)));
        }
    }
    Ok(None)
}
