//! Keeping Helm from deleting objects that must stay, when it upgrades or uninstalls a release.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kubestead_kubeapi::MERGE;
use kubestead_spec::Name;
use serde_json::json;

use crate::api::{Found, MANAGER, STAMP};
use crate::data::Storage;
use crate::wanted::spellings;
use crate::{Api, Id, Object, Record, Release, claims};

const KEEP: &str = "helm.sh/resource-policy";

/// An object that Helm must not delete.
#[derive(Clone)]
pub(crate) struct Kept {
    pub found: Found,
    /// Whether the add-on has made the object, and so may delete it later.
    pub is_own: bool,
}

impl Kept {
    /// Returns whether an ID from a manifest refers to this object. Such an ID gets a default namespace even if its
    /// kind is cluster-scoped, so it is also compared without one.
    pub fn is(&self, in_manifest: &Id) -> bool {
        self.found.id() == in_manifest || *self.found.id() == in_manifest.unscoped()
    }
}

/// Returns the existing objects that Helm could delete together with a release.
pub(crate) async fn live_objects(api: &Api, release: &Release) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for object in release.all_objects()? {
        found.extend(api.live(&object.id).await?);
    }
    Ok(found)
}

/// Returns the objects that must survive an upgrade of a release to `objects`. `listed` has the objects of the add-ons
/// that are not charts.
pub(crate) async fn in_upgrade(
    api: &Api,
    record: &Record,
    release: &Release,
    objects: &[Object],
    listed: &BTreeSet<Id>,
) -> Result<Vec<Kept>> {
    let present = live_objects(api, release).await?;
    let staying: BTreeSet<Id> = spellings(objects).chain(listed.iter().cloned()).collect();
    let mut leaving = BTreeMap::new();
    for found in present.iter().filter(|found| release.id.has_made(&found.live)) {
        leaving.insert(found.id().clone(), found.clone());
    }
    // Data that left the chart in an earlier upgrade may need a Secret that leaves it in this one.
    for id in record.inventory.iter().filter(|id| !staying.contains(id)) {
        if let Some(found) = api.live(id).await?.filter(|found| api.owns(&found.live)) {
            leaving.insert(found.id().clone(), found);
        }
    }
    let is_kept = |id: &Id| {
        staying.contains(id)
            || (id.is_claim() && objects.iter().any(|set| claims::fits_template(&set.id, &set.body, id)))
    };
    let is_mounted = |claim: &Id| objects.iter().any(|object| claims::mounts(&object.id, &object.body, claim));
    let leaving: Vec<Found> =
        leaving.into_values().filter(|found| !is_kept(found.id()) && !found.live.metadata.is_terminating()).collect();
    let storage = Storage::read(api).await?;
    let assessment = storage.assess(&leaving, is_kept, is_mounted);

    let mut kept: Vec<Kept> = assessment.made.into_iter().map(|found| Kept { found, is_own: true }).collect();
    for found in present {
        let is_own = release.id.has_made(&found.live);
        // An object that holds data is protected even if it stays in the chart, since a chart may render differently
        // each time.
        if !is_own
            || listed.contains(found.id())
            || storage.guards(&found)
            || assessment.companions.contains(found.id())
        {
            kept.push(Kept { found, is_own });
        }
    }
    Ok(kept)
}

/// Annotates objects so that Helm does not delete them. The add-on's own objects also enter its inventory and get the
/// cluster's ID, so that they can be deleted later.
pub(crate) async fn raise(api: &Api, name: &Name, record: &mut Record, kept: &[Kept]) -> Result<()> {
    record.inventory.extend(kept.iter().filter(|kept| kept.is_own).map(|kept| kept.found.id().clone()));
    api.save(name, record).await?;
    for Kept { found: Found { place, live }, is_own } in kept {
        // If an add-on of manifests has applied the object, applying only annotations under the same field manager
        // would remove that add-on's fields. Such an object gets a merge patch instead.
        if *is_own && !live.metadata.is_applied_by(MANAGER) {
            api.annotate(place, live, json!({KEEP: "keep", STAMP: api.cluster})).await?;
        } else if live.metadata.annotation(KEEP) != Some("keep") {
            let patch = json!({"metadata": {"annotations": {KEEP: "keep"}}});
            api.client.write(("PATCH", place.path.clone(), MERGE, patch)).await?;
        }
    }
    Ok(())
}
