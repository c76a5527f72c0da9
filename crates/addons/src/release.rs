//! Helm's releases, as Helm stores them: a Secret for each revision. Reading them needs no Helm.

use std::fmt;

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use kubestead_k8s::{Secret, Whole, edit, read};
use kubestead_kubeapi::{JSON, Method};
use kubestead_plan::addons::Addon;
use kubestead_spec::yaml::parse_generated;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Live, STAMP};
use crate::compression::{gunzip, gzip};
use crate::{Api, Object, limits, yaml};

/// The annotations by which Helm knows the release that an object belongs to.
const RELEASE_NAME: &str = "meta.helm.sh/release-name";
const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
/// The label that Helm gives every object of a release.
pub(crate) const HELM_LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "Helm");
/// The path and the query that list the revisions which `Release::read` reads, for all releases.
pub(crate) const REVISIONS: &str = "/api/v1/secrets?labelSelector=owner%3Dhelm,status!%3Dsuperseded";
/// The key in a revision's Secret that holds its content.
const CONTENT: &str = "release";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReleaseId {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ReleaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Release/{}/{}", self.namespace, self.name)
    }
}

impl ReleaseId {
    /// Returns the ID of the release of an add-on that is a chart.
    pub fn of(addon: &Addon) -> Self {
        Self { namespace: addon.namespace.clone(), name: addon.name.to_string() }
    }

    /// Returns whether Helm has made an object for this release.
    pub(crate) fn has_made(&self, live: &Live) -> bool {
        live.metadata.annotation(RELEASE_NAME) == Some(&self.name)
            && live.metadata.annotation(RELEASE_NAMESPACE) == Some(&self.namespace)
    }

    /// Gives an object the label and the annotations by which Helm recognises it as part of this release.
    pub(crate) fn mark(&self, body: &mut Value) {
        edit::set_label(body, HELM_LABEL.0, HELM_LABEL.1);
        edit::set_annotation(body, RELEASE_NAME, self.name.as_str());
        edit::set_annotation(body, RELEASE_NAMESPACE, self.namespace.as_str());
    }

    /// Parses the objects in a manifest that Helm has rendered.
    pub(crate) fn objects(&self, manifest: &str, hidden: bool) -> Result<Vec<Object>> {
        let unreadable = |cause: String| {
            anyhow!("cannot read the manifest of {self}: {}", if hidden { "it is not valid" } else { &cause })
        };
        let documents = parse_generated(manifest).map_err(|problem| unreadable(problem.cause))?;
        let read = documents.iter().map(|document| Object::read(yaml::value(document), &self.namespace, hidden));
        Ok(read.collect::<Result<Vec<_>, _>>().map_err(|invalid| unreadable(invalid.cause))?.concat())
    }
}

/// The release that Helm would store, as its dry run prints it.
pub struct Rendered {
    /// The name that the chart gives itself.
    pub chart: String,
    pub objects: Vec<Object>,
    /// The objects of its hooks, except those of `helm test`.
    pub hooks: Vec<Object>,
}

