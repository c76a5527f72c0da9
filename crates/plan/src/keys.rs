//! How the secrets file stands to the keys that the cluster has, and who is still to take them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_protocol::{PodQuery, Report};
use kubestead_spec::Name;
use kubestead_spec::node::{Authority, NodeKeys, NodeSpec};
use kubestead_spec::roster::Member;
use serde_json::Value;

use crate::{Desired, Observed, Refusal};

/// How many phases the cluster is ahead of a file that holds all its keys. Any other file that the control plane's
/// keys have not come from is refused: applying it would bring back retired keys, or drop the only ones that work.
pub fn lag(desired: &Desired, observed: &Observed) -> Result<usize, Refusal> {
    let Some(secrets) = &desired.secrets else { return Ok(0) };
    let ours = |name: &Name| {
        observed
            .report(name)
            .and_then(|report| report.enrolment.as_ref())
            .is_some_and(|own| own.cluster == secrets.cluster_id)
    };
    let planes = observed.planes(&desired.cluster);
    let held: Vec<(&Name, &String)> = planes
        .iter()
        .filter(|name| ours(name))
        .filter_map(|name| Some((name, observed.spec(name)?.keys.as_ref()?.revision.as_ref()?)))
        .collect();
    let Some((node, _)) = held.iter().find(|(_, revision)| !secrets.knows(revision)) else { return Ok(0) };
    let mut phases =
        std::iter::successors(Some(secrets.clone()), |last| (!last.rotating().is_empty()).then(|| last.advanced()));
    phases.position(|later| held.iter().all(|(_, revision)| later.knows(revision))).ok_or_else(|| {
        Refusal::new(
            format!("secrets.sops.yaml is stale or was edited by hand: {node} has keys that it does not know"),
            "nothing was changed; get the current file from git, or run `kubestead secrets recover`",
        )
    })
}

/// The nodes that keep a rotation from its next phase, each with the reason. It holds only once a plan has no steps.
pub fn holdouts(secrets: &Secrets, observed: &Observed) -> Vec<(Name, String)> {
    let rotating = secrets.rotating();
    let concerned = |member: &Member| {
        !rotating.is_empty() && (member.is_control_plane() || rotating != [KeyKind::Encryption].into())
    };
    let (revision, signers, trust) =
        (secrets.revision(), secrets.trusted_signers().ok(), secrets.trust(Authority::Kubernetes));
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
            None => machine.doubt().or(Some("the machine is blank".into())),
        },
        None => Some("the machine does not exist".into()),
    };
    let members = observed.roster.iter().flat_map(|roster| &roster.members).filter(|(_, member)| concerned(member));
    members.filter_map(|(name, _)| Some((name.clone(), reason(name)?))).collect()
}

pub fn titles(kinds: &BTreeSet<KeyKind>) -> String {
    kinds.iter().map(|kind| kind.title()).collect::<Vec<_>>().join(", ")
}

/// Why the old keys stay, if a node keeps them.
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

/// What a node is asked about its pods before the next phase. None where that phase cannot hurt them.
pub fn pod_query(secrets: &Secrets) -> Result<Option<PodQuery>, Refusal> {
    let pairs = Some(secrets.pairs(Authority::Kubernetes))
        .filter(|_| secrets.phase(KeyKind::Authorities) == Some(Phase::Trust));
    let authorities = pairs.and_then(|pairs| Some((pairs.first()?.cert.clone(), pairs.last()?.cert.clone())));
    let waits = secrets.phase(KeyKind::ServiceAccount) == Some(Phase::Switch);
    let old_key_ids = if waits { secrets.token_key_ids()?.split_off(1) } else { Vec::new() };
    Ok((waits || authorities.is_some()).then_some(PodQuery { authorities, old_key_ids, refresh: false }))
}

/// What would restart a pod: its Deployment, StatefulSet or DaemonSet; or else the pod itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    /// As the API's paths have it.
    pub plural: &'static str,
    pub name: String,
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.plural.trim_end_matches('s'), self.namespace, self.name)
    }
}

/// Those with a running pod that has the cluster's CA, and that started before its namespace had the new one.
pub fn with_old_bundle(pods: &[Value], bundles: &[Value], new: Option<&str>) -> BTreeSet<Workload> {
    let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    let arrival = |bundle: &Value| {
        let writes = bundle["metadata"]["managedFields"]
            .as_array()
            .filter(|_| new.is_some_and(|new| has_authority(bundle, new)))?;
        Some((
            bundle["metadata"]["namespace"].to_string(),
            writes.iter().filter_map(|entry| time(&entry["time"])).max()?,
        ))
    };
    let arrivals: BTreeMap<String, Timestamp> = bundles.iter().filter_map(arrival).collect();
    let workload = |pod: &Value| {
        let (metadata, text) = (&pod["metadata"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let is_early = arrivals
            .get(&metadata["namespace"].to_string())
            .is_none_or(|arrival| time(&pod["status"]["startTime"]).is_none_or(|start| start <= *arrival));
        let runs = pod["status"]["phase"] == "Running" && metadata["deletionTimestamp"].is_null();
        let owner = metadata["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|owner| owner["controller"] == true)
            .unwrap_or(&Value::Null);
        let (name, hash) = (text(&owner["name"]), format!("-{}", text(&metadata["labels"]["pod-template-hash"])));
        let (plural, name) = match (owner["kind"].as_str(), name.strip_suffix(&hash)) {
            (Some("ReplicaSet"), Some(name)) => ("deployments", name.into()),
            (Some("StatefulSet"), _) => ("statefulsets", name),
            (Some("DaemonSet"), _) => ("daemonsets", name),
            _ => ("pods", text(&metadata["name"])),
        };
        (runs && is_early && pod["spec"]["volumes"].to_string().contains(BUNDLE)).then(|| Workload {
            namespace: text(&metadata["namespace"]),
            plural,
            name,
        })
    };
    pods.iter().filter_map(workload).collect()
}

/// The ConfigMap that each namespace has the CA in.
pub const BUNDLE: &str = "kube-root-ca.crt";

pub fn has_authority(bundle: &Value, pem: &str) -> bool {
    bundle["data"]["ca.crt"].as_str().is_some_and(|listed| listed.contains(pem.trim()))
}
