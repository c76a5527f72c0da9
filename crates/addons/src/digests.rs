//! The hashes by which a record tells whether an add-on's objects, or the work of one of its Jobs, have changed.

use anyhow::Result;
use kubestead_spec::Digest;

use crate::Object;

pub(crate) const TTL: &str = "ttlSecondsAfterFinished";
/// The fields of a Job's spec that control an existing Job. Changing them does not make the Job run again.
const STEERING: [&str; 3] = ["suspend", "parallelism", TTL];

pub fn of_objects(objects: &[Object]) -> Result<Digest> {
    Ok(Digest::of(&serde_json::to_vec(objects)?))
}

/// Returns the hash of what a Job does. The Job's metadata and the order of its keys make no difference.
pub(crate) fn work(job: &Object) -> Digest {
    let mut spec = job.body["spec"].clone();
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|key, _| !STEERING.contains(&key.as_str()));
    }
    spec.sort_all_objects();
    Digest::of(spec.to_string().as_bytes())
}
