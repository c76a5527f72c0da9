//! Reads the cluster's record of what was last applied.

use anyhow::Result;
use futures::future::join_all;
use kubestead_plan::Recorded;
use kubestead_plan::{Observed, objects};
use kubestead_protocol::{Error, call};
use kubestead_spec::Name;
use kubestead_spec::applied::Applied;

use crate::run::Run;

/// Returns whether an agent refused the request, as one that keeps no record does. The run that upgrades it gives it
/// one.
fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused(_)))
}

/// Returns the cluster file that is published in the API as a record, for a cluster whose nodes have no record yet.
fn published(observed: &Observed) -> Option<Applied> {
    let file = objects::complete_file(observed.api.as_ref().ok()?)?;
    Some(Applied { serial: 0, file, former: None, revision: None })
}

/// Fetches the record from each control-plane node that answers and has served.
pub(crate) async fn fetch_records<'a>(run: &Run, observed: &'a Observed) -> Vec<(&'a Name, Result<Option<Applied>>)> {
    let is_control_plane = |node: &Name| observed.spec(node).is_some_and(|spec| spec.components.etcd.is_some());
    let nodes = run.control_plane(observed).into_iter().filter(|(node, _)| is_control_plane(node));
    join_all(nodes.map(async |(node, _)| (node, run.links.ask(node, &call::get_applied()).await))).await
}

/// Returns the newest record that any node gives.
pub async fn last_applied(run: &Run, observed: &Observed) -> Option<Recorded> {
    let found = fetch_records(run, observed).await.into_iter().filter_map(|(_, answer)| answer.ok().flatten());
    found.max_by_key(|applied| applied.serial).map(Recorded::new)
}

pub(crate) async fn observe_record(run: &Run, observed: &mut Observed) -> Result<()> {
    let mut found = Vec::new();
    let mut failure = None;
    for (node, answer) in fetch_records(run, observed).await {
        match answer {
            Ok(applied) => found.extend(applied),
            Err(error) if is_refusal(&error) => {}
            Err(error) => failure = Some(error.context(format!("cannot read on {node} what was last applied"))),
        }
    }
    if found.is_empty()
        && let Some(failure) = failure
    {
        return Err(failure);
    }
    let newest = found.into_iter().max_by_key(|applied| applied.serial);
    let Some(mut recorded) = newest.or_else(|| published(observed)).map(Recorded::new) else { return Ok(()) };
    if let Some(checkout) = recorded.applied.revision.as_ref().and_then(|revision| revision.checkout.as_ref())
        && run.caller.is_command_line()
        && !run.has_resumed
        && let Some(history) = &run.history
        && !recorded.is_known_to(&run.desired.lock)
    {
        recorded.is_in_history = history.contains(checkout).await;
    }
    observed.recorded = Some(recorded);
    Ok(())
}
