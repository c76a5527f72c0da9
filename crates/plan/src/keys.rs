//! Compares the secrets file with the keys that the cluster has, and finds the nodes that still lack the new keys.

use std::collections::BTreeSet;

use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_protocol::{PodQuery, Report};
use kubestead_spec::Name;
use kubestead_spec::node::{Authority, NodeKeys, NodeSpec};
use kubestead_spec::roster::Member;

use crate::{Desired, Observed, Refusal};

/// Returns by how many rotation phases the cluster is ahead of a secrets file that holds all its keys. Any other file
/// that the control plane's keys do not derive from is refused: applying it would bring back retired keys, or drop the
/// only ones that work.
pub fn lag(desired: &Desired, observed: &Observed) -> Result<usize, Refusal> {
    let Some(secrets) = &desired.secrets else { return Ok(0) };
    let ours = |name: &Name| {
        observed
            .report(name)
            .and_then(|report| report.enrolment.as_ref())
            .is_some_and(|own| own.cluster == secrets.cluster_id)
    };
    let control_plane_nodes = observed.control_plane_nodes(&desired.cluster);
    let revisions: Vec<(&Name, &String)> = control_plane_nodes
        .iter()
        .filter(|name| ours(name))
        .filter_map(|name| Some((name, observed.spec(name)?.keys.as_ref()?.revision.as_ref()?)))
        .collect();
    let Some((node, _)) = revisions.iter().find(|(_, revision)| !secrets.knows(revision)) else { return Ok(0) };
    let mut phases =
        std::iter::successors(Some(secrets.clone()), |last| (!last.rotating().is_empty()).then(|| last.advanced()));
    phases.position(|later| revisions.iter().all(|(_, revision)| later.knows(revision))).ok_or_else(|| {
        Refusal::new(
            format!("secrets.sops.yaml is stale or was edited by hand: {node} has keys that it does not know"),
            "nothing was changed; get the current file from git, or run `kubestead secrets recover`",
        )
    })
}

/// Returns the nodes that keep a rotation from its next phase, each with the reason. The result is valid only once a
/// plan has no steps.
pub fn holdouts(secrets: &Secrets, observed: &Observed) -> Vec<(Name, String)> {
    let rotating = secrets.rotating();
    let concerned = |member: &Member| {
        !rotating.is_empty() && (member.is_control_plane() || rotating != [KeyKind::Encryption].into())
    };
    let revision = secrets.revision();
    let signers = secrets.trusted_signers().ok();
    let trust = secrets.trust(Authority::Kubernetes);
    let has_them = |spec: &NodeSpec| {
        let fits = |keys: &NodeKeys| {
            Some(&keys.signers) == signers.as_ref() && keys.revision.as_ref().is_none_or(|own| *own == revision)
        };
        spec.keys.as_ref().is_some_and(fits) && spec.file(&Authority::Kubernetes.trust_path()) == Some(&trust)
    };
    let reason = |name: &Name| match observed.machines.get(name) {
        Some(machine) => match machine.report() {
            Some(Report { generation: Some(running), .. }) if has_them(&running.spec) => {
                (!running.confirmed).then(|| "it has not been healthy with the new ones".into())
            }
            Some(_) => Some("it has not got the new ones".into()),
            None => machine.why_unreachable().or(Some("the machine is blank".into())),
        },
        None => Some("the machine does not exist".into()),
    };
    let members = observed.roster.iter().flat_map(|roster| &roster.members).filter(|(_, member)| concerned(member));
    members.filter_map(|(name, _)| Some((name.clone(), reason(name)?))).collect()
}

pub fn titles(kinds: &BTreeSet<KeyKind>) -> String {
    kinds.iter().map(|kind| kind.title()).collect::<Vec<_>>().join(", ")
}

/// Returns a message that says why the old keys stay, if any node holds up the rotation.
pub fn held_up(secrets: &Secrets, observed: &Observed) -> Option<String> {
    let nodes: Vec<String> =
        holdouts(secrets, observed).iter().map(|(name, reason)| format!("{name} ({reason})")).collect();
    (!nodes.is_empty()).then(|| {
        format!(
            "the old keys stay ({}), since the rotation waits for {}",
            titles(&secrets.rotating()),
            nodes.join(", ")
        )
    })
}

/// Returns what to ask each node about its pods before the next phase, or `None` if that phase cannot break pods.
pub fn pod_query(secrets: &Secrets) -> Result<Option<PodQuery>, Refusal> {
    let is_trust_phase = secrets.phase(KeyKind::Authorities) == Some(Phase::Trust);
    let pairs = if is_trust_phase { Some(secrets.pairs(Authority::Kubernetes)) } else { None };
    let authorities = pairs.and_then(|pairs| Some((pairs.first()?.cert.clone(), pairs.last()?.cert.clone())));
    let waits = secrets.phase(KeyKind::ServiceAccount) == Some(Phase::Switch);
    let old_key_ids = if waits { secrets.token_key_ids()?.split_off(1) } else { Vec::new() };
    Ok((waits || authorities.is_some()).then_some(PodQuery { authorities, old_key_ids, refresh: false }))
}
