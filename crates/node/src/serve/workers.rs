//! What a control-plane agent signs for a worker. The roster says who the caller is.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kubestead_pki::{Profile, Signed};
use kubestead_protocol::Response;
use kubestead_spec::node::{Generation, Leaf};
use kubestead_spec::pool::{Template, withheld_path};
use kubestead_spec::roster::Member;
use kubestead_spec::{Interval, Name, PublicKey};

use super::Caller;
use crate::{Agent, signing};

/// Returns the caller's name and its entry in the roster, and this node's own generation.
fn parties(agent: &Agent, caller: &Caller) -> Result<(Name, Member, Arc<Generation>)> {
    let Caller::Peer(identity) = caller else { bail!("only a node can ask for this") };
    let (roster, generation) = agent.roster().zip(agent.generation()).context("this node is not configured yet")?;
    let (name, member) = roster.by_identity(identity).context("the caller is not in the roster")?;
    Ok((name.clone(), member.clone(), generation))
}

pub(super) fn sign(
    agent: &Agent,
    caller: &Caller,
    keys: &BTreeMap<Leaf, PublicKey>,
    limit: Option<Interval>,
) -> Result<BTreeMap<Leaf, String>> {
    let (name, member, generation) = parties(agent, caller)?;
    let sign = |(leaf, key): (&Leaf, &PublicKey)| {
        ensure!(Leaf::EVERY_NODE.contains(leaf), "{name} may not have the certificate {}", leaf.name());
        Ok((
            *leaf,
            signing::issue(&generation.spec, *leaf, &Profile::of(*leaf, &name, member.address, &[]), key, limit)?,
        ))
    };
    keys.iter().map(sign).collect()
}

pub(super) fn welcome(agent: &Agent, caller: &Caller, template: &Signed) -> Result<Response> {
    let (name, member, own) = parties(agent, caller)?;
    let state = agent.state();
    let (enrolment, roster) =
        state.enrolment().zip(state.signed_roster()).context("this node is not configured yet")?;
    let template: Template = template.open(enrolment.cluster, &enrolment.signers)?;
    ensure!(member.pool.as_ref() == Some(&template.pool), "{name} is not of the pool {}", template.pool);
    let withheld = own.spec.file(&withheld_path(&template.pool)).map(serde_json::from_str).transpose();
    // serde's error is dropped, because its message could quote a secret.
    let withheld = withheld.ok().context("the pool's commands and logins cannot be read")?.unwrap_or_default();
    Ok(Response::Welcome { roster, generation: state.sign(&template.first_generation(&name, &member, withheld))? })
}
