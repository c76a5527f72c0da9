//! A change to the machines' shared resources. The same list of steps is shown as edits in the plan and carried out.

use kubestead_spec::cloud_state::Edit;

use super::query::Query;

pub struct Step {
    pub edits: Vec<Edit>,
    /// The requests to send. The list is empty while the step needs an ID from an earlier step, or if it only waits.
    pub queries: Vec<Query>,
}

impl Step {
    pub fn make(what: impl Into<String>, value: impl ToString, queries: impl IntoIterator<Item = Query>) -> Self {
        Self { edits: vec![Edit::new(what, None, Some(value.to_string()))], queries: queries.into_iter().collect() }
    }

    pub fn remove(what: impl Into<String>, value: impl ToString, queries: impl IntoIterator<Item = Query>) -> Self {
        Self { edits: vec![Edit::new(what, Some(value.to_string()), None)], queries: queries.into_iter().collect() }
    }
}

pub fn edits(steps: Vec<Step>) -> Vec<Edit> {
    let mut edits = Vec::new();
    for edit in steps.into_iter().flat_map(|step| step.edits) {
        if !edits.contains(&edit) {
            edits.push(edit);
        }
    }
    edits
}
