//! Who may ask what, and the answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kubestead_protocol::{MAX_PIECE, Request, Response};
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::{Generation, Leaf};
use kubestead_spec::{Name, PublicKey};
use tokio::task::spawn_blocking;

use super::Caller;
use super::lease::Grip;
use crate::Agent;
use crate::pass::{binaries, leaves};

pub(super) fn authorise(agent: &Agent, caller: &Caller, request: &Request, grip: Option<&Grip>) -> Result<()> {
    if let Caller::Peer(identity) = caller {
        let roster = agent.state().roster().context("this node has no roster yet")?;
        let (name, member) = roster.by_identity(identity).context("the caller is not in the roster")?;
        let allowed = match request {
            Request::Sign(_) | Request::GetArtifact { .. } | Request::GetRoster => true,
            Request::Enrol(_) => false,
            _ => member.is_control_plane(),
        };
        ensure!(allowed, "{name} may not ask for this");
    }
    let writes = matches!(request, Request::PutRoster(_) | Request::Found(_) | Request::PutGeneration(_));
    match agent.lease.rival(grip) {
        Some(holder) if writes => bail!("the lease is held by {holder}"),
        _ => Ok(()),
    }
}

pub(super) async fn answer(
    agent: &Arc<Agent>,
    caller: &Caller,
    request: Request,
    body: Vec<u8>,
    grip: &mut Option<Grip>,
) -> Result<(Response, Vec<u8>)> {
    let store = agent.root.store();
    let done = |result: Result<()>| result.map(|()| Response::Done);
    let response = match request {
        Request::Report { since } => Response::Report(Box::new(agent.report(since).await)),
        Request::Enrol(enrolment) => done(agent.change(|state| state.enrol(enrolment)))?,
        Request::GetRoster => Response::Roster(agent.state().signed_roster()),
        Request::PutRoster(signed) => done(agent.change(|state| state.put_roster(signed)))?,
        Request::Found(signed) => done(agent.change(|state| state.found(signed)))?,
        Request::PutGeneration(signed) => {
            done(agent.change(|state| state.put_generation(signed, |new| can_run(agent, new))))?
        }
        Request::Stage(wanted) => Response::Missing(stage(agent, wanted).await?),
        Request::PutArtifact { name, artifact, offset } => {
            done(spawn_blocking(move || store.receive(&name, &artifact, offset, &body)).await?)?
        }
        Request::GetArtifact { name, artifact, offset } => {
            let piece = spawn_blocking(move || store.piece(&name, &artifact, offset, MAX_PIECE)).await??;
            return Ok((Response::Done, piece));
        }
        Request::Lease(holder) => match agent.lease.take(holder) {
            Ok(taken) => {
                *grip = Some(taken);
                Response::Done
            }
            Err(other) => Response::Held(other.as_ref().clone()),
        },
        Request::Sign(keys) => Response::Certificates(sign(agent, caller, &keys)?),
        Request::Relay(_) => bail!("a relay cannot be answered"),
    };
    Ok((response, Vec::new()))
}

/// Refuses, before anything stops, a generation that could not even be started.
fn can_run(agent: &Agent, generation: &Generation) -> Result<()> {
    kubestead_render::render(&generation.spec, &agent.outcome.borrow().facts)?;
    let store = agent.root.store();
    match generation.spec.binaries.iter().find(|(name, binary)| !store.has(name, &binary.file)) {
        Some((name, _)) => bail!("the binary {name} has not been staged"),
        None => Ok(()),
    }
}

async fn stage(agent: &Agent, wanted: BTreeMap<Name, Artifact>) -> Result<BTreeMap<Name, u64>> {
    let missing = binaries::missing(&agent.root, wanted).await?;
    Ok(missing.into_iter().map(|(name, artifact)| (name, agent.root.store().received(&artifact))).collect())
}

fn sign(agent: &Agent, caller: &Caller, keys: &BTreeMap<Leaf, PublicKey>) -> Result<BTreeMap<Leaf, String>> {
    let Caller::Peer(identity) = caller else { bail!("only a node can ask for its certificates") };
    let (roster, generation) = {
        let state = agent.state();
        state.roster().zip(state.generations.current()).context("this node is not configured yet")?
    };
    let (name, member) = roster.by_identity(identity).context("the caller is not in the roster")?;
    let sign = |(leaf, key): (&Leaf, &PublicKey)| {
        ensure!(Leaf::EVERY_NODE.contains(leaf), "{name} may not have the certificate {}", leaf.name());
        let profile = kubestead_pki::Profile::of(*leaf, name, member.address, &[]);
        Ok((*leaf, leaves::issue(&generation.spec, *leaf, &profile, key)?))
    };
    keys.iter().map(sign).collect()
}