/// The parts that we read of a release, as Helm stores and prints it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Content {
    chart: StoredChart,
    manifest: String,
    hooks: Vec<Hook>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredChart {
    metadata: ChartMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChartMetadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hook {
    kind: String,
    name: String,
    manifest: String,
    events: Vec<String>,
}

impl Rendered {
    /// Parses the output of Helm's dry run. It fails with [`limits::TooLarge`] if Helm could not store the release.
    pub(crate) fn read(id: &ReleaseId, printed: &str, hidden: bool) -> Result<Self> {
        let content: Content = read(&serde_json::from_str(printed).ok().context("helm has not printed a release")?);
        limits::require_release_fits(printed.trim_end().as_bytes())?;
        let objects = id.objects(&content.manifest, hidden)?;
        limits::require_objects_fit(&objects)?;
        Ok(Self { chart: content.chart.metadata.name.clone(), objects, hooks: hook_objects(id, &content) })
    }
}

/// Returns the objects of a release's hooks, except those of `helm test`. Helm also accepts hooks that we cannot parse,
/// such as one with no name, and those are left out.
fn hook_objects(id: &ReleaseId, content: &Content) -> Vec<Object> {
    let hooks = content.hooks.iter().filter(|hook| hook.events.iter().any(|event| event != "test"));
    hooks.filter_map(|hook| id.objects(&hook.manifest, true).ok()).flatten().collect()
}

/// Returns the kind and name of each hook in a release that `helm uninstall` runs.
fn delete_hooks(content: &Content) -> Vec<String> {
    let runs_on_delete = |hook: &&Hook| hook.events.iter().any(|event| event == "pre-delete" || event == "post-delete");
    content.hooks.iter().filter(runs_on_delete).map(|hook| format!("{}/{}", hook.kind, hook.name)).collect()
}

/// The last revision of a release.
pub struct Release {
    pub id: ReleaseId,
    pub revision: u64,
    /// Helm's status for the revision, such as `deployed`, `failed` or `pending-upgrade`.
    pub status: String,
    /// Whether the release is labelled with the cluster's ID. Helm copies that label from revision to revision.
    pub is_ours: bool,
    secret: Whole<Secret>,
    content: Whole<Content>,
    /// The manifest of the last deployed revision, if this revision is not deployed. An upgrade starts from that one.
    earlier_manifest: String,
}

/// Unpacks a revision's content. Helm encodes it in base64, and the API encodes it once more.
fn content(secret: &Secret) -> Result<Whole<Content>> {
    let packed = BASE64_STANDARD.decode(secret.bytes(CONTENT).unwrap_or_default())?;
    serde_json::from_slice(&gunzip(&packed)?).ok().context("it is not JSON")
}

fn revision(secret: &Secret) -> u64 {
    secret.metadata.label("version").and_then(|number| number.parse().ok()).unwrap_or(0)
}

fn status(secret: &Secret) -> &str {
    secret.metadata.label("status").unwrap_or_default()
}

impl Release {
    pub async fn read(api: &Api, id: &ReleaseId) -> Result<Option<Self>> {
        let query = format!("labelSelector=owner%3Dhelm,name%3D{},status!%3Dsuperseded", id.name);
        let path = format!("/api/v1/namespaces/{}/secrets?{query}", id.namespace);
        let mut revisions: Vec<Whole<Secret>> = api.client.list_as(&path).await?;
        revisions.sort_by_key(|secret| revision(secret));
        let Some(secret) = revisions.pop() else { return Ok(None) };
        let open = |secret: &Secret| content(secret).with_context(|| format!("cannot read Helm's record of {id}"));
        let earlier_manifest = match revisions.iter().rfind(|secret| status(secret) == "deployed") {
            Some(deployed) => open(deployed)?.manifest.clone(),
            None => String::new(),
        };
        Ok(Some(Self {
            id: id.clone(),
            revision: revision(&secret),
            status: status(&secret).into(),
            is_ours: secret.metadata.label(STAMP) == Some(&api.cluster.to_string()),
            content: open(&secret)?,
            earlier_manifest,
            secret,
        }))
    }

    pub fn objects(&self, hidden: bool) -> Result<Vec<Object>> {
        self.id.objects(&self.content.manifest, hidden)
    }

    /// Returns the chart's name from the chart's own metadata.
    pub(crate) fn chart(&self) -> &str {
        &self.content.chart.metadata.name
    }

    pub(crate) fn delete_hooks(&self) -> Vec<String> {
        delete_hooks(&self.content)
    }

    /// Returns every object that Helm may delete when it upgrades or uninstalls the release.
    pub(crate) fn all_objects(&self) -> Result<Vec<Object>> {
        let mut all = [self.objects(true)?, self.id.objects(&self.earlier_manifest, true)?].concat();
        all.sort_by(|one, other| one.id.cmp(&other.id));
        all.dedup_by(|one, other| one.id == other.id);
        Ok(all)
    }

    /// Returns whether the status makes Helm assume that another Helm is working on the release.
    pub(crate) fn is_locked(&self) -> bool {
        self.status.starts_with("pending") || self.status == "uninstalling"
    }

    async fn store(&mut self, api: &Api) -> Result<()> {
        let packed = BASE64_STANDARD.encode(gzip(&serde_json::to_vec(self.content.json())?)?);
        self.secret.edit(|secret| edit::set_data(secret, CONTENT, BASE64_STANDARD.encode(packed)));
        let path = format!("/api/v1/namespaces/{}/secrets/{}", self.id.namespace, self.secret.metadata.name);
        // The Secret has the `resourceVersion` that was read, so the write fails if Helm has changed it since.
        self.secret = Whole::new(api.client.send(Method::PUT, &path, JSON, self.secret.json()).await?);
        Ok(())
    }

    /// Marks the release as failed, so that it can be upgraded. The only Helm commands that unlock a release also
    /// delete things.
    pub(crate) async fn mark_failed(&mut self, api: &Api) -> Result<()> {
        self.status = "failed".into();
        self.content.edit(|content| {
            content["info"]["status"] = "failed".into();
            content["info"]["description"] = "The run that started this was killed".into();
        });
        self.secret.edit(|secret| edit::set_label(secret, "status", "failed"));
        self.store(api).await
    }

    /// Replaces the release's stored manifest with `objects`. `helm uninstall` deletes everything that the manifest
    /// names, so objects that must stay are first taken out of it.
    pub(crate) async fn reduce_to(&mut self, api: &Api, objects: &[Object]) -> Result<()> {
        let manifest: String = objects.iter().map(|object| format!("---\n{}\n", object.body)).collect();
        self.content.edit(|content| content["manifest"] = manifest.into());
        self.store(api).await
    }
}

#[cfg(test)]
mod tests {
    use kubestead_k8s::read;
    use serde_json::json;

    #[test]
    fn the_pods_of_hooks_count_but_not_those_of_tests() {
        let hook = |name: &str, event: &str| {
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}});
            json!({"events": [event], "manifest": pod.to_string()})
        };
        let content = json!({"hooks": [hook("seed", "post-install"), hook("check", "test"), hook("", "pre-install")]});
        let id = super::ReleaseId { namespace: "shop".into(), name: "app".into() };
        let titles: Vec<String> =
            super::hook_objects(&id, &read(&content)).iter().map(|hook| hook.id.to_string()).collect();
        assert_eq!(titles, ["Pod/shop/seed"]);
    }

    #[test]
    fn only_the_hooks_of_a_deletion_count_as_such() {
        let content = json!({"hooks": [
            {"kind": "Job", "name": "seed", "events": ["post-install", "test"]},
            {"kind": "Job", "name": "drop", "events": ["pre-upgrade", "pre-delete"]},
            {"kind": "Pod", "name": "sweep", "events": ["post-delete"]},
        ]});
        assert_eq!(super::delete_hooks(&read(&content)), ["Job/drop", "Pod/sweep"]);
    }
}
