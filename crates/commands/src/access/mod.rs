//! The administrator's access. Each credential is made on demand, is short-lived, and is stored nowhere by us.

mod credential;
mod merge;
mod plugin;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use jiff::Timestamp;
use kubestead_engine::api::Server;
use kubestead_engine::binaries::locked_tool;
use kubestead_engine::credentials::{for_admin, issue};
use kubestead_engine::kubeconfig::{Target, ToolAccess, tool_access, url};
use kubestead_engine::observe::{live_server, observe_provider};
use kubestead_engine::{Run, kubeconfig};
use kubestead_k8s::Node;
use kubestead_pki::Profile;
use kubestead_plan::Learned;
use kubestead_providers::ApiRoute;
use kubestead_spec::{BadInput, Name};
use serde_json::{Value, json};

pub use self::credential::credential;
use self::merge::Owner;
use crate::handover::Handover;

fn profile_of(user: &str, groups: &[String]) -> Result<Profile> {
    let refuse = |cause: String, cure: &str| Err(BadInput::new(cause, cure).into());
    if let Some(name) = groups
        .iter()
        .map(String::as_str)
        .chain([user])
        .find(|name| name.is_empty() || name.len() > 64 || name.contains(char::is_control))
    {
        return refuse(format!("{name:?} cannot be a name in a certificate"), "use 1 to 64 printable characters");
    }
    if groups.len() > 20 || groups.iter().any(|group| group.contains(',')) {
        return refuse(
            "a certificate takes up to 20 groups, with no comma in their names".into(),
            "give each with a --group of its own",
        );
    }
    if groups.iter().any(|group| group == "system:masters") {
        return refuse(
            "nothing could take away the rights of system:masters".into(),
            "bind a group of your own to cluster-admin",
        );
    }
    Ok(Profile::client(user, Some(groups.join(",").as_str()).filter(|groups| !groups.is_empty())))
}

/// Returns the host at which other clients on this machine reach a control-plane node, and whether the node's
/// certificate lacks that host.
async fn host_of(run: &Run, node: &Name, server: &Server) -> Result<(String, bool)> {
    let route = run.provider.api(node).await.ok();
    if let Some(route @ ApiRoute::Direct(_)) = &route
        && let Some(host) = route.host()
    {
        return Ok((host.into(), false));
    }
    let object: Node = server.client.get_as(&format!("/api/v1/nodes/{node}")).await?.unwrap_or_default();
    let own = object.internal_address();
    let host = route
        .as_ref()
        .and_then(ApiRoute::host)
        .or(own)
        .with_context(|| format!("{node} has not reported its address yet"))?;
    Ok((host.into(), Some(host) != own))
}

/// Chooses a kubeconfig's server: the address in the cluster file, else the API's load balancer, else a ready
/// server.
async fn choose_target(run: &Run) -> Result<Target> {
    let api = &run.cluster().spec.api;
    let trust = run.secrets().map(|secrets| Some(secrets.client_trust()));
    let Some(address) = &api.address else {
        if let Some(balancer) = api_balancer(run).await? {
            return Ok(Target { url: url(&balancer, None), trust: trust?, by_alias: false });
        }
        let server = live_server(run).await?;
        let (host, by_alias) = host_of(run, &server.name.parse()?, &server).await?;
        return Ok(Target { url: url(&host, None), trust: trust?, by_alias });
    };
    let trust = match &api.certificate {
        Some(own) if run.desired.file(&own.cert_file).map(|_| run.desired.own_names())?.contains(&address.host) => {
            own.ca_file.as_ref().map(|file| run.desired.file(file)).transpose()?.map(|pem| pem.expose().into())
        }
        _ => trust?,
    };
    Ok(Target { url: url(&address.host, address.port), trust, by_alias: false })
}

