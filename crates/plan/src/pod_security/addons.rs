//! Checks whether the API servers would admit the pods of the file's add-ons.

use kubestead_k8s::Namespace;
use kubestead_spec::cluster::PodSecurity;

use super::labels::Labeller;
use super::levels::{ENFORCE, level_of};
use super::{EXEMPT_NAMESPACE, Need};
use crate::addons::Addon;
use crate::{Api, Desired, Observed, Refusal};

impl Addon {
    /// Returns whether Pod Security may refuse a pod in this add-on's own namespace.
    pub fn may_be_refused(&self) -> bool {
        !self.privileged && self.namespace != EXEMPT_NAMESPACE
    }
}

/// Where the level of a namespace comes from.
enum Level {
    /// The level follows from the cluster file.
    Ours(PodSecurity),
    /// The level is set by a label that Kubestead does not change.
    Labelled(PodSecurity),
}

/// Returns the level that a namespace has once the plan has run.
fn level_after(labeller: &Labeller<'_>, observed: &Observed, name: &str) -> Level {
    if name == EXEMPT_NAMESPACE {
        return Level::Ours(PodSecurity::Privileged);
    }
    if let Some(level) = observed.addon_demands.values().find_map(|demands| demands.pods.labels.get(name)) {
        return Level::Labelled(*level);
    }
    let absent = Namespace::default();
    let namespace = labeller.api.namespaces.objects.get(name).unwrap_or(&absent);
    match (labeller.label(name, namespace), level_of(namespace)) {
        (Some(label), _) => Level::Ours(label.level.unwrap_or(labeller.wanted)),
        (None, Some(level)) => Level::Labelled(level),
        (None, None) => Level::Ours(labeller.wanted),
    }
}

fn cause(addon: &Addon, need: &Need, level: PodSecurity) -> String {
    format!("Pod Security `{level}` would refuse pods of the add-on {}: {}", addon.name, need.reason)
}

fn cure(addon: &Addon, namespace: &str, need: &Need) -> String {
    // Everyone's pods run in `default`, so the advice is never to make that namespace privileged.
    if namespace == "default" {
        return "give the add-on a `namespace` of its own and `privileged: true`, which lets everyone who may create \
                pods in that namespace take over a node"
            .into();
    }
    let fields = if addon.namespace == namespace {
        "`privileged: true`".into()
    } else {
        format!("`namespace: {namespace}` and `privileged: true`")
    };
    format!(
        "give the add-on {fields}, which lets everyone who may create pods in {namespace} take over a node; or label \
         that namespace {ENFORCE}={}",
        need.level
    )
}

/// Refuses an add-on whose pods the file's level would not admit. An add-on whose pods a namespace's own label would
/// not admit gets only a warning, since the owner of that label may have a webhook that adapts the pods.
pub(crate) fn check_addons(desired: &Desired, observed: &Observed) -> Result<Vec<String>, Refusal> {
    let no_cluster = Api::default();
    let labeller = Labeller::new(&desired.cluster, observed, observed.api.as_ref().unwrap_or(&no_cluster));
    let mut warnings = Vec::new();
    for addon in &labeller.addons {
        let Some(demands) = observed.addon_demands.get(&addon.name) else { continue };
        for (namespace, need) in &demands.pods.needs.0 {
            match level_after(&labeller, observed, namespace) {
                Level::Ours(level) if need.level < level => {
                    return Err(Refusal::new(cause(addon, need, level), cure(addon, namespace, need)).at(&addon.field));
                }
                Level::Labelled(level) if need.level < level => warnings.push(format!(
                    "warning: {}. The namespace has that level by its own label; set {ENFORCE} to {} there",
                    cause(addon, need, level),
                    need.level
                )),
                Level::Ours(_) | Level::Labelled(_) => {}
            }
        }
    }
    Ok(warnings)
}
