//! One connection to a simulated machine's agent.
//!
//! A request that needs only the node's disk goes on to the real agent. One that needs its programs is answered by the
//! model, once the real agent has said that the lease allows it. Any other is refused, so the real agent never reaches
//! for this machine's systemd or network.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_node::{Agent, Caller, simulation};
use kubestead_pki::{Key, Signed};
use kubestead_protocol::{BackupCall, Channel, Error, EtcdCall, Holder, Request, Response, RestoreCall};
use kubestead_spec::roster::Founding;
use kubestead_spec::{ClusterId, Digest, Locked, Name};
use tokio::io::{DuplexStream, duplex};

use crate::api::SECRETS;
use crate::backups;
use crate::model::{Model, SharedModel};
use crate::wire::{BUFFER, Gate};

/// The real agent answers every request that it is given well within this time.
const DEADLINE: Duration = Duration::from_secs(600);

struct Session {
    model: SharedModel,
    node: Name,
    agent: Arc<Agent>,
    /// The connection to the real agent. The caller's vote is tied to it, and it ends with the caller's.
    real: Channel,
    /// The control plane stays down for as long as this is held.
    step_down: Option<Arc<()>>,
}

/// Serves one connection to a node's agent until it ends. Nothing is answered while the gate is closed.
pub(crate) async fn serve(
    model: SharedModel,
    node: Name,
    agent: Arc<Agent>,
    gate: Gate,
    stream: DuplexStream,
) -> Result<()> {
    let (ours, theirs) = duplex(BUFFER);
    let real_session = kubestead_node::session(agent.clone(), theirs, Caller::Root);
    let converse = async {
        gate.pass().await;
        let mut session = Session { model, node, agent, real: Channel::open(ours).await?, step_down: None };
        let mut channel = Channel::open(stream).await?;
        loop {
            let (request, body) = channel.receive::<Request>().await?;
            gate.pass().await;
            let answer = session.answer(&request, &body).await;
            let (response, body) = answer.unwrap_or_else(|error| (Response::Refused(format!("{error:#}")), Vec::new()));
            session.record(&request, &response);
            channel.send(&response, &body).await?;
        }
    };
    tokio::join!(converse, real_session).0
}

/// Returns whether the real agent answers a request with nothing but its own folder. To take a founding record or to
/// stop for a restore, it stops only the units whose files are in that folder, and the model writes none.
fn needs_only_the_disk(request: &Request) -> bool {
    matches!(
        request,
        Request::Enrol(_)
            | Request::Lease(_)
            | Request::GetRoster
            | Request::PutRoster(_)
            | Request::Found(_)
            | Request::PutGeneration(_)
            | Request::Stage(_)
            | Request::PutArtifact { .. }
            | Request::GetApplied
            | Request::PutApplied(_)
            | Request::GetSecrets
            | Request::Backup(BackupCall::List | BackupCall::Read { .. } | BackupCall::Put { .. })
            | Request::Restore(RestoreCall::Put { .. } | RestoreCall::Stop { .. })
            | Request::Restore(RestoreCall::Start | RestoreCall::Settle)
    )
}

/// Returns a few words for a request that changes a node, or `None` for one that does not.
fn describe_write(request: &Request) -> Option<&'static str> {
    Some(match request {
        Request::Enrol(_) => "enrolment",
        Request::PutRoster(_) => "roster",
        Request::Found(_) => "founding record",
        Request::PutGeneration(_) => "generation",
        Request::PutArtifact { .. } => "binary",
        Request::PutApplied(_) => "record of what is applied",
        Request::Etcd(EtcdCall::AddLearner(_)) => "new learner",
        Request::Etcd(EtcdCall::Promote(_)) => "promotion",
        Request::Etcd(EtcdCall::Remove(_)) => "removal of a member",
        Request::Backup(BackupCall::Create { .. } | BackupCall::Salvage) => "backup",
        Request::Backup(BackupCall::Put { .. }) => "copy of a backup",
        Request::Restore(RestoreCall::Put { .. }) => "snapshot",
        Request::Restore(RestoreCall::Prepare { .. }) => "restored data",
        Request::Restore(RestoreCall::Stop { .. }) => "stop for a restore",
        Request::Restore(RestoreCall::Start) => "start after a restore",
        Request::Restore(RestoreCall::Settle) => "end of a restore",
        Request::StepDown => "step down",
        Request::Reboot { .. } => "reboot",
        _ => return None,
    })
}

