//! The ConfigMap with the last applied file and its lock. The role `view` reads it, so it holds nothing private.

use kubestead_k8s::ConfigMap;
use kubestead_pki::Secrets;
use kubestead_spec::applied::COMPLETE;
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::lock::Lock;
use kubestead_spec::node::Component;
use serde_json::{Value, json};

use super::{APPLIED, object};
use crate::{Api, Desired, Observed};

const LOCK: &str = "cluster.lock";
const SEAL: &str = "cluster.lock.seal";

/// Returns the lock in the `applied` ConfigMap, for a run on a node, if its seal is valid. The seal keeps someone who
/// may only edit ConfigMaps from choosing that run's binaries.
pub fn sealed_lock(applied: &ConfigMap, secrets: &Secrets) -> Option<Lock> {
    let text = applied.text(LOCK).filter(|text| applied.text(SEAL) == Some(&secrets.seal(text)))?;
    Lock::parse("", text.as_bytes()).ok()
}

/// Returns the published file, unless parts of it are withheld.
pub fn complete_file(api: &Api) -> Option<Value> {
    let applied: ConfigMap = api.object(APPLIED.0)?;
    if applied.text(COMPLETE) == Some("false") {
        return None;
    }
    serde_json::from_str(applied.text(APPLIED.1)?).ok()
}

/// Returns whether an older release has published the file, and its agents still run. Those agents take the file for
/// backups from the ConfigMap and keep no other record, so the ConfigMap must hold the whole file until they have been
/// replaced.
fn serves_older_agents(desired: &Desired, observed: &Observed, api: &Api) -> bool {
    let is_older_form = api.object::<ConfigMap>(APPLIED.0).is_some_and(|found| found.text(COMPLETE).is_none());
    let runs_other_agent = |name| {
        let running = observed.spec(name).and_then(|spec| spec.binary(Component::Agent.binary()));
        running.zip(desired.agents.get(&observed.arch(name))).is_some_and(|(running, ours)| running.file != ours.file)
    };
    is_older_form && observed.control_plane_nodes(&desired.cluster).iter().any(runs_other_agent)
}

pub(super) fn config_map(desired: &Desired, observed: &Observed, api: &Api) -> Value {
    let cluster = &desired.cluster;
    // Three fields of the lock are not published. `zones` changes at the end of a plan, and `founded` and `revision`
    // only describe the state of a user's folder.
    let lock = Lock { zones: Vec::new(), founded: None, revision: None, ..desired.lock.clone() }.to_yaml();
    let public = cluster.without_private_parts();
    let mut data = json!({LOCK: lock});
    if public != *cluster && serves_older_agents(desired, observed, api) {
        data[APPLIED.1] = json!(cluster).to_string().into();
    } else {
        data[APPLIED.1] = json!(public).to_string().into();
        data[COMPLETE] = (public == *cluster).to_string().into();
    }
    if let Some(secrets) = &desired.secrets
        && (cluster.spec.operator.enabled || cluster.is_pulled())
    {
        data[SEAL] = secrets.seal(&lock).into();
    }
    object("ConfigMap", Some(NAMESPACE), "applied", json!({"data": data}))
}
