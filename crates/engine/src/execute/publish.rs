//! Writing our objects to the Kubernetes API.

use anyhow::Result;
use futures::stream;
use futures::stream::StreamExt;
use kubestead_kubeapi::refusal;
use kubestead_plan::objects::{Method, Write, nodes};
use kubestead_plan::{objects, pod_security};
use kubestead_spec::layout;

use super::stage::Stage;
use crate::api::Server;
use crate::each_node::PARALLEL;
use crate::observe::observe_api;
use crate::run::Run;
use crate::wait::await_control_plane;

/// Waits for an API server, and writes only the objects that differ at that time.
pub(super) async fn publish(run: &Run, stage: &Stage<'_>) -> Result<()> {
    await_control_plane(run, stage.observed, async || {
        while publish_once(run, stage).await? {}
        Ok(())
    })
    .await
}

/// Makes one write, and retries a conflict on a Node by reading only that Node again. Kubelets write the same
/// Nodes, so such a conflict is no reason to read every object again.
async fn publish_one(run: &Run, server: &Server, write: &Write, stage: &Stage<'_>) -> Result<()> {
    const TRIES: usize = 4;
    let mut written = server.write(write).await;
    for _ in 1..TRIES {
        let has_conflict = written.as_ref().is_err_and(|error| refusal(error) == Some(409));
        if !has_conflict {
            break;
        }
        let Some(name) = nodes::written_by(write) else { break };
        let found = server.client.get_as(&nodes::path(&name)).await?;
        written = match nodes::write(run.cluster(), stage.roster, &name, found.as_ref()) {
            Some(next) if next.method == Method::Delete => break,
            Some(next) => server.write(&next).await,
            None => Ok(()),
        };
    }
    written
}

/// Publishes the objects once. Returns whether it has deleted the Node of a member's former machine, which must
/// then be created again.
async fn publish_once(run: &Run, stage: &Stage<'_>) -> Result<bool> {
    let server = run.api_server(stage.observed).await?;
    let api = observe_api(run, &server, stage.observed).await?;
    let writes = objects::writes(&run.desired, stage.observed, stage.roster, &api)?;
    // Only the objects in our namespace wait for it to be created, and the rest are written at once. But the agents
    // keep the Nodes in line with the recorded cluster file, so if that record exists, it is written first.
    let inside = format!("/namespaces/{}/", layout::NAMESPACE);
    let recorded = api.objects.contains_key(objects::APPLIED.0);
    let waits = |write: &&Write| if recorded { write.path != objects::APPLIED.0 } else { write.path.contains(&inside) };
    let is_going = |write: &Write| {
        api.nodes
            .values()
            .any(|node| node.metadata.uid.as_deref() == write.body.as_str() && node.metadata.is_terminating())
    };
    // This record says that the namespaces have their labels. It is written last, so that a killed run cannot leave
    // the record without the labels.
    let (last, others): (Vec<&Write>, Vec<&Write>) =
        writes.iter().partition(|write| write.path == pod_security::RECORD);
    let (later, first): (Vec<&Write>, Vec<&Write>) = others.into_iter().partition(waits);
    for writes in [first, later, last] {
        let results: Vec<Result<()>> = stream::iter(writes)
            .map(|write| publish_one(run, &server, write, stage))
            .buffered(PARALLEL)
            .collect()
            .await;
        results.into_iter().collect::<Result<()>>()?;
    }
    Ok(writes.iter().any(|write| nodes::is_renewal(write, stage.roster) && !is_going(write)))
}
