//! Each pool's ConfigMap, and the right of nodes and of its tokens to read it.

use std::collections::BTreeSet;

use kubestead_k8s::ConfigMap;
use kubestead_pki::{NODE_GROUP, Secrets, Signed};
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::node::Component;
use kubestead_spec::pool::{Template, agent_key, config_name, template_key, token_group};
use kubestead_spec::roster::Roster;
use serde_json::{Map, Value, json};

use super::rbac::role;
use super::{object, path};
use crate::{Api, Desired, Observed, Refusal, Route, template};

/// Returns the signed template. Signing gives a different result each time, so the published one is kept for as long as
/// its content is current.
fn signed(template: &Template, published: Option<&str>, secrets: &Secrets) -> Result<Value, Refusal> {
    let signers = secrets.trusted_signers()?;
    let found = published.and_then(|text| serde_json::from_str::<Signed>(text).ok());
    match found.and_then(|found| found.open::<Template>(secrets.cluster_id, &signers[..1]).ok()) {
        Some(found) if found == *template => Ok(published.into()),
        _ => Ok(json!(secrets.sign(template)?).to_string().into()),
    }
}

pub(super) fn objects(
    desired: &Desired,
    observed: &Observed,
    roster: &Roster,
    api: &Api,
) -> Result<Vec<Value>, Refusal> {
    let Some(secrets) = &desired.secrets else { return Ok(Vec::new()) };
    // A joining node takes its binaries from the control plane, which has them only for its own architectures.
    let arches: BTreeSet<_> =
        roster.control_plane().filter_map(|(name, _)| Some(observed.report(name)?.facts.arch)).collect();
    let route = Route::new(desired, observed);
    let mut objects = Vec::new();
    for pool in &desired.cluster.spec.pools {
        let name = config_name(&pool.name);
        let group = token_group(&pool.name);
        let mut config = object("ConfigMap", Some(NAMESPACE), &name, json!({}));
        let published: ConfigMap = path("ConfigMap", &config).and_then(|path| api.object(&path)).unwrap_or_default();
        let mut data = Map::new();
        // The published templates stay as they are until all API servers are upgraded, since no machine may join with a
        // kubelet that is newer than an API server.
        if !route.is_settled {
            data = published.data.iter().map(|(key, text)| (key.clone(), json!(text))).collect();
        }
        for release in
            arches.iter().filter(|_| route.is_settled).filter_map(|arch| desired.locked(route.target(), *arch))
        {
            let template = template(desired, release, pool, roster)?;
            let key = template_key(release.arch);
            data.extend(
                template
                    .spec
                    .binary(Component::Agent.binary())
                    .map(|agent| (agent_key(release.arch), json!(agent.file.sha256))),
            );
            data.insert(key.clone(), signed(&template, published.text(&key), secrets)?);
        }
        if !data.is_empty() {
            config["data"] = data.into();
        }
        let rules =
            json!([{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]}]);
        objects.push(config);
        objects.extend(role(NAMESPACE, &name, rules, &[NODE_GROUP, &group]));
    }
    Ok(objects)
}
