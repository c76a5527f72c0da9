//! Finding the data that could be lost when objects are deleted.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::api::Found;
use crate::{Api, Id, claims};

/// The built-in finalizers, which only control the order of a deletion.
const HARMLESS: [&str; 2] = ["foregroundDeletion", "orphan"];

/// All of a cluster's PersistentVolumeClaims, and the StatefulSets that have claim templates.
#[derive(Default)]
pub(crate) struct Storage {
    pub claims: Vec<Found>,
    pub sets: Vec<Found>,
}

/// What the deletion of some objects would put at risk.
#[derive(Default)]
pub(crate) struct Assessment {
    /// The objects that are deleted only if the user names them. They include the claims in `made`.
    pub guarded: BTreeSet<Id>,
    /// The claims that the StatefulSets among the objects have made.
    pub made: Vec<Found>,
    /// The claims that somebody else has made, and that only the leaving objects use. They are never deleted.
    pub borrowed: BTreeSet<Id>,
    /// The objects without which the data could not be opened, or a finalizer could not run.
    pub companions: BTreeSet<Id>,
}

/// Returns whether this is a custom object with a controller's finalizer. That controller acts when the object is
/// deleted, and may delete anything that the object represents.
fn has_finalizers(object: &Found) -> bool {
    let mut finalizers = object.live.metadata.finalizers.iter();
    object.id().is_custom() && finalizers.any(|name| HARMLESS.iter().all(|harmless| name != harmless))
}

impl Storage {
    pub async fn read(api: &Api) -> Result<Self> {
        let (mut claims, mut sets) = tokio::try_join!(
            api.all("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
            api.all("apps/v1", "StatefulSet", "statefulsets"),
        )?;
        claims.retain(|claim| !claim.live.metadata.is_terminating());
        sets.retain(|set| claims::has_templates(set.id(), set.live.json()));
        Ok(Self { claims, sets })
    }

    /// Returns whether deleting an object may delete data: its own, or data that a controller keeps for it.
    pub fn guards(&self, object: &Found) -> bool {
        object.id().holds_data(object.live.json())
            || has_finalizers(object)
            || self.claims.iter().chain(&self.sets).any(|owned| object.is_owner_of(owned))
    }

    /// Works out what the deletion of `leaving` puts at risk. `is_kept` says whether a claim belongs to something that
    /// stays, and `is_mounted` whether something that stays mounts it.
    pub fn assess(
        &self,
        leaving: &[Found],
        is_kept: impl Fn(&Id) -> bool,
        is_mounted: impl Fn(&Id) -> bool,
    ) -> Assessment {
        let mut found = Assessment::default();
        found.guarded.extend(leaving.iter().filter(|object| self.guards(object)).map(|object| object.id().clone()));
        let mut borrowers = BTreeSet::new();
        for claim in &self.claims {
            let goes_anyway = leaving.iter().any(|object| object.id() == claim.id() || object.is_owner_of(claim));
            if goes_anyway || is_kept(claim.id()) {
                continue;
            }
            let fits = |set: &Found| claims::fits_template(set.id(), set.live.json(), claim.id());
            if leaving.iter().any(|set| fits(set) && claims::bears_selector(set.live.json(), &claim.live.metadata)) {
                found.guarded.insert(claim.id().clone());
                found.made.push(claim.clone());
            } else if !is_mounted(claim.id()) {
                for user in
                    leaving.iter().filter(|user| fits(user) || claims::mounts(user.id(), user.live.json(), claim.id()))
                {
                    found.borrowed.insert(claim.id().clone());
                    borrowers.insert(user.id().clone());
                }
            }
        }
        found.companions = found.companions_among(leaving, borrowers);
        found
    }
}

impl Assessment {
    /// Returns the claims, volumes and custom objects that hold data or represent some.
    pub fn data(&self) -> impl Iterator<Item = &Id> {
        self.guarded.iter().filter(|id| !id.is_container()).chain(&self.borrowed)
    }

