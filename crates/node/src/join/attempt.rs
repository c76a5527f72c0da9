//! One try at joining: read the pool's template, ask to be let in, and fetch the first generation.
//!
//! Any failure ends the attempt. A missing value is never replaced by a default.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use futures::future::select_ok;
use kubestead_k8s::{CertificateSigningRequest, ConfigMap, read};
use kubestead_kubeapi::{Client, JSON, Method, SIGNING_REQUESTS, refusal};
use kubestead_pki::{Signed, SigningRequest};
use kubestead_protocol::Enrolment;
use kubestead_protocol::call::{self, Welcome};
use kubestead_spec::Endpoint;
use kubestead_spec::lock::Arch;
use kubestead_spec::pool::{JOIN_SIGNER, Template, template_key};
use kubestead_spec::roster::Member;
use kubestead_sys::files::{self, Record};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::{FILE, Wish, socket};
use crate::{Agent, peers};

const CONNECT: Duration = Duration::from_secs(10);
/// Each denial leaves an object in the API for an hour, so the next request waits longer each time.
const AFTER_DENIAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Joiner {
    /// The name of the CertificateSigningRequest that is waiting to be approved or denied.
    request: Option<String>,
    denied: Option<(Instant, String)>,
    denials: u32,
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    match refusal(&error) {
        Some(401) => anyhow!(
            "the token is refused, so it has expired or been deleted; make another with `kubestead token create`"
        ),
        Some(403) => anyhow!("the token is another pool's, or may not read this namespace: {error:#}"),
        _ => error,
    }
}

async fn fetch(wish: &Wish, server: &Endpoint) -> Result<(Client, Option<ConfigMap>)> {
    let fetch = async {
        let stream = TcpStream::connect(socket(server)).await?;
        let client = Client::open_with_token(stream, &wish.invitation.trust, &wish.invitation.token).await?;
        let config =
            client.get_as(&format!("/api/v1/namespaces/{}/configmaps/{}", wish.namespace, wish.config)).await?;
        anyhow::Ok((client, config))
    };
    timeout(CONNECT, fetch).await.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", CONNECT.as_secs())))
}

async fn read_template(wish: &Wish) -> Result<(Client, Signed, Template)> {
    ensure!(!wish.invitation.servers.is_empty(), "the invitation names no server");
    // A 401 or 403 counts as an answer, because it explains more than the error of a server that does not answer.
    let answers = wish.invitation.servers.iter().map(|server| {
        Box::pin(async move {
            match fetch(wish, server).await {
                Err(error) if !matches!(refusal(&error), Some(401 | 403)) => {
                    Err(error.context(format!("from {server}")))
                }
                answer => Ok(answer),
            }
        })
    });
    let (client, config) = select_ok(answers).await?.0.map_err(explain)?;
    let config = config.context("it does not exist")?;
    let key = template_key(Arch::OURS);
    let text = config.text(&key).with_context(|| format!("it has no {key}"))?;
    let signed: Signed = serde_json::from_str(text).with_context(|| format!("its {key} is damaged"))?;
    let template = signed.open(wish.invitation.cluster, &wish.invitation.signers)?;
    Ok((client, signed, template))
}

async fn be_welcomed(agent: &Agent, wish: &Wish, signed: &Signed, control_plane_node: &Member) -> Result<()> {
    let node = "the control plane";
    let mut channel = peers::greet(node, peers::dial_member(agent, node, control_plane_node).await?).await?;
    let Welcome { roster, generation } = channel.ask(&call::welcome(signed.clone()), peers::CALL).await?;
    let cluster = wish.invitation.cluster;
    let signers = wish.invitation.signers.clone();
    agent.change(|state| {
        state.enrol(Enrolment { cluster, name: wish.name.clone(), signers })?;
        // Keep the node's roster if this one is refused. A newer one may have been pushed since an earlier attempt.
        state.put_roster(roster).or_else(|error| state.roster().map(drop).ok_or(error))?;
        state.put_generation(generation, |_| Ok(()))
    })
}

impl Joiner {
    /// Makes one attempt to join. Returns `None` if nobody has asked this node to join.
    pub async fn attempt(&mut self, agent: &Agent) -> Option<Result<()>> {
        let wish = Wish::load(&agent.root.state(FILE)).transpose()?;
        Some(async { self.join(agent, &wish?).await }.await)
    }

    /// Removes the file that holds the token, which a node no longer needs once it has joined.
    pub fn finish(agent: &Agent) -> Result<()> {
        files::remove(&agent.root.state(FILE))
    }

    async fn join(&mut self, agent: &Agent, wish: &Wish) -> Result<()> {
        if let Some((at, reason)) = &self.denied
            && at.elapsed() < AFTER_DENIAL * self.denials.min(60)
        {
            bail!("{reason}");
        }
        let read = read_template(wish).await;
        let (client, signed, template) =
            read.with_context(|| format!("cannot use the ConfigMap {}/{}", wish.namespace, wish.config))?;
        ensure!(
            template.allow_join,
            "the pool {} does not allow joining; set its allowJoin, and run `kubestead apply`",
            template.pool
        );
        self.ask(agent, wish, &client, &template).await.map_err(explain)?;
        let mut outcome = Err(anyhow!("the template names no control plane"));
        for control_plane_node in &template.control_plane {
            outcome = be_welcomed(agent, wish, &signed, control_plane_node).await;
            if outcome.is_ok() {
                tracing::info!("joined the pool {} as {}", template.pool, wish.name);
                break;
            }
        }
        outcome
    }

    /// Submits the request to join, or checks the pending one. Succeeds once the request has been approved.
    async fn ask(&mut self, agent: &Agent, wish: &Wish, client: &Client, template: &Template) -> Result<()> {
        let known = match &self.request {
            Some(name) => client.get_as(&format!("{SIGNING_REQUESTS}/{name}")).await?,
            None => None,
        };
        let request: CertificateSigningRequest = match known {
            Some(request) => request,
            None => {
                let pem = SigningRequest::make(
                    &agent.identity(),
                    wish.name.as_str(),
                    template.pool.as_str(),
                    &[wish.address.to_string(), agent.identity().tunnel_key().to_name()],
                )?;
                let spec = json!({"signerName": JOIN_SIGNER, "request": BASE64_STANDARD.encode(pem), "usages": ["digital signature"]});
                let new = json!({"metadata": {"generateName": format!("join-{}-", wish.name)}, "spec": spec});
                read(&client.send(Method::POST, SIGNING_REQUESTS, JSON, &new).await?)
            }
        };
        self.request = Some(request.metadata.name);
        let verdict = request.status.conditions.first().context(
            "the request to join waits for the control plane, which takes none while `apply` runs, or while pods of an earlier node have this name",
        )?;
        if verdict.kind == "Approved" {
            return Ok(());
        }
        let reason = format!("the request to join was denied: {}", verdict.message());
        self.request = None;
        self.denied = Some((Instant::now(), reason.clone()));
        self.denials += 1;
        bail!(reason)
    }
}
