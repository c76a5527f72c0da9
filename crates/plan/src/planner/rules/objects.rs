//! The step that writes Kubestead's own objects to the API.

use crate::planner::picture::Picture;
use crate::planner::wanted::Wanted;
use crate::{Change, Operation, Refusal, Step, objects};

pub const MEMBERS_CHANGE: &str = "the members change";

pub fn publish(wanted: &Wanted<'_>, reason: &str) -> Step {
    Step::new(Operation::PublishObjects { cluster: wanted.cluster.name().clone() }, reason)
}

/// Returns the step that writes our objects, unless they are seen to be right and the members stay the same.
pub fn compare(wanted: &Wanted<'_>, picture: &Picture<'_>, members_change: bool) -> Result<Option<Step>, Refusal> {
    let observed = picture.observed;
    let api = match &observed.api {
        Ok(api) => api,
        Err(_) if !observed.has_served() => {
            return Ok(Some(publish(wanted, "the nodes need their Node objects, DNS and access rules")));
        }
        Err(reason) => return Ok(Some(publish(wanted, &format!("they cannot be compared now: {reason}")))),
    };
    let writes = objects::writes(wanted.desired, observed, &picture.roster, api)?;
    let changes: Vec<Change> = writes.into_iter().flat_map(|write| write.changes).collect();
    if !members_change && changes.is_empty() {
        return Ok(None);
    }
    let reason = if members_change { MEMBERS_CHANGE } else { "some differ from the file" };
    Ok(Some(publish(wanted, reason).changing(changes)))
}
