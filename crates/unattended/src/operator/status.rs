//! The resource's status, and its Events.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_engine::credentials::for_engine;
use kubestead_engine::resource;
use kubestead_k8s::{Condition, ConditionStatus, ObjectMeta, Whole};
use kubestead_kubeapi::{Client, JSON, MERGE, Method, refusal};
use kubestead_pki::Secrets;
use kubestead_plan::Step;
use kubestead_providers::ApiRoute;
use kubestead_spec::layout::port;
use kubestead_spec::node::Authority;
use kubestead_spec::resource::annotation;
use kubestead_spec::{Digest, Name};
use serde::Deserialize;
use serde_json::{Value, json};

const ANSWER: Duration = Duration::from_secs(5);

const MAX_STEPS: usize = 100;

const MAX_MESSAGE: usize = 3000;

/// The operator's state. Its name is the `reason` of the resource's conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Converged,
    /// There are no steps, and something is not healthy.
    Degraded,
    Applying,
    Paused,
    AwaitingApproval,
    /// Steps would lose data that nobody has named.
    AwaitingConsent,
    OutsideWindow,
    /// The attempt has failed, and will be tried again.
    Failed,
    Refused,
    RolledBack,
}

/// The resource as it was read. Its JSON is the cluster file that the operator applies.
pub(super) type Resource = Whole<ClusterResource>;

/// The fields of the resource that steer the operator itself.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct ClusterResource {
    metadata: ObjectMeta,
    spec: ResourceSpec,
    pub status: ResourceStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ResourceSpec {
    operator: OperatorSettings,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct OperatorSettings {
    paused: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ResourceStatus {
    pub conditions: Vec<Condition>,
    leader: String,
    pub approved: Approval,
    /// The last approval whose plan has been run.
    pub spent: Option<String>,
    /// The edition of the resource that a node has rolled back.
    pub given_up: Option<String>,
}

/// The disruptions that a user has approved for one edition of the resource.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Approval {
    pub edition: String,
    pub steps: Option<BTreeSet<String>>,
}

impl ClusterResource {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotation(key)
    }

    /// Returns the names of what the user allows to be deleted with its data.
    pub fn deletions(&self) -> BTreeSet<String> {
        let titles = self.annotation(annotation::DELETE).unwrap_or_default().split([',', ' ']);
        titles.filter(|title| !title.is_empty()).map(String::from).collect()
    }

    pub fn is_paused(&self) -> bool {
        self.spec.operator.paused || self.annotation(annotation::PAUSED).is_some_and(|value| value != "false")
    }

    /// Returns a hash that changes when the spec is edited, when the command line applies, and when the user asks for a
    /// retry.
    pub fn edition(&self) -> String {
        let annotations = [annotation::APPLIED, annotation::RETRY].map(|key| self.annotation(key));
        Digest::of(json!([self.metadata.uid, self.metadata.generation, annotations]).to_string().as_bytes()).short()
    }
}

pub(super) fn pending<'a>(id: &str, steps: impl Iterator<Item = &'a Step>) -> Value {
    let step = |step: &&Step| json!({"action": step.action(), "target": step.target(), "reason": step.reason, "disruption": step.disruption});
    let steps: Vec<&Step> = steps.collect();
    json!({"id": id, "count": steps.len(), "steps": steps.iter().take(MAX_STEPS).map(step).collect::<Vec<_>>()})
}

pub(super) struct Reporter {
    pub node: Name,
    pub secrets: Secrets,
}

impl Reporter {
    /// Opens a new connection through the node's balancer. None is reused, since API servers restart during a run.
    pub async fn client(&self) -> Result<Client> {
        let open = async {
            let stream = match tokio::net::TcpStream::connect(("127.0.0.1", port::API_BALANCER)).await {
                Ok(stream) => Box::new(stream),
                Err(_) => ApiRoute::Direct("127.0.0.1".into()).open().await?,
            };
            Client::open(stream, &self.secrets.trust(Authority::Kubernetes), &for_engine(&self.secrets)?).await
        };
        tokio::time::timeout(ANSWER, open).await.context("the API does not answer")?
    }

    pub async fn read(&self) -> Result<Option<Resource>> {
        let read = async { self.client().await?.get_as::<Resource>(&resource::path(&self.secrets.cluster_name)).await };
        let found = tokio::time::timeout(ANSWER, read).await.context("the API does not answer")??;
        Ok(found.filter(|found| !found.metadata.is_terminating()))
    }

