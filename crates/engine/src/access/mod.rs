//! The administrator's access. Each credential is made on demand, is short-lived, and is stored nowhere by us.

mod kubeconfig;
mod merge;
mod tunnel;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use jiff::Timestamp;
use kubestead_pki::{Certificate, Profile, Secrets};
use kubestead_providers::ApiRoute;
use kubestead_spec::{BadInput, Diagnostic, Name};
use rustix::fs::{MemfdFlags, Mode};
use serde_json::{Value, json};

use self::kubeconfig::{Target, url};
use crate::api::{Server, Servers};
use crate::credentials::{IN_MEMORY, for_admin, issue};
use crate::{Engine, Handover, PullHost, Workspace};

const HOUR: Duration = Duration::from_secs(3600);

/// Returns an administrator's kubeconfig that connects through a node's own API balancer, and the time to renew it.
pub fn on_node(secrets: &Secrets, lifetime: Duration) -> Result<(Value, Timestamp)> {
    let target = Target {
        url: url("127.0.0.1", Some(kubestead_spec::layout::port::API_BALANCER)),
        trust: Some(secrets.client_trust()),
        by_alias: true,
    };
    let credential = for_admin(secrets, lifetime)?;
    let renew_at = Certificate::parse(&credential.certificate)?.renew_at();
    Ok((kubeconfig::document(&secrets.cluster_name, target, kubeconfig::embedded(&credential)), renew_at))
}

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

pub(crate) struct ToolAccess {
    pub kubeconfig: File,
    host: String,
    is_tunnel: bool,
}

impl ToolAccess {
    /// Returns the environment for a program that reads the kubeconfig from the open files of `process` in `/proc`.
    pub fn variables(&self, process: &str) -> Vec<(&'static str, String)> {
        let exempt = ["NO_PROXY", "no_proxy"].into_iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default();
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.kubeconfig);
        vec![
            ("KUBECONFIG", format!("/proc/{process}/fd/{descriptor}")),
            ("NO_PROXY", format!("{},{exempt}", self.host)),
        ]
    }
}

impl Engine {
    pub(crate) async fn live_server(&self) -> Result<Server> {
        let found = match self.cluster().spec.provider.borrows() {
            // A server's certificate proves which cluster it belongs to, so this needs neither root nor the other
            // hosts.
            true => {
                self.secrets()?;
                self.api_server_among(self.cluster().control_plane_nodes().iter()).await
            }
            false => self.api_server(&self.own_machines().await?).await,
        };
        let cure = "`kubestead status` says why, and `kubestead apply` starts a stopped cluster";
        found.map_err(|error| anyhow!(Diagnostic::new(format!("no API server is ready: {error:#}"), cure)))
    }

    /// Returns the host at which other clients on this machine reach a control-plane node, and whether the node's
    /// certificate lacks that host.
    async fn host_of(&self, node: &Name, server: &Server) -> Result<(String, bool)> {
        let route = self.provider.api(node).await.ok();
        if let Some(route @ ApiRoute::Direct(_)) = &route
            && let Some(host) = route.host()
        {
            return Ok((host.into(), false));
        }
        let object = server.client.get(&format!("/api/v1/nodes/{node}")).await?.unwrap_or_default();
        let internal =
            object["status"]["addresses"].as_array().into_iter().flatten().find(|entry| entry["type"] == "InternalIP");
        let own = internal.and_then(|entry| entry["address"].as_str());
        let host = route
            .as_ref()
            .and_then(ApiRoute::host)
            .or(own)
            .with_context(|| format!("{node} has not reported its address yet"))?;
        Ok((host.into(), Some(host) != own))
    }

    /// Chooses a kubeconfig's server: the address in the cluster file, else the API's load balancer, else a ready
    /// server.
    async fn target(&self) -> Result<Target> {
        let (api, trust) = (&self.cluster().spec.api, self.secrets().map(|secrets| Some(secrets.client_trust())));
        let Some(address) = &api.address else {
            if let Some(balancer) = self.api_balancer().await? {
                return Ok(Target { url: url(&balancer, None), trust: trust?, by_alias: false });
            }
            let server = self.live_server().await?;
            let (host, by_alias) = self.host_of(&server.name.parse()?, &server).await?;
            return Ok(Target { url: url(&host, None), trust: trust?, by_alias });
        };
        let trust = match &api.certificate {
            Some(own)
                if self.desired.file(&own.cert_file).map(|_| self.desired.own_names())?.contains(&address.host) =>
            {
                own.ca_file.as_ref().map(|file| self.desired.file(file)).transpose()?.map(|pem| pem.expose().into())
            }
            _ => trust?,
        };
        Ok(Target { url: url(&address.host, address.port), trust, by_alias: false })
    }

    /// Returns a kubeconfig that needs nothing else until it expires. It contains a private key.
    pub async fn kubeconfig(&self, user: Option<&str>, groups: &[String], lifetime: Duration) -> Result<Value> {
        let profile = user.map(|user| profile_of(user, groups)).transpose()?;
        let (target, secrets) = (self.target().await?, self.secrets()?);
        let credential =
            profile.map_or_else(|| for_admin(secrets, lifetime), |profile| issue(secrets, &profile, lifetime))?;
        let mut config = kubeconfig::document(&secrets.cluster_name, target, kubeconfig::embedded(&credential));
        // The user and the context get their own name, so that they do not collide with the administrator's.
        if let Some(name) = user.map(|user| json!(format!("{user}@{}", secrets.cluster_name))) {
            for place in ["/users/0/name", "/contexts/0/name", "/contexts/0/context/user", "/current-context"] {
                config.pointer_mut(place).into_iter().for_each(|entry| *entry = name.clone());
            }
        }
        Ok(config)
    }

