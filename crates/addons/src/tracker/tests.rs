//! Tests what following an add-on costs, and that no change to it is missed.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::*;
use crate::fake_api::{FakeApi, Traffic};
use crate::manifests::Manifests;
use crate::testing::{config_maps, install, job, object, titles};

/// Follows the add-on `shop` as an agent does, but repairs nothing.
struct Follower {
    api: Api,
    watches: VersionWatches,
    trackers: Trackers,
}

impl Follower {
    /// Installs the add-on, and runs the rounds in which everything is read and the watches begin.
    async fn of(fake: &FakeApi, objects: &[Object]) -> Self {
        let api = fake.connect().await;
        install(&api, objects).await;
        let mut follower =
            Self { watches: VersionWatches::new(api.client.clone()), api, trackers: Trackers::default() };
        follower.round().await;
        follower.round().await;
        fake.take_traffic();
        follower
    }

    /// Returns whether the add-on is ready, and the objects that have drifted.
    async fn round(&mut self) -> (bool, Vec<String>) {
        sleep(Duration::from_secs(10)).await;
        self.trackers.update(&self.api, &mut self.watches).await.unwrap();
        let (name, tracker) = self.trackers.addons.iter_mut().next().unwrap();
        let is_ready = tracker.measure(&self.api, &mut self.watches).await.unwrap();
        self.watches.end_unused();
        let mut drifted = Vec::new();
        for object in tracker.changed_objects().unwrap() {
            let manifests = Manifests {
                api: &self.api,
                name,
                objects: std::slice::from_ref(&object),
                adopt: false,
                is_repeat: true,
                may_lose_claims: false,
                timeout: Duration::ZERO,
                seen: &tracker.seen,
            };
            let (effect, faults) = manifests.compare(tracker.record()).await;
            assert!(faults.is_none(), "{faults:?}");
            if !effect.changes.is_empty() {
                drifted.push(object.id.name.clone());
            }
        }
        (is_ready, drifted)
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_add_on_of_1500_objects_costs_nothing_and_a_change_costs_only_itself() {
    let fake = FakeApi::default();
    let mut follower = Follower::of(&fake, &config_maps(1500)).await;
    for _ in 0..6 {
        assert_eq!(follower.round().await, (true, Vec::new()));
    }
    assert_eq!(fake.take_traffic(), Traffic { requests: 0, bytes: 0 });

    fake.patch("ConfigMap", "shop", "settings-7", json!({"data": {"colour": "green"}}));
    assert_eq!(follower.round().await, (true, titles(["settings-7"])));
    let traffic = fake.take_traffic();
    assert!(traffic.requests == 2 && traffic.bytes < 2000, "{traffic:?}");
}

#[tokio::test(start_paused = true)]
async fn drift_is_found_in_every_round_until_it_is_repaired() {
    let fake = FakeApi::default();
    let objects = config_maps(3);
    let mut follower = Follower::of(&fake, &objects).await;
    fake.delete("ConfigMap", "shop", "settings-0");
    fake.patch("ConfigMap", "shop", "settings-1", json!({"metadata": {"labels": null}}));
    fake.patch("ConfigMap", "shop", "settings-2", json!({"data": {"theirs": "stays"}}));
    for _ in 0..2 {
        assert_eq!(follower.round().await, (false, titles(["settings-0", "settings-1"])));
    }
    install(&follower.api, &objects).await;
    assert_eq!(follower.round().await, (true, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn a_borrowed_object_and_an_expired_job_cost_nothing_either() {
    let fake = FakeApi::default();
    fake.patch("ConfigMap", "shop", "settings-0", json!({}));
    let mut follower = Follower::of(&fake, &[config_maps(2), vec![job("migrate", "true", Some(0))]].concat()).await;
    fake.delete("Job", "shop", "migrate");
    follower.round().await;
    follower.round().await;
    fake.take_traffic();
    assert_eq!(follower.round().await, (true, Vec::new()));
    assert_eq!(fake.take_traffic().requests, 0);

    fake.patch("ConfigMap", "shop", "settings-0", json!({"data": {"colour": null}}));
    assert_eq!(follower.round().await, (true, titles(["settings-0"])));
}

#[tokio::test(start_paused = true)]
async fn readiness_follows_a_workloads_status() {
    let fake = FakeApi::default();
    let web =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"replicas": 1}});
    let mut follower = Follower::of(&fake, &[object(web)]).await;
    for available in [1, 0, 1] {
        let status =
            json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "availableReplicas": available});
        fake.patch("Deployment", "shop", "web", json!({"status": status}));
        assert_eq!(follower.round().await, (available == 1, Vec::new()));
    }
}
