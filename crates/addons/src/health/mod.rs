//! Measuring whether an add-on is ready now, and saying why not.
//!
//! The objects are read with one or two lists for each kind, so the number of requests does not depend on how many
//! objects there are.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::try_join_all;
use kubestead_k8s::AnyObject;
use kubestead_kubeapi::ObjectKey;

use crate::api::Live;
use crate::causes::{self, Weight};
use crate::faults::shorten;
use crate::namespace::{self, Presence};
use crate::suspect::{Degree, Goal, Suspect};
use crate::{Api, Id, Object, Record, Release};

/// The most objects whose pods are examined in one measurement.
const EXAMINED: usize = 8;

/// An object that makes its add-on unready, and why.
pub(crate) struct Finding {
    id: Id,
    reason: String,
}

/// Groups objects by their API version and their kind.
pub(crate) fn by_kind(objects: &[Object]) -> Vec<Vec<&Object>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for object in objects {
        kinds.entry((object.version(), object.id.kind.as_str())).or_default().push(object);
    }
    kinds.into_values().collect()
}

async fn list(api: &Api, path: &str, with_status: bool) -> Result<BTreeMap<ObjectKey, Live>> {
    let items: Vec<Live> =
        if with_status { api.client.list_as(path).await? } else { api.client.list_metadata_as(path).await? };
    let key = |live: &Live| (live.metadata.namespace.clone(), live.metadata.name.clone());
    Ok(items.into_iter().map(|live| (key(&live), live)).collect())
}

/// Returns the suspects among objects that are all of one kind.
async fn suspects_of_kind(api: &Api, record: &Record, objects: Vec<&Object>) -> Result<Vec<Suspect>> {
    let Some(first) = objects.first().copied() else { return Ok(Vec::new()) };
    let ids: Vec<&Id> = objects.iter().map(|object| &object.id).collect();
    let Some(collection) = api.collection(&first.id, first.version()).await? else {
        return Ok(ids.into_iter().filter_map(|id| Suspect::by_presence(id, false, None)).collect());
    };
    let goal = Goal::of(record);
    let with_status = goal.reads_status(&first.id);
    let labelled = format!("{}?{}", collection.path_around(&ids).unwrap_or_default(), record.label_query());
    let mut present = list(api, &labelled, with_status).await?;
    let unlabelled: Vec<&Id> = ids.into_iter().filter(|id| !present.contains_key(&collection.key(id))).collect();
    if let Some(path) = collection.path_around(&unlabelled) {
        let others = list(api, &path, with_status).await?;
        present.extend(others);
    }
    let mut suspects = Vec::new();
    for object in objects {
        let live = present.get(&collection.key(&object.id));
        suspects.extend(Suspect::of(&collection.place(&object.id).id, object.expires(), live, goal));
    }
    Ok(suspects)
}

/// Returns a message if a namespace has been deleted, which explains why anything in it is missing.
async fn namespace_loss(api: &Api, name: &str) -> Result<Option<String>> {
    if name.is_empty() {
        return Ok(None);
    }
    Ok(match namespace::presence(api, name).await? {
        Presence::Present => None,
        Presence::Terminating => Some(format!("its namespace {name} is being deleted")),
        Presence::Absent => Some(format!("its namespace {name} has been deleted")),
    })
}

async fn is_any_node_cordoned(api: &Api) -> Result<bool> {
    let path = "/api/v1/nodes?fieldSelector=spec.unschedulable%3Dtrue";
    Ok(!api.client.list_metadata_as::<AnyObject>(path).await?.is_empty())
}

/// Returns the suspect that best explains why an add-on is not ready, or `None` if none of them makes it so.
pub(crate) async fn examine(api: &Api, mut suspects: Vec<&Suspect>) -> Result<Option<Finding>> {
    suspects.sort_by_key(|suspect| (suspect.degree, suspect.id.rank()));
    if let Some(gone) = suspects.first().copied().filter(|suspect| suspect.degree == Degree::Gone) {
        let reason = namespace_loss(api, &gone.id.namespace).await?.unwrap_or_else(|| gone.reason.clone());
        return Ok(Some(Finding { id: gone.id.clone(), reason }));
    }
    suspects.truncate(EXAMINED);
    // An object that is only starting is named unless another has a lasting cause, for which it may be waiting.
    let mut starting = None;
    for suspect in suspects {
        let cause = match &suspect.pods {
            Some(pods) => causes::find(api, &suspect.id.namespace, pods).await?,
            None => None,
        };
        let is_down = suspect.degree == Degree::Down;
        let weight = cause.as_ref().map(|cause| cause.weight);
        let is_lasting = match weight {
            Some(Weight::Fault) => true,
            Some(Weight::Stuck) => is_down || !is_any_node_cordoned(api).await?,
            Some(Weight::Passing) | None => false,
        };
        let reason = match cause {
            Some(cause) => format!("{}; {}", suspect.reason, cause.text),
            None => suspect.reason.clone(),
        };
        let finding = Finding { id: suspect.id.clone(), reason };
        if is_lasting {
            return Ok(Some(finding));
        }
        if is_down && starting.is_none() {
            starting = Some(finding);
        }
    }
    Ok(starting)
}

/// Returns a message that names an object which is not ready and says why, or `None` if the add-on is ready.
///
/// While the record says that the add-on's `wait` is not met, every rollout and every Job must have finished.
/// Otherwise the objects need only do their work.
pub async fn unready(api: &Api, record: &Record, objects: &[Object]) -> Result<Option<String>> {
    let lists: Vec<_> = by_kind(objects).into_iter().map(|kind| suspects_of_kind(api, record, kind)).collect();
    let suspects = try_join_all(lists).await?.concat();
    let Some(Finding { id, mut reason }) = examine(api, Vec::from_iter(&suspects)).await? else { return Ok(None) };
    // Kubernetes quotes images, commands and keys in its messages, and those may come from an encrypted file.
    if let Some(object) = objects.iter().find(|object| object.id == id || object.id.unscoped() == id) {
        reason = object.scrub(&reason);
    }
    let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ");
    Ok(Some(format!("{id} is not ready: {}", shorten(&reason))))
}

/// Returns the objects of an add-on that has been applied, or `None` if it is a chart whose release is gone.
pub(crate) async fn objects_of(api: &Api, record: &Record) -> Result<Option<Vec<Object>>> {
    match &record.release {
        Some((id, _)) => Release::read(api, id).await?.map(|found| found.objects(record.has_secret_values)).transpose(),
        None => record.objects().map(Some),
    }
}

/// Returns why an add-on that has been applied is not ready now, or `None` if it is.
pub async fn measure(api: &Api, record: &Record) -> Result<Option<String>> {
    if let Some(objects) = objects_of(api, record).await? {
        return unready(api, record, &objects).await;
    }
    let namespace = record.release.as_ref().map_or("", |(id, _)| id.namespace.as_str());
    let loss = namespace_loss(api, namespace).await?.unwrap_or_else(|| "its Helm release is gone".into());
    Ok(Some(format!("{loss}; `kubestead apply` installs it again")))
}
