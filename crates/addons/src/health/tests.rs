//! Tests what is said of an add-on whose objects have met each kind of trouble.

use serde_json::{Value, json};

use super::*;
use crate::fake_api::FakeApi;
use crate::testing::{config_maps, install, job, object};
use crate::{ReleaseId, State};

/// An add-on whose only object is the Deployment `shop/web`.
struct Shop {
    fake: FakeApi,
    api: Api,
    record: Record,
}

impl Shop {
    async fn with(objects: &[Object]) -> Self {
        let fake = FakeApi::default();
        fake.patch("Namespace", "", "shop", json!({}));
        let api = fake.connect().await;
        let record = install(&api, objects).await;
        Self { fake, api, record }
    }

    /// Makes the add-on with a Deployment that wants two pods, and has this many available.
    async fn with_available(available: u32) -> Self {
        let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "web"}}});
        let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec});
        let shop = Self::with(&[object(web)]).await;
        let status =
            json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "availableReplicas": available});
        shop.fake.patch("Deployment", "shop", "web", json!({"status": status}));
        shop
    }

    /// Gives the Deployment a pod that was created long ago.
    fn add_pod(&self, spec: Value, status: Value) {
        let metadata = json!({"labels": {"app": "web"}, "creationTimestamp": "2020-01-01T00:00:00Z"});
        self.fake.patch("Pod", "shop", "web-1", json!({"metadata": metadata, "spec": spec, "status": status}));
    }

    async fn said(&self) -> String {
        measure(&self.api, &self.record).await.unwrap().unwrap_or_default()
    }
}

fn unschedulable() -> Value {
    json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "2 Insufficient cpu."}]})
}

#[tokio::test]
async fn a_missing_object_is_named_and_so_is_a_deleted_namespace() {
    let shop = Shop::with(&[config_maps(2), vec![job("migrate", "true", Some(0))]].concat()).await;
    shop.fake.delete("Job", "shop", "migrate");
    assert_eq!(shop.said().await, "");
    shop.fake.delete("ConfigMap", "shop", "settings-1");
    assert_eq!(shop.said().await, "ConfigMap/shop/settings-1 is not ready: it does not exist");
    shop.fake.delete("Namespace", "", "shop");
    assert_eq!(shop.said().await, "ConfigMap/shop/settings-1 is not ready: its namespace shop has been deleted");
}

#[tokio::test]
async fn a_chart_without_its_release_says_where_that_went() {
    let mut shop = Shop::with(&[]).await;
    shop.record.release = Some((ReleaseId { namespace: "shop".into(), name: "web".into() }, 1));
    assert_eq!(shop.said().await, "its Helm release is gone; `kubestead apply` installs it again");
    shop.fake.patch("Namespace", "", "shop", json!({"metadata": {"deletionTimestamp": "2020-01-01T00:00:00Z"}}));
    assert_eq!(shop.said().await, "its namespace shop is being deleted; `kubestead apply` installs it again");
}

#[tokio::test]
async fn a_pending_pod_gives_the_schedulers_reason_or_its_claims() {
    let shop = Shop::with_available(0).await;
    let start = "Deployment/shop/web is not ready: 0 of its 2 pods are available; the pod web-1 is Pending, and";
    shop.add_pod(json!({"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}), unschedulable());
    assert_eq!(shop.said().await, format!("{start} waits for the claim data, which does not exist"));

    shop.fake.patch("PersistentVolumeClaim", "shop", "data", json!({"status": {"phase": "Pending"}}));
    let event = json!({"involvedObject": {"uid": "data"}, "reason": "ProvisioningFailed", "message": "no such class"});
    shop.fake.patch("Event", "shop", "data.1", event);
    assert_eq!(shop.said().await, format!("{start} waits for the claim data, which is not bound: no such class"));

    shop.fake.patch("Event", "shop", "data.1", json!({"reason": "WaitForFirstConsumer"}));
    assert_eq!(shop.said().await, format!("{start} has no node: 2 Insufficient cpu."));
}

#[tokio::test]
async fn a_replica_set_that_may_not_create_pods_is_quoted() {
    let shop = Shop::with_available(0).await;
    let conditions = json!([{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}]);
    shop.fake.patch("Deployment", "shop", "web", json!({"status": {"conditions": conditions}}));
    assert!(shop.said().await.ends_with("are available; it cannot create pods: exceeded quota"));
}

#[tokio::test]
async fn a_drain_raises_no_alarm_while_a_pod_is_available_but_a_fault_does() {
    let mut shop = Shop::with_available(1).await;
    assert_eq!(shop.said().await, "");
    shop.fake.patch("Node", "", "w-1", json!({"spec": {"unschedulable": true}}));
    shop.add_pod(json!({}), unschedulable());
    assert_eq!(shop.said().await, "");

    shop.record.state = State::Unready;
    assert!(shop.said().await.contains("1 of its 2 pods are new and available; the pod web-1 is Pending"));
    shop.record.state = State::Ready;
    shop.fake.delete("Node", "", "w-1");
    assert!(shop.said().await.contains("1 of its 2 pods are available; the pod web-1 is Pending"));

    shop.fake.patch("Node", "", "w-1", json!({"spec": {"unschedulable": true}}));
    let container = json!({"name": "main", "image": "web:2", "state": {"waiting": {"reason": "ImagePullBackOff"}}});
    shop.add_pod(json!({"nodeName": "w-2"}), json!({"containerStatuses": [container]}));
    assert!(shop.said().await.ends_with("the container main of the pod web-1 cannot pull its image web:2"));
}

#[tokio::test]
async fn a_value_from_an_encrypted_file_is_not_quoted() {
    let spec = json!({"replicas": 1, "template": {"spec": {"containers": [{"image": "canary:1"}]}}});
    let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec});
    let shop = Shop::with(&[Object { hidden: true, ..object(web) }]).await;
    let container = json!({"name": "main", "image": "canary:1", "state": {"waiting": {"reason": "ErrImagePull"}}});
    shop.add_pod(json!({}), json!({"containerStatuses": [container]}));
    assert!(shop.said().await.ends_with("cannot pull its image <secret>"));
}

#[tokio::test]
async fn many_objects_take_no_more_requests_than_one() {
    for count in [1, 600] {
        let shop = Shop::with(&config_maps(count)).await;
        shop.fake.take_traffic();
        assert_eq!(shop.said().await, "");
        assert_eq!(shop.fake.take_traffic().requests, 1);
    }
}
