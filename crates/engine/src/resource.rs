//! The command line's part of the operator: it writes and deletes the resource, its definition and the operator's
//! inputs.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_k8s::{AnyObject, edit, read, read_metadata};
use kubestead_kubeapi::{APPLY, Client, JSON, MERGE, Method, refusal};
use kubestead_plan::ResourceComparison;
use kubestead_plan::objects::covers;
use kubestead_plan::{Change, Observed, Setting};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::resource::{COLLECTION, DEFINITION, DEFINITIONS, annotation};
use kubestead_spec::{Diagnostic, Name, cluster, resource};
use serde_json::{Value, json};

use crate::addons::AddonFiles;
use crate::run::Run;
use crate::wait::await_api;
use crate::workspace::operator_inputs::{self, OperatorInputs};

const POLICY: &str = "kubestead-operator";

/// With this field manager and the annotation below, both client-side and server-side `kubectl apply` take over the
/// fields, and can remove them.
const MANAGER: &str = "kubectl-client-side-apply";

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub fn path(cluster: &Name) -> String {
    format!("{COLLECTION}/{cluster}")
}

/// Returns the admission policy, its binding and the CRD, each with its path, in the order that they are written. The
/// policy keeps a role that happens to cover the resource from making its holder an administrator.
fn definitions(cluster: &Name) -> [(String, Value); 3] {
    let admission = |kind: &str, plural: &str, spec: Value| {
        let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": POLICY}, "spec": spec});
        (format!("/apis/admissionregistration.k8s.io/v1/{plural}/{POLICY}"), object)
    };
    let rule = json!({"apiGroups": ["kubestead.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["clusters", "clusters/status"]});
    let validation = json!({
        "expression": "authorizer.group('*').resource('*').check('*').allowed()",
        "message": "only cluster admins may write the Cluster resource",
        "reason": "Forbidden",
    });
    [
        admission(
            "ValidatingAdmissionPolicy",
            "validatingadmissionpolicies",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        ),
        admission(
            "ValidatingAdmissionPolicyBinding",
            "validatingadmissionpolicybindings",
            json!({"policyName": POLICY, "validationActions": ["Deny"]}),
        ),
        (format!("{DEFINITIONS}/{DEFINITION}"), resource::definition(cluster)),
    ]
}

async fn annotate(client: &Client, cluster: &Name, key: &str, value: &str) -> Result<()> {
    client
        .send(Method::PATCH, &path(cluster), MERGE, &json!({"metadata": {"annotations": {key: value}}}))
        .await
        .map(drop)
}

/// Pauses the resource, and returns whether it exists. A backup from before an upgrade holds a resource that asks for
/// that upgrade.
pub(crate) async fn pause(client: &Client, cluster: &Name) -> Result<bool> {
    match annotate(client, cluster, annotation::PAUSED, "true").await {
        Err(error) if refusal(&error) == Some(404) => Ok(false),
        other => other.map(|()| true),
    }
}

/// The operator's objects as they are in the cluster.
struct Found {
    definitions: [Option<Value>; 3],
    resource: Option<Value>,
    operator_inputs: Option<OperatorInputs>,
    /// Whether the operator's inputs are signed by a key that is being retired.
    is_stale: bool,
}

fn file_as_written(run: &Run) -> &Cluster {
    &run.workspace.file.cluster
}

async fn find_resource(run: &Run, client: &Client) -> Result<Found> {
    let secrets = run.secrets()?;
    let [(policy, _), (binding, _), (definition, _)] = definitions(run.cluster().name());
    let signers = secrets.trusted_signers()?;
    let own = path(run.cluster().name());
    let (policy, binding, definition, resource, operator_inputs) = tokio::try_join!(
        client.get(&policy),
        client.get(&binding),
        client.get(&definition),
        client.get(&own),
        OperatorInputs::read(client, secrets, &signers),
    )?;
    let is_stale = signers.len() > 1 && OperatorInputs::read(client, secrets, &signers[..1]).await?.is_err();
    Ok(Found { definitions: [policy, binding, definition], resource, operator_inputs: operator_inputs.ok(), is_stale })
}

async fn build_operator_inputs(files: &AddonFiles<'_>, found: &Found, observed: &Observed) -> Result<OperatorInputs> {
    let named =
        file_as_written(files.run).named_files().into_iter().filter(|(field, _)| !field.starts_with("spec.pki."));
    Ok(OperatorInputs {
        cluster: file_as_written(files.run).clone(),
        files: named
            .map(|(_, name)| Ok((name.into(), files.run.desired.file(name)?.clone())))
            .collect::<Result<_>>()?,
        addons: if files.run.desired.orders.leave_addons {
            found.operator_inputs.as_ref().map(|old| old.addons.clone()).unwrap_or_default()
        } else {
            files.addon_content(found.operator_inputs.as_ref().map(|old| &old.addons), observed).await?
        },
        agents: files.run.desired.agents.clone(),
        learned: files.run.desired.learned.clone(),
        network_id: observed.network_id.clone(),
    })
}

/// Returns the fields in which the resource differs from the file, and whether the resource itself has been edited.
fn departures(run: &Run, found: &Found) -> (Vec<String>, bool) {
    let Some(object) = &found.resource else { return (Vec::new(), false) };
    let Ok(loaded) = cluster::load("", resource::as_file(object, &file_as_written(run).metadata).as_bytes()) else {
        return (vec!["fields that are not valid".into()], true);
    };
    let mut fields = resource::differences(&loaded.cluster, file_as_written(run));
    fields.extend(
        (fields.is_empty() && loaded.cluster.spec != file_as_written(run).spec).then(|| "the order of a list".into()),
    );
    (fields, found.operator_inputs.as_ref().is_none_or(|applied| applied.cluster.spec != loaded.cluster.spec))
}

/// Compares the operator's objects with the file. Returns `None` if there is no comparison, as for the operator's
/// own runs and in a restore.
pub(crate) async fn compare_resource(
    files: &AddonFiles<'_>,
    observed: &Observed,
) -> Result<Option<ResourceComparison>> {
    if observed.api.is_err()
        || !files.run.caller.is_command_line()
        || files.run.restoring.is_some()
        || !files.run.desired.faults.is_empty()
    {
        return Ok(None);
    }
    let Ok(server) = files.run.api_server(observed).await else { return Ok(None) };
    let wanted = definitions(files.run.cluster().name());
    let enabled = file_as_written(files.run).spec.operator.enabled;
    // The policy is written first and deleted last, so without it none of the other objects exists.
    if !enabled && server.client.get(&wanted[0].0).await?.is_none() {
        return Ok(Some(ResourceComparison::default()));
    }
    let found = find_resource(files.run, &server.client).await?;
    let mut changes = Vec::new();
    let mut note = |title: String, exists: bool, is_current: bool| {
        let old = exists.then(|| if enabled { "outdated" } else { "present" }.into());
        let must_change = if enabled { !is_current } else { exists };
        if must_change {
            changes.push(Change::live(Setting::Other(title), old, enabled.then(|| "current".into())));
        }
    };
    for ((_, object), existing) in wanted.iter().zip(&found.definitions) {
        let AnyObject { kind, metadata, .. } = read(object);
        let title = format!("{kind} {}", metadata.name);
        let part = if kind == "CustomResourceDefinition" { "metadata" } else { "spec" };
        note(
            title,
            existing.is_some(),
            existing.as_ref().is_some_and(|existing| covers(&existing[part], &object[part])),
        );
    }
    let (fields, is_edited) = departures(files.run, &found);
    note(
        format!("Cluster {}", files.run.cluster().name()),
        found.resource.is_some(),
        found.resource.is_some() && fields.is_empty(),
    );
    let is_current = enabled
        && !found.is_stale
        && found.operator_inputs == Some(build_operator_inputs(files, &found, observed).await?);
    note("the operator's copy of your files".into(), found.operator_inputs.is_some(), is_current);
    Ok(Some(ResourceComparison {
        changes,
        exists: found.definitions[2].is_some(),
        newer: if is_edited { fields } else { Vec::new() },
    }))
}

async fn write_resource(run: &Run, client: &Client, old: Option<&Value>) -> Result<()> {
    let written = run.workspace.file.as_written();
    let mut object = written.clone();
    if let Some(old) = old {
        object["metadata"] = old["metadata"].clone();
    }
    edit::set_annotation(&mut object, LAST_APPLIED, written.to_string());
    let (method, path) = old.map_or((Method::POST, COLLECTION.into()), |_| (Method::PUT, path(run.cluster().name())));
    client.send(method, &format!("{path}?fieldManager={MANAGER}&fieldValidation=Strict"), JSON, &object).await.map(drop)
}

/// Writes or deletes the operator's objects. If the resource has been edited, returns the edited fields instead.
/// The resource is written before the operator's inputs, against which a later edit is detected.
async fn update_once(files: &AddonFiles<'_>, client: &Client, observed: &Observed) -> Result<Option<String>> {
    let found = find_resource(files.run, client).await?;
    let name = files.run.cluster().name();
    let (fields, is_edited) = departures(files.run, &found);
    if is_edited && !fields.is_empty() && !files.run.desired.orders.overwrite {
        return Ok(Some(fields.join(", ")));
    }
    if !file_as_written(files.run).spec.operator.enabled {
        operator_inputs::delete(client, &[]).await?;
        for ((path, _), existing) in definitions(name).iter().zip(&found.definitions).rev() {
            if let Some(existing) = existing {
                client.delete(path, &read_metadata(existing)).await?;
            }
        }
        return Ok(None);
    }
    for (path, object) in definitions(name) {
        client.send(Method::PATCH, &format!("{path}?fieldManager=kubestead&force=true"), APPLY, &object).await?;
    }
    if found.resource.is_none() || !fields.is_empty() {
        write_resource(files.run, client, found.resource.as_ref()).await.context("the resource is not served yet")?;
    }
    build_operator_inputs(files, &found, observed).await?.write(client, files.run.secrets()?).await?;
    annotate(client, name, annotation::APPLIED, &Timestamp::now().to_string()).await.map(|()| None)
}

pub(crate) async fn update_resource(files: &AddonFiles<'_>, observed: &Observed) -> Result<()> {
    let newer = std::sync::OnceLock::new();
    await_api(files.run, files.run.cluster().name(), observed, async |client| {
        Ok(update_once(files, client, observed).await?.and_then(|fields| newer.set(fields).err()))
    })
    .await?;
    let fields = newer.into_inner().unwrap_or_default();
    ensure!(
        fields.is_empty(),
        Diagnostic::new(format!("the Cluster resource has just been edited, in {fields}"), "run this again to see how")
    );
    Ok(())
}
