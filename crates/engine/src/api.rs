//! The Kubernetes API, through whichever server is ready.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::*;
use futures::future::{select_ok, try_join_all};
use kubestead_pki::{Certificate, Secrets};
use kubestead_plan::Api;
use kubestead_plan::objects::{self, Method, Write};
use kubestead_spec::node::Authority;
use serde_json::Value;
use tokio::time::timeout;

use crate::access::{Credential, server_url};

const READY: Duration = Duration::from_secs(4);
const REQUEST: Duration = Duration::from_secs(30);
const PAGE: usize = 500;

/// A client for each server, kept so that connections are.
#[derive(Default)]
pub(crate) struct Servers(Mutex<BTreeMap<Ipv4Addr, Server>>);

#[derive(Clone)]
pub(crate) struct Server {
    pub address: Ipv4Addr,
    client: kube::Client,
}

impl Servers {
    fn server(&self, address: Ipv4Addr, secrets: &Secrets) -> Result<Server> {
        let mut servers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(server) = servers.get(&address) {
            return Ok(server.clone());
        }
        let (credential, mut config) =
            (Credential::for_engine(secrets)?, kube::Config::new(server_url(address).parse()?));
        let trusted = Certificate::parse_all(&secrets.trust(Authority::Kubernetes))?;
        config.root_cert = Some(trusted.into_iter().map(|certificate| certificate.der).collect());
        config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(credential.certificate));
        config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(credential.key.expose()).into());
        config.default_retry = false;
        let server = Server { address, client: config.try_into()? };
        servers.insert(address, server.clone());
        Ok(server)
    }

    /// The first to say that it is ready.
    pub async fn ready(&self, addresses: &[Ipv4Addr], secrets: &Secrets) -> Result<Server> {
        ensure!(!addresses.is_empty(), "no control-plane machine is running");
        let ask = |address: &Ipv4Addr| {
            let address = *address;
            Box::pin(async move {
                let server = self.server(address, secrets)?;
                let answer = server.send(http::Request::get("/readyz"), Vec::new(), READY).await;
                answer.map_err(|error| {
                    if error.is::<Refused>() {
                        anyhow!("{address} is not ready")
                    } else {
                        anyhow!("{address}: {error}")
                    }
                })?;
                anyhow::Ok(server)
            })
        };
        Ok(select_ok(addresses.iter().map(ask)).await?.0)
    }
}

/// The server answered, with an error.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refused {
    pub code: u16,
    message: String,
}

impl Server {
    async fn send(&self, request: http::request::Builder, body: Vec<u8>, deadline: Duration) -> Result<String> {
        let answer = timeout(deadline, self.client.request_text(request.body(body)?)).await;
        answer.map_err(|_| anyhow!("no answer within {} s", deadline.as_secs()))?.map_err(|error| match error {
            kube::Error::Api(status) => Refused { code: status.code, message: status.message }.into(),
            other => anyhow!("{}", anyhow!(other).root_cause()),
        })
    }

    async fn get(&self, path: &str) -> Result<Option<Value>> {
        match self.send(http::Request::get(path), Vec::new(), REQUEST).await {
            Ok(text) => Ok(Some(serde_json::from_str(&text)?)),
            Err(error) if error.downcast_ref::<Refused>().is_some_and(|refused| refused.code == 404) => Ok(None),
            Err(error) => Err(error.context(format!("cannot read {path}"))),
        }
    }

    /// Every page of a list.
    async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let (mut items, mut token) = (Vec::new(), String::new());
        loop {
            let page = format!("{path}{}limit={PAGE}&continue={token}", if path.contains('?') { '&' } else { '?' });
            let mut page = self.get(&page).await?.with_context(|| format!("{path} is not served"))?;
            items.extend(page["items"].as_array_mut().map(std::mem::take).unwrap_or_default());
            token = page["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
            if token.is_empty() {
                return Ok(items);
            }
        }
    }

    /// The part of the observation that changes while a cluster comes up.
    pub async fn observe_readiness(&self) -> Result<Api> {
        let (nodes, account, bundle) = tokio::try_join!(
            self.list("/api/v1/nodes"),
            self.get("/api/v1/namespaces/default/serviceaccounts/default"),
            self.get("/api/v1/namespaces/default/configmaps/kube-root-ca.crt"),
        )?;
        let nodes =
            nodes.into_iter().filter_map(|node| Some((node["metadata"]["name"].as_str()?.to_owned(), node))).collect();
        Ok(Api { objects: BTreeMap::new(), nodes, takes_pods: account.is_some() && bundle.is_some() })
    }

    pub async fn observe(&self) -> Result<Api> {
        let list = async |(kind, path): (&str, String)| {
            let found = self.list(&path).await?.into_iter();
            anyhow::Ok(found.filter_map(|object| Some((objects::path(kind, &object)?, object))).collect::<Vec<_>>())
        };
        let (api, objects) = tokio::try_join!(self.observe_readiness(), try_join_all(objects::lists().map(list)))?;
        Ok(Api { objects: objects.into_iter().flatten().collect(), ..api })
    }

    pub async fn write(&self, write: &Write) -> Result<()> {
        let path = format!("{}?fieldManager=kubestead", write.path);
        let (request, kind) = match write.method {
            Method::Apply => (http::Request::patch(path + "&force=true"), "application/apply-patch+yaml"),
            Method::Create => (http::Request::post(path), "application/json"),
            Method::Merge => (http::Request::patch(path), "application/merge-patch+json"),
        };
        let sent = self.send(request.header("content-type", kind), serde_json::to_vec(&write.body)?, REQUEST).await;
        sent.map(drop).with_context(|| format!("cannot write {}", write.path))
    }
}
