//! The labels that give a namespace a level other than the cluster's. A label that somebody else has set is never
//! changed.

use std::collections::BTreeSet;

use kubestead_k8s::{Namespace, edit};
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, PodSecurity};
use serde_json::{Value, json};

use super::levels::{ENFORCE, EXEMPT_NAMESPACE, level_of};
use super::settled_level;
use crate::addons::{Addon, declared};
use crate::objects::{Method, Write};
use crate::{Api, Change, Desired, Observed, Setting};

const WARN: &str = "pod-security.kubernetes.io/warn";
/// This annotation marks a label as ours, and says what it is for.
const PURPOSE: &str = "kubestead.dev/pod-security";
const FOR_WORKLOADS: &str = "workloads";
/// The prefix of the annotation's value when the label is for an add-on. The add-on's name follows it.
const FOR_ADDON: &str = "addon/";

fn purpose_of(namespace: &Namespace) -> Option<&str> {
    namespace.metadata.annotation(PURPOSE)
}

/// Returns the add-on for which a namespace is privileged.
fn addon_of(namespace: &Namespace) -> Option<Name> {
    if level_of(namespace) != Some(PodSecurity::Privileged) {
        return None;
    }
    purpose_of(namespace)?.strip_prefix(FOR_ADDON)?.parse().ok()
}

/// Returns the add-ons that have left the file while a namespace is still privileged for them.
pub fn departed_addons(cluster: &Cluster, observed: &Observed, api: &Api) -> BTreeSet<Name> {
    let addons = declared(cluster, observed);
    let named = api.namespaces.objects.values().filter_map(addon_of);
    named.filter(|name| addons.iter().all(|addon| addon.name != *name)).collect()
}

/// A change to the level of one namespace.
pub struct Label {
    /// The new level. `None` removes Kubestead's label.
    pub(super) level: Option<PodSecurity>,
    purpose: Option<String>,
    reason: String,
}

impl Label {
    /// Returns the label that an add-on's namespace still needs. An empty `Namespace` stands for one that does not
    /// exist yet.
    pub fn for_addon(addon: &Addon, namespace: &Namespace) -> Option<Self> {
        let may_change = match level_of(namespace) {
            None => true,
            Some(PodSecurity::Baseline) => purpose_of(namespace) == Some(FOR_WORKLOADS),
            Some(PodSecurity::Privileged | PodSecurity::Restricted) => false,
        };
        (addon.privileged && addon.namespace != EXEMPT_NAMESPACE && may_change).then(|| Self {
            level: Some(PodSecurity::Privileged),
            purpose: Some(format!("{FOR_ADDON}{}", addon.name)),
            reason: format!("the add-on {} is privileged", addon.name),
        })
    }

    /// Returns an object with only the labels and the annotation, to be created or to serve as a merge patch.
    pub fn patch(&self, namespace: &Namespace) -> Value {
        let mut patch = json!({"metadata": {"labels": {ENFORCE: self.level}, "annotations": {PURPOSE: self.purpose}}});
        // The `warn` label is set too, or the cluster's own level would go on warning of the pods that this label
        // admits.
        let warn = namespace.metadata.label(WARN);
        if warn.is_none() || warn == namespace.metadata.label(ENFORCE) {
            edit::set_label(&mut patch, WARN, json!(self.level));
        }
        patch
    }

    /// Returns the write for a namespace that exists.
    pub fn write(&self, name: &str, namespace: &Namespace) -> Write {
        let mut body = self.patch(namespace);
        edit::require_version(&mut body, namespace.metadata.resource_version.as_deref());
        let level = self.level.map_or("the cluster's level".into(), |level| level.to_string());
        let change = Change::live(
            Setting::Other(format!("Pod Security of the namespace {name}")),
            level_of(namespace).map(|level| level.to_string()),
            Some(format!("{level}, since {}", self.reason)),
        );
        Write { method: Method::Merge, path: format!("/api/v1/namespaces/{name}"), body, changes: vec![change] }
    }
}

/// Decides which namespaces get another label.
pub(super) struct Labeller<'a> {
    pub addons: Vec<Addon>,
    pub api: &'a Api,
    /// The file's level.
    pub wanted: PodSecurity,
    settled: PodSecurity,
}

impl<'a> Labeller<'a> {
    pub fn new(cluster: &Cluster, observed: &Observed, api: &'a Api) -> Self {
        let addons = declared(cluster, observed);
        Self { addons, api, wanted: cluster.pod_security(), settled: settled_level(observed, api) }
    }

    fn for_workloads(&self, name: &str) -> Option<Label> {
        let need = self.api.namespaces.needs.0.get(name)?;
        // Anyone can write a Deployment whose pods are refused. That must not give the namespace a laxer level than it
        // has now.
        let level = need.level.max(self.settled);
        let purpose = Some(FOR_WORKLOADS.into());
        (level < self.wanted).then(|| Label { level: Some(level), purpose, reason: need.reason.clone() })
    }

    /// Returns the change that a namespace needs, if any. An empty `Namespace` stands for one that does not exist yet.
    pub fn label(&self, name: &str, namespace: &Namespace) -> Option<Label> {
        if name == EXEMPT_NAMESPACE {
            return None;
        }
        if let Some(addon) = self.addons.iter().find(|addon| addon.privileged && addon.namespace == name) {
            return Label::for_addon(addon, namespace);
        }
        match addon_of(namespace) {
            // An add-on that is kept for its data still runs, so its namespace stays privileged.
            Some(addon) if self.api.namespaces.remaining_addons.contains(&addon) => None,
            Some(addon) => {
                Some(Label { level: None, purpose: None, reason: format!("the add-on {addon} needs no other there") })
            }
            None if level_of(namespace).is_some() => None,
            None => self.for_workloads(name),
        }
    }
}

/// Returns the writes that give the existing namespaces their labels. An add-on's step labels a namespace that it makes.
pub(crate) fn writes(desired: &Desired, observed: &Observed, api: &Api) -> Vec<Write> {
    let labeller = Labeller::new(&desired.cluster, observed, api);
    let write =
        |(name, namespace): (&String, &Namespace)| Some(labeller.label(name, namespace)?.write(name, namespace));
    api.namespaces.objects.iter().filter_map(write).collect()
}