impl Session {
    async fn answer(&mut self, request: &Request, body: &[u8]) -> Result<(Response, Vec<u8>)> {
        if needs_only_the_disk(request) {
            let answer = self.real.call(request, body, DEADLINE).await?;
            if matches!((request, &answer.0), (Request::Found(_), Response::Done)) {
                self.step_down = None;
            }
            return Ok(answer);
        }
        if request.needs_lease()
            && let Some(rival) = self.rival().await?
        {
            return Ok((Response::Held(rival), Vec::new()));
        }
        let response = match request {
            Request::Report { since } => Response::Report(simulation::report(&self.agent, *since).await.into()),
            _ => self.answer_from_model(request)?,
        };
        Ok((response, Vec::new()))
    }

    /// Returns the run for whose sake the real agent refuses this connection's writes, if there is one. It finds out by
    /// sending a roster that no agent takes.
    async fn rival(&mut self) -> Result<Option<Holder>> {
        let nothing = Founding { token: String::new(), members: Default::default(), existing: false };
        let void = Request::PutRoster(Signed::new(&nothing, ClusterId(Default::default()), &Key::generate()?)?);
        match self.real.call(&void, &[], DEADLINE).await {
            Ok((Response::Held(rival), _)) => Ok(Some(rival)),
            Err(Error::Refused(_)) => Ok(None),
            other => bail!("the agent has answered a void roster with {other:?}"),
        }
    }

    fn answer_from_model(&mut self, request: &Request) -> Result<Response> {
        let model = &mut *self.model.locked();
        match request {
            Request::Etcd(call) => {
                let member = model.machine(&self.node)?.member.clone().context("etcd does not run here")?;
                let members = model.etcds.get_mut(&member.cluster).unwrap().answer(member.id, call)?;
                model.check_invariants();
                Ok(Response::Members(members))
            }
            Request::StepDown => {
                let hold = self.step_down.insert(Arc::default());
                model.machine(&self.node)?.step_down = Arc::downgrade(hold);
                Ok(Response::Done)
            }
            Request::Reboot { boot } => {
                // A container stops when it reboots, and the run has to start it again.
                if *boot == simulation::boot(&self.agent) {
                    model.machine(&self.node)?.switch_off();
                }
                Ok(Response::Done)
            }
            Request::Backup(BackupCall::Create { reason, recipients, .. }) => {
                backups::create(model, &self.node, reason, recipients.clone()).map(Response::Made)
            }
            Request::Backup(BackupCall::Salvage) => backups::salvage(model, &self.node).map(Response::Made),
            Request::Restore(RestoreCall::Prepare { snapshot, founding, bump, .. }) => {
                backups::prepare_member(model, &self.node, snapshot, founding, *bump).map(|()| Response::Done)
            }
            Request::CountSecrets => count_secrets(model),
            // The model's pods have no tokens and no bundles of authorities.
            Request::Pods(_) => Ok(Response::Pods(Vec::new())),
            _ => bail!("a simulated machine cannot do that"),
        }
    }

    fn record(&self, request: &Request, response: &Response) {
        let is_done = !matches!(response, Response::Refused(_) | Response::Held(_));
        if let Some(write) = describe_write(request).filter(|_| is_done) {
            // The hash tells the writes of a run's phases apart. A generation's number would not do, since a repeated
            // restore sends the same spec under a new one.
            let spec = self.agent.generation().map(|generation| generation.spec.redacted());
            let hash = Digest::of(&serde_json::to_vec(&spec).unwrap()).to_string();
            self.model.locked().journal.record_write(format!("{} with spec {}: {write}", self.node, &hash[..8]));
        }
    }
}

fn count_secrets(model: &Model) -> Result<Response> {
    let mut counts = std::collections::BTreeMap::new();
    let secrets = model.live_etcd().context("etcd does not answer")?.store.entries(SECRETS);
    for key in secrets.filter_map(|secret| secret.encrypted_with.clone()) {
        *counts.entry(key).or_default() += 1;
    }
    Ok(Response::Counts(counts))
}
