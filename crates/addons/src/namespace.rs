//! An add-on's namespace: whether it is there, and the label that a privileged add-on gives it.

use anyhow::{Context, Result};
use kubestead_k8s::{Namespace, edit};
use kubestead_kubeapi::{JSON, Method, refusal};
use kubestead_plan::addons::Addon;
use kubestead_plan::pod_security::Label;

use crate::{Api, Object, ReleaseId};

const NAMESPACES: &str = "/api/v1/namespaces";

/// Returns whether an object is the namespace of this add-on.
pub fn is_of(addon: &Addon, object: &Object) -> bool {
    object.id.is("", "Namespace") && object.id.name == addon.namespace
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Present,
    /// The namespace has been deleted, and the API refuses new objects in it until it has gone.
    Terminating,
    Absent,
}

pub async fn presence(api: &Api, name: &str) -> Result<Presence> {
    Ok(match api.client.get_as::<Namespace>(&format!("{NAMESPACES}/{name}")).await? {
        Some(namespace) if namespace.metadata.is_terminating() => Presence::Terminating,
        Some(_) => Presence::Present,
        None => Presence::Absent,
    })
}

/// Labels the namespace of a privileged add-on, if that exists.
pub async fn label(api: &Api, addon: &Addon) -> Result<()> {
    if addon.privileged
        && let Some(namespace) = api.client.get_as::<Namespace>(&format!("{NAMESPACES}/{}", addon.namespace)).await?
        && let Some(label) = Label::for_addon(addon, &namespace)
    {
        match api.client.write(label.write(&addon.namespace, &namespace).request()).await {
            // Another add-on in this namespace may have set the label first. If not, the run's next plan sets it.
            Err(error) if refusal(&error) == Some(409) => {}
            written => written?,
        }
    }
    Ok(())
}

/// Makes the namespace of a privileged chart with its label, since Helm would make it with none.
pub(crate) async fn make(api: &Api, addon: &Addon, objects: &[Object]) -> Result<()> {
    let absent = Namespace::default();
    let Some(privileged) = Label::for_addon(addon, &absent) else { return Ok(()) };
    let mut namespace = privileged.patch(&absent);
    edit::set_kind(&mut namespace, "v1", "Namespace");
    edit::set_name(&mut namespace, &addon.namespace);
    if objects.iter().any(|object| is_of(addon, object)) {
        // Helm refuses to install over an existing object that lacks the release's label and annotations.
        ReleaseId::of(addon).mark(&mut namespace);
    }
    match api.client.send(Method::POST, NAMESPACES, JSON, &namespace).await {
        Err(error) if refusal(&error) == Some(409) => label(api, addon).await,
        made => made.map(drop).with_context(|| format!("cannot make the namespace {}", addon.namespace)),
    }
}