    /// Removes an annotation, unless it or the spec has been edited since `about` was read. It may be meant for that
    /// edit.
    pub async fn remove_annotation(&self, about: &Resource, key: &str) -> Result<()> {
        let is_unedited =
            |now: &Resource| now.edition() == about.edition() && now.annotation(key) == about.annotation(key);
        // Read the resource again: a run may have written the status meanwhile, which changes the `resourceVersion`.
        let Some(now) = self.read().await?.filter(is_unedited) else { return Ok(()) };
        let version = &now.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {key: null}}});
        let path = resource::path(&self.secrets.cluster_name);
        let write = async { self.client().await?.send(Method::PATCH, &path, MERGE, &patch).await };
        match tokio::time::timeout(ANSWER, write).await.context("the API does not answer")? {
            Err(error) if refusal(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    /// Creates an Event and logs it to the journal. A failure to create the Event is ignored.
    pub async fn event(&self, about: &Resource, reason: &str, message: &str, warning: bool) {
        tracing::info!("operator: {reason}: {message}");
        let name = &self.secrets.cluster_name;
        let now = format!("{:.0}", Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{name}.")},
            "involvedObject": {"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "name": name, "uid": about.metadata.uid},
            "source": {"component": "kubestead", "host": self.node},
            "type": if warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        let send =
            async { self.client().await?.send(Method::POST, "/api/v1/namespaces/default/events", JSON, &event).await };
        let _ = tokio::time::timeout(ANSWER, send).await;
    }

    /// Writes the conditions and `fields` to the status, unless it has them already. `about` is the version of the
    /// resource that they describe.
    pub async fn report(&self, about: &Resource, state: State, message: &str, mut fields: Value) -> Result<()> {
        use State::*;
        let Some(now) = self.read().await?.filter(|now| now.metadata.uid == about.metadata.uid) else {
            return Ok(());
        };
        let old = &now.status;
        let generation = about.metadata.generation;
        let reason = format!("{state:?}");
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE)];
        let before = |kind: &str| Condition::find(&old.conditions, kind);
        let condition = |(kind, holds): (&str, bool)| {
            let (status, text) =
                if holds { (ConditionStatus::True, "True") } else { (ConditionStatus::False, "False") };
            let since =
                before(kind).filter(|old| old.status == status).and_then(|old| old.last_transition_time.clone());
            json!({
                "type": kind, "status": text, "reason": reason, "message": message, "observedGeneration": generation,
                "lastTransitionTime": since.unwrap_or_else(|| format!("{:.0}", Timestamp::now())),
            })
        };
        let conditions = [
            ("Ready", state == Converged),
            ("Reconciling", matches!(state, Applying | Failed)),
            ("Stalled", matches!(state, Refused | RolledBack)),
        ];
        fields["conditions"] = json!(conditions.map(condition));
        fields["observedGeneration"] = generation.into();
        fields["leader"] = json!(self.node);
        if fields.as_object().into_iter().flatten().all(|(key, value)| now.json()["status"][key] == *value) {
            return Ok(());
        }
        let path = format!("{}/status?fieldManager=kubestead", resource::path(&self.secrets.cluster_name));
        let write = async { self.client().await?.send(Method::PATCH, &path, MERGE, &json!({"status": fields})).await };
        tokio::time::timeout(ANSWER, write).await.context("the API does not answer")??;
        if before("Ready").is_none_or(|old| old.reason != reason || old.observed_generation != generation)
            || old.leader != self.node.as_str()
        {
            self.event(about, &reason, message, matches!(state, Degraded | Failed | Refused | RolledBack)).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An edition is stored in the status, so an operator of another release must work out the same one.
    #[test]
    fn a_resource_gives_its_edition_and_what_its_status_remembers() {
        let resource = Resource::new(json!({
            "metadata": {"uid": "1", "generation": 4, "annotations": {annotation::RETRY: "again"}},
            "spec": {"operator": {"enabled": true, "paused": true}},
            "status": {"leader": "cp-1", "approved": {"edition": "a", "steps": ["drain"]}, "spent": "b", "givenUp": "c"},
        }));
        assert_eq!(resource.edition(), Digest::of(br#"["1",4,[null,"again"]]"#).short());
        assert!(resource.is_paused());
        let ResourceStatus { leader, approved, spent, given_up, .. } = resource.status.clone();
        assert_eq!([leader, approved.edition, spent.unwrap(), given_up.unwrap()], ["cp-1", "a", "b", "c"]);
        assert_eq!(approved.steps, Some(["drain".into()].into()));
    }
}