    /// Encrypts a document as a SOPS file for the recipients of the cluster's secrets.
    pub fn encrypt(&self, document: &Value) -> Result<String> {
        let native: Vec<String> =
            self.recipients()?.iter().filter(|recipient| kubestead_pki::sops::is_native(recipient)).cloned().collect();
        Ok(kubestead_pki::sops::encrypt(document.as_object().context("it is a map")?, &native, Timestamp::now())?)
    }

    /// Adds this cluster to the user's kubeconfig, with no key in it. Returns that file and the context's name.
    pub async fn merge_kubeconfig(&self) -> Result<(PathBuf, String)> {
        let (mut target, path) = (self.target().await?, merge::users_file()?);
        let mut servers = Vec::new();
        if self.cluster().spec.api.address.is_none() && self.api_balancer().await?.is_none() {
            let live = self.live_server().await?;
            for (host, by_alias) in
                join_all(self.cluster().control_plane_nodes().iter().map(|node| self.host_of(node, &live)))
                    .await
                    .into_iter()
                    .flatten()
            {
                servers.push(host);
                target.by_alias |= by_alias;
            }
        }
        let owner = merge::Owner { secrets: self.secrets()?, cluster_file: &self.workspace.path };
        let name = owner.name_in(&path)?;
        let user = kubeconfig::plugin(&self.workspace.path, &path, &servers)?;
        let mut document = kubeconfig::document_named(&name, target, user);
        owner.mark(&mut document);
        merge::add(&path, &document).map(|()| (path, name))
    }

    /// Writes an administrator's kubeconfig to an in-memory file. It reaches the API server by `route`, as the engine
    /// does.
    pub(crate) async fn tool_access(&self, route: ApiRoute) -> Result<ToolAccess> {
        let secrets = self.secrets()?;
        let (host, port) = match route {
            ApiRoute::Direct(host) => (host, None),
            ApiRoute::Tunnel(_) => ("127.0.0.1".into(), Some(tunnel::serve(route, secrets.cluster_id).await?)),
        };
        let target = Target { url: url(&host, port), trust: Some(secrets.client_trust()), by_alias: false };
        let config =
            kubeconfig::document(&secrets.cluster_name, target, kubeconfig::embedded(&for_admin(secrets, IN_MEMORY)?));
        let mut memory = File::from(rustix::fs::memfd_create("kubeconfig", MemfdFlags::CLOEXEC)?);
        rustix::fs::fchmod(&memory, Mode::RUSR | Mode::WUSR)?;
        memory.write_all(config.to_string().as_bytes())?;
        Ok(ToolAccess { kubeconfig: memory, host, is_tunnel: port.is_some() })
    }

    /// Prepares to run the kubectl that matches the cluster's version, over the engine's own route to a ready API
    /// server.
    pub async fn kubectl(&self, arguments: &[String]) -> Result<Handover> {
        let route = self.live_server().await?.route;
        self.api.disconnect();
        let (access, mut command) =
            (self.tool_access(route).await?, tokio::process::Command::new(self.tool("kubectl").await?));
        // kubectl may replace this process by exec, so the kubeconfig's descriptor must stay open across that.
        rustix::io::fcntl_setfd(&access.kubeconfig, rustix::io::FdFlags::empty())?;
        command.args(arguments).envs(access.variables("self"));
        Ok(Handover { command, needs_us: access.is_tunnel, memory: Some(access.kubeconfig) })
    }
}

/// Implements the exec plugin of a merged kubeconfig. Returns an `ExecCredential` and an optional notice for the user.
///
/// A kubeconfig names one server. If that one is not ready and another is, the file is pointed at the
/// other. The client that called has read the file already, so this helps from its next run on.
pub async fn credential(file: &Path, kubeconfig: Option<&Path>, servers: &[String]) -> Result<(Value, Option<String>)> {
    let workspace = Workspace::open(file)?;
    let secrets = match PullHost::of(&workspace) {
        Some(host) => host.secrets,
        None => workspace
            .secrets()?
            .with_context(|| Diagnostic::new("secrets.sops.yaml does not exist", "get it back from git"))?,
    };
    let (api, mut notice) = (Servers::new(Duration::ZERO), None);
    let owner = merge::Owner { secrets: &secrets, cluster_file: file };
    let entry = kubeconfig.and_then(|path| owner.name_in(path).ok()).unwrap_or_default();
    let named = kubeconfig.and_then(|path| Some((path, merge::server(path, &entry)?)));
    let direct = |host: &str| std::future::ready(Ok(ApiRoute::Direct(host.into())));
    // Only a server from `servers` is replaced. One that the user has written into the kubeconfig is left alone.
    if let Some((path, current)) =
        named.and_then(|(path, named)| Some((path, servers.iter().find(|host| url(host, None) == named)?)))
        && servers.len() > 1
        && api.ready(std::slice::from_ref(current), direct, &secrets).await.is_err()
        && let Ok(live) = api.ready(servers, direct, &secrets).await
        && live.name != *current
    {
        merge::point_at(path, &entry, &url(&live.name, None))?;
        notice = Some(format!(
            "The API server at {current} is not ready. {} now names {}: run the command again.",
            path.display(),
            live.name
        ));
    }
    let credential = for_admin(&secrets, HOUR)?;
    let status = json!({
        "expirationTimestamp": Certificate::parse(&credential.certificate)?.renew_at(),
        "clientCertificateData": credential.certificate,
        "clientKeyData": credential.key,
    });
    Ok((json!({"apiVersion": kubeconfig::PLUGIN_API, "kind": "ExecCredential", "status": status}), notice))
}
