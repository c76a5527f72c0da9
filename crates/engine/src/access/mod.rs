//! The administrator's access. Each credential is made on demand, is short-lived, and is stored nowhere by us.

mod kubeconfig;
mod merge;

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use kubestead_pki::{ADMIN_GROUP, Certificate, Key, Profile, Secrets};
use kubestead_plan::Observed;
use kubestead_spec::layout::port;
use kubestead_spec::lock::Arch;
use kubestead_spec::node::Authority;
use kubestead_spec::{Name, Secret};
use rustix::fs::{MemfdFlags, Mode};
use serde_json::{Value, json};

use crate::api::Servers;
use crate::{Engine, Workspace};

const HOUR: Duration = Duration::from_secs(3600);
/// Long enough for a watch or a port-forward that runs all day.
const IN_MEMORY: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Credential {
    pub certificate: String,
    pub key: Secret,
}

impl Credential {
    fn new(secrets: &Secrets, profile: &Profile, lifetime: Duration) -> Result<Self> {
        let key = Key::generate()?;
        let certificate =
            secrets.signer(Authority::Kubernetes)?.sign(profile, &key.public(), Timestamp::now(), lifetime)?;
        Ok(Self { certificate, key: key.pem().clone() })
    }

    /// Needs no binding, so it can make the first one and mend a deleted one. It never leaves this process.
    pub fn for_engine(secrets: &Secrets) -> Result<Self> {
        Self::new(secrets, &Profile::client("kubestead", Some("system:masters")), IN_MEMORY)
    }

    fn for_admin(secrets: &Secrets, lifetime: Duration) -> Result<Self> {
        Self::new(secrets, &Profile::client("kubestead-admin", Some(ADMIN_GROUP)), lifetime)
    }
}

pub(crate) fn server_url(address: Ipv4Addr) -> String {
    format!("https://{address}:{}", port::API)
}

impl Engine {
    async fn live_server(&self, observed: &Observed) -> Result<Ipv4Addr> {
        let cure = "`kubestead status` says why, and `kubestead apply` starts a stopped cluster";
        Ok(self
            .api_server(observed)
            .await
            .map_err(|error| anyhow!("no API server is ready: {error:#}\nhelp: {cure}"))?
            .address)
    }

    /// A kubeconfig that needs nothing else until it expires. It holds a key.
    pub async fn kubeconfig(&self, lifetime: Duration) -> Result<Value> {
        let (server, secrets) = (self.live_server(&self.own_machines().await?).await?, self.secrets()?);
        Ok(kubeconfig::document(secrets, server, kubeconfig::embedded(&Credential::for_admin(secrets, lifetime)?)))
    }

    /// Adds this cluster to the user's kubeconfig, with no key in it. Returns that file and the context's name.
    pub async fn merge_kubeconfig(&self) -> Result<(PathBuf, String)> {
        let observed = self.own_machines().await?;
        let (server, secrets, path) = (self.live_server(&observed).await?, self.secrets()?, merge::users_file()?);
        let servers: Vec<Ipv4Addr> = self.control_plane(&observed).iter().map(|(_, machine)| machine.address).collect();
        let user = kubeconfig::plugin(&self.workspace.path, &path, &servers)?;
        merge::add(&path, &kubeconfig::document(secrets, server, user))?;
        Ok((path, kubeconfig::entry_name(&secrets.cluster_name)))
    }

    /// The matching kubectl, and the memory that holds its kubeconfig, which must stay open.
    pub async fn kubectl(&self, arguments: &[String]) -> Result<(std::process::Command, File)> {
        let config = self.kubeconfig(IN_MEMORY).await?;
        let (spec, name) = (&self.cluster().spec, "kubectl".parse::<Name>()?);
        let release = match self.desired.lock.release(spec.version, spec.artifacts.source, Arch::OURS) {
            Some(locked) => locked.clone(),
            None => self.cache.resolve(&spec.artifacts, spec.version, Arch::OURS).await?,
        };
        let (_, file) = release.binary(name.as_str()).context("cluster.lock lacks kubectl")?;
        if !self.cache.store().has(&name, &file) {
            self.fetch(&release).await?;
        }
        let mut memory = File::from(rustix::fs::memfd_create("kubeconfig", MemfdFlags::empty())?);
        rustix::fs::fchmod(&memory, Mode::RUSR | Mode::WUSR)?;
        memory.write_all(config.to_string().as_bytes())?;
        let mut command = std::process::Command::new(self.cache.store().path(&name, &file));
        command
            .args(arguments)
            .env("KUBECONFIG", format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&memory)));
        Ok((command, memory))
    }
}

/// The exec plugin behind a merged kubeconfig: an `ExecCredential`, and a notice if there is one.
///
/// A kubeconfig names one server. If that one is not ready and another is, the file is pointed at the
/// other. The client that called has read the file already, so this helps from its next run on.
pub async fn credential(
    file: &Path,
    kubeconfig: Option<&Path>,
    servers: &[Ipv4Addr],
) -> Result<(Value, Option<String>)> {
    let secrets =
        Workspace::open(file)?.secrets()?.context("secrets.sops.yaml does not exist\nhelp: get it back from git")?;
    let (entry, api, mut notice) = (kubeconfig::entry_name(&secrets.cluster_name), Servers::default(), None);
    let named = kubeconfig.and_then(|path| Some((path, merge::server(path, &entry)?)));
    // A server that the user has put there is theirs to keep.
    if let Some((path, current)) =
        named.and_then(|(path, url)| Some((path, *servers.iter().find(|known| server_url(**known) == url)?)))
        && servers.len() > 1
        && api.ready(&[current], &secrets).await.is_err()
        && let Ok(live) = api.ready(servers, &secrets).await
        && live.address != current
    {
        merge::point_at(path, &entry, &server_url(live.address))?;
        notice = Some(format!(
            "The API server at {current} is not ready. {} now names {}: run the command again.",
            path.display(),
            live.address
        ));
    }
    let credential = Credential::for_admin(&secrets, HOUR)?;
    let status = json!({
        "expirationTimestamp": Certificate::parse(&credential.certificate)?.renew_at(),
        "clientCertificateData": credential.certificate,
        "clientKeyData": credential.key,
    });
    Ok((json!({"apiVersion": kubeconfig::PLUGIN_API, "kind": "ExecCredential", "status": status}), notice))
}