    fn companions_among(&self, leaving: &[Found], borrowers: BTreeSet<Id>) -> BTreeSet<Id> {
        let unguarded = leaving.iter().map(Found::id).filter(|id| !self.guarded.contains(id)).cloned();
        // Any of the leaving objects may be part of the controller that runs the finalizer.
        if leaving.iter().any(has_finalizers) {
            return unguarded.collect();
        }
        let secrets: BTreeSet<Id> = unguarded.filter(|id| id.is("", "Secret")).collect();
        if secrets.is_empty() || self.data().next().is_none() {
            return BTreeSet::new();
        }
        // Only its workload links a borrowed claim to the Secrets, so that workload is kept together with them.
        secrets.into_iter().chain(borrowers).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{claim, deployment, found, plain, stateful_set, titles};

    fn assess(leaving: &[Found], claims: &[Found]) -> Assessment {
        Storage { claims: claims.into(), sets: Vec::new() }.assess(leaving, |_| false, |_| false)
    }

    fn login() -> Found {
        found(&plain("v1", "Secret", "login"))
    }

    #[test]
    fn a_stateful_sets_claims_are_its_data_and_keep_its_secret() {
        let leaving = [found(&stateful_set("db")), login(), found(&plain("v1", "Service", "db"))];
        let claims = [claim("data-db-0", "db"), claim("data-other-0", "other")].each_ref().map(found);
        let assessed = assess(&leaving, &claims);
        assert_eq!(titles(&assessed.guarded), ["PersistentVolumeClaim/shop/data-db-0"]);
        assert_eq!(titles(&assessed.companions), ["Secret/shop/login"]);

        let without = assess(&leaving, &[]);
        assert!(without.guarded.is_empty() && without.companions.is_empty());
    }

    #[test]
    fn a_claim_that_somebody_else_has_made_is_data_but_is_never_deleted() {
        let leaving = [found(&stateful_set("db")), found(&deployment("web", "uploads")), login()];
        let claims = [claim("data-db-0", "by-hand"), claim("uploads", "by-hand")].each_ref().map(found);
        let assessed = assess(&leaving, &claims);
        assert!(assessed.guarded.is_empty() && assessed.made.is_empty());
        assert_eq!((assessed.borrowed.len(), assessed.companions.len()), (2, 3));
    }

    #[test]
    fn a_claim_that_goes_on_serving_the_file_is_not_at_risk() {
        let storage = Storage { claims: vec![found(&claim("uploads", "web"))], sets: Vec::new() };
        let leaving = [found(&deployment("old-name", "uploads")), login()];
        assert_eq!(storage.assess(&leaving, |_| false, |_| true).data().count(), 0);
        assert_eq!(storage.assess(&leaving, |_| true, |_| false).data().count(), 0);
    }

    #[test]
    fn a_custom_object_with_a_finalizer_keeps_all_that_leaves_with_it() {
        let with = |finalizer: &str| {
            let mut bucket = found(&plain("example.test/v1", "Bucket", "photos"));
            bucket.live.edit(|json| json["metadata"]["finalizers"] = json!([finalizer]));
            assess(&[bucket, found(&deployment("controller", "none"))], &[])
        };
        assert_eq!(titles(with("example.test/empty").guarded), ["Bucket/shop/photos"]);
        assert_eq!(titles(with("example.test/empty").companions), ["Deployment/shop/controller"]);
        assert!(with("foregroundDeletion").guarded.is_empty());
    }

    #[test]
    fn an_object_from_a_crd_below_k8s_io_is_custom() {
        for (version, is_guarded) in [("objectstorage.k8s.io/v1alpha1", true), ("networking.k8s.io/v1", false)] {
            let mut object = found(&plain(version, "Thing", "photos"));
            object.live.edit(|json| json["metadata"]["finalizers"] = json!(["example.test/empty"]));
            assert_eq!(Storage::default().guards(&object), is_guarded, "{version}");
        }
    }

    #[test]
    fn the_owner_of_a_claim_or_of_a_stateful_set_is_guarded() {
        let database = found(&plain("example.test/v1", "Database", "db"));
        let mut owned = found(&stateful_set("db"));
        assert!(!Storage { claims: Vec::new(), sets: vec![owned.clone()] }.guards(&database));
        owned.live.edit(|json| json["metadata"]["ownerReferences"] = json!([{"uid": database.live.metadata.uid}]));
        assert!(Storage { claims: Vec::new(), sets: vec![owned.clone()] }.guards(&database));
        assert!(Storage { claims: vec![owned], sets: Vec::new() }.guards(&database));
    }
}