/// Returns a kubeconfig that needs nothing else until it expires. It contains a private key.
pub async fn issue_kubeconfig(run: &Run, user: Option<&str>, groups: &[String], lifetime: Duration) -> Result<Value> {
    let profile = user.map(|user| profile_of(user, groups)).transpose()?;
    let target = choose_target(run).await?;
    let secrets = run.secrets()?;
    let credential =
        profile.map_or_else(|| for_admin(secrets, lifetime), |profile| issue(secrets, &profile, lifetime))?;
    let mut config = kubeconfig::document(&secrets.cluster_name, target, kubeconfig::embedded(&credential));
    // The user and the context get their own name, so that they do not collide with the administrator's.
    if let Some(name) = user.map(|user| json!(format!("{user}@{}", secrets.cluster_name))) {
        for place in ["/users/0/name", "/contexts/0/name", "/contexts/0/context/user", "/current-context"] {
            if let Some(entry) = config.pointer_mut(place) {
                *entry = name.clone();
            }
        }
    }
    Ok(config)
}

/// Encrypts a document as a SOPS file for the recipients of the cluster's secrets.
pub fn encrypt_for_recipients(run: &Run, document: &Value) -> Result<String> {
    let native: Vec<String> =
        run.recipients()?.iter().filter(|recipient| kubestead_pki::sops::is_native(recipient)).cloned().collect();
    Ok(kubestead_pki::sops::encrypt(document.as_object().context("it is a map")?, &native, Timestamp::now())?)
}

/// Adds this cluster to the user's kubeconfig, with no key in it. Returns that file and the context's name.
pub async fn merge_kubeconfig(run: &Run) -> Result<(PathBuf, String)> {
    let mut target = choose_target(run).await?;
    let path = merge::users_file()?;
    let mut servers = Vec::new();
    if run.cluster().spec.api.address.is_none() && api_balancer(run).await?.is_none() {
        let live = live_server(run).await?;
        for (host, by_alias) in
            join_all(run.cluster().control_plane_nodes().iter().map(|node| host_of(run, node, &live)))
                .await
                .into_iter()
                .flatten()
        {
            servers.push(host);
            target.by_alias |= by_alias;
        }
    }
    let owner = Owner { secrets: run.secrets()?, cluster_file: &run.workspace.path };
    let name = owner.name_in(&path)?;
    let user = plugin::plugin(&run.workspace.home, &run.workspace.path, &path, &servers)?;
    let mut document = kubeconfig::document_named(&name, target, user);
    owner.mark(&mut document);
    merge::add(&path, &document).map(|()| (path, name))
}

/// Prepares to run the kubectl that matches the cluster's version, over the engine's own route to a ready API
/// server.
pub async fn kubectl(run: &Run, arguments: &[String]) -> Result<Handover> {
    let route = live_server(run).await?.route;
    run.api.disconnect();
    let access = tool_access(run, route).await?;
    kubectl_with(&locked_tool(run, "kubectl").await?, arguments, access)
}

pub(crate) fn kubectl_with(program: &Path, arguments: &[String], access: ToolAccess) -> Result<Handover> {
    let mut command = tokio::process::Command::new(program);
    // kubectl may replace this process by exec, so the kubeconfig's descriptor must stay open across that.
    rustix::io::fcntl_setfd(&access.kubeconfig, rustix::io::FdFlags::empty())?;
    command.args(arguments).envs(access.variables("self"));
    Ok(Handover { command, needs_us: access.is_tunnel, memory: Some(access.kubeconfig) })
}

/// Returns the address of the load balancer in front of the API, if the file has one and it exists.
async fn api_balancer(run: &Run) -> Result<Option<String>> {
    if !run.cluster().spec.load_balancer.as_ref().is_some_and(|balancer| balancer.api) {
        return Ok(None);
    }
    let observed = observe_provider(run).await?;
    run.require_ours(&observed)?;
    Ok(observed
        .cloud_state
        .and_then(|cloud_state| Learned::from(run.cluster(), &cloud_state).balancer)
        .filter(|address| address != Learned::UNMADE))
}
