//! Reads how to reach an API server from a kubeconfig or from a pod's service account.

use std::path::Path;

use anyhow::{Context, Result, bail};
use base64::prelude::*;
use kubestead_pki::Key;
use kubestead_spec::{Secret, yaml};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::{Client, Credential, REQUEST, SERVER_NAME, certificates, trusting};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The address and credentials for an API server. Read them again for each connection, because tokens and certificates
/// are replaced on disk.
pub struct Config {
    host: String,
    port: u16,
    server_name: String,
    trust: String,
    credential: Option<Credential>,
    token: Option<Secret>,
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Config {
    pub fn in_cluster() -> Result<Self> {
        let [host, port] = ["HOST", "PORT"].map(|part| std::env::var(format!("KUBERNETES_SERVICE_{part}")).ok());
        let (host, port) = host.zip(port.and_then(|port| port.parse().ok())).context("this is not a pod")?;
        let file = |name: &str| read(&Path::new(SERVICE_ACCOUNT).join(name));
        let token = Some(Secret::new(file("token")?.trim()));
        Ok(Self { host, port, server_name: SERVER_NAME.into(), trust: file("ca.crt")?, credential: None, token })
    }

    /// Reads the current context of a kubeconfig.
    pub fn from_kubeconfig(path: &Path) -> Result<Self> {
        // The parser's error is discarded, because it could quote a key.
        let parsed =
            yaml::decode(read(path)?.as_bytes()).ok().and_then(|text| yaml::typed(&yaml::parse(&text).ok()?).ok());
        let file: Value = parsed.context("it is not YAML")?;
        let entry = |kind: &str, name: &Value| {
            let found = file[format!("{kind}s")].as_array().into_iter().flatten().find(|entry| entry["name"] == *name);
            found.map(|entry| &entry[kind]).with_context(|| format!("it has no current {kind}"))
        };
        let context = entry("context", &file["current-context"])?;
        let cluster = entry("cluster", &context["cluster"])?;
        let user = entry("user", &context["user"])?;
        let beside = |name: &str| read(&path.parent().unwrap_or(path).join(name));
        let content =
            |block: &Value, field: &str| match (block[format!("{field}-data")].as_str(), block[field].as_str()) {
                (Some(data), _) => {
                    let text = BASE64_STANDARD.decode(data).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                    text.map(Some).with_context(|| format!("its {field}-data is not base64"))
                }
                (_, name) => name.map(beside).transpose(),
            };
        let pair = content(user, "client-certificate")?.zip(content(user, "client-key")?);
        let token = user["tokenFile"].as_str().map(beside).transpose()?.or(user["token"].as_str().map(Into::into));
        if pair.is_none() && token.is_none() {
            bail!("its user has neither a certificate nor a token, and no exec plugin is run");
        }
        let url = cluster["server"].as_str().and_then(|url| url.parse::<hyper::Uri>().ok());
        let url = url.filter(|url| url.scheme_str() == Some("https")).context("its server is not an https URL")?;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Ok(Self {
            port: url.port_u16().unwrap_or(443),
            server_name: cluster["tls-server-name"].as_str().unwrap_or(&host).into(),
            host,
            trust: content(cluster, "certificate-authority")?.context("it names no certificate authority")?,
            credential: pair.map(|(certificate, key)| Credential { certificate, key: Secret::new(key) }),
            token: token.map(|token| Secret::new(token.trim())),
        })
    }

    pub async fn connect(self) -> Result<Client> {
        let tls = match &self.credential {
            Some(pair) => trusting(&self.trust)?
                .with_client_auth_cert(certificates(&pair.certificate)?, Key::parse(&pair.key)?.der()?)?,
            None => trusting(&self.trust)?.with_no_client_auth(),
        };
        let open = async {
            let stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
            stream.set_nodelay(true)?;
            Client::connect(stream, &self.server_name, tls, self.token).await
        };
        tokio::time::timeout(REQUEST, open)
            .await
            .unwrap_or_else(|late| Err(late.into()))
            .context("cannot reach the API")
    }
}
