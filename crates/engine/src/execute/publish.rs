//! Writing our objects to the Kubernetes API.

use anyhow::Result;
use futures::stream::{self, StreamExt};
use kubestead_kubeapi::refusal;
use kubestead_plan::objects::{self, Method, Write, nodes};
use kubestead_plan::pod_security;
use kubestead_spec::layout;

use super::Stage;
use crate::api::Server;
use crate::{Engine, PARALLEL};

impl Engine {
    /// Waits for an API server, and writes only what differs then.
    pub(super) async fn publish(&self, stage: &Stage<'_>) -> Result<()> {
        self.await_control_plane(stage.observed, async || {
            while self.publish_once(stage).await? {}
            Ok(())
        })
        .await
    }

    /// Kubelets write the same Nodes, and a conflict with one is no reason to read every object again.
    async fn publish_one(&self, server: &Server, write: &Write, stage: &Stage<'_>) -> Result<()> {
        const TRIES: usize = 4;
        let mut written = server.write(write).await;
        for _ in 1..TRIES {
            let has_conflict = written.as_ref().is_err_and(|error| refusal(error) == Some(409));
            let Some(name) = nodes::written_by(write).filter(|_| has_conflict) else { break };
            let found = server.client.get(&nodes::path(&name)).await?;
            written = match nodes::write(self.cluster(), stage.roster, &name, found.as_ref()) {
                Some(next) if next.method == Method::Delete => break,
                Some(next) => server.write(&next).await,
                None => Ok(()),
            };
        }
        written
    }

    /// Returns whether it has deleted the Node of a member's former machine, which must be made anew.
    async fn publish_once(&self, stage: &Stage<'_>) -> Result<bool> {
        let server = self.api_server(stage.observed).await?;
        let api = self.observe_api(&server, stage.observed).await?;
        let writes = objects::writes(&self.desired, stage.observed, stage.roster, &api)?;
        // The namespace must come before what is in it, and the rest is in a hurry. But the agents keep the
        // Nodes as the recorded file says, so where there is one, it changes before they do.
        let (inside, recorded) =
            (format!("/namespaces/{}/", layout::NAMESPACE), api.objects.contains_key(objects::APPLIED.0));
        let waits =
            |write: &&Write| if recorded { write.path != objects::APPLIED.0 } else { write.path.contains(&inside) };
        let is_going = |write: &Write| {
            api.nodes
                .values()
                .any(|node| node["metadata"]["uid"] == write.body && node["metadata"]["deletionTimestamp"].is_string())
        };
        // This record says that the namespaces have their labels, so a killed run must not leave it without them.
        let (last, others): (Vec<&Write>, Vec<&Write>) =
            writes.iter().partition(|write| write.path == pod_security::RECORD);
        let (later, first): (Vec<&Write>, Vec<&Write>) = others.into_iter().partition(waits);
        for writes in [first, later, last] {
            let results: Vec<Result<()>> = stream::iter(writes)
                .map(|write| self.publish_one(&server, write, stage))
                .buffered(PARALLEL)
                .collect()
                .await;
            results.into_iter().collect::<Result<()>>()?;
        }
        Ok(writes.iter().any(|write| nodes::is_renewal(write, stage.roster) && !is_going(write)))
    }
}
