//! The issuers and audiences of service-account tokens that an API server accepts.
//!
//! Running pods hold tokens from before an edit, so each API server accepts every value that any of them accepts now.
//! The running specs are the only record of those values. A former value is dropped when the key that signed its tokens
//! is retired.

use std::collections::BTreeSet;

use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::layout::PKI;
use kubestead_spec::node::{Component, FlagValue, Flags, NodeSpec};

use crate::{Observed, Refusal};

pub(crate) const ISSUER: &str = "service-account-issuer";
pub(crate) const AUDIENCES: &str = "api-audiences";

/// What one API server accepts.
struct Accepted {
    /// The first issuer is the one that new tokens get.
    issuers: Vec<String>,
    audiences: Vec<String>,
}

impl Accepted {
    fn by(flags: &Flags) -> Option<Self> {
        let issuers = flags.get(ISSUER)?.values().to_vec();
        let audiences = listed_audiences(flags).unwrap_or_else(|| issuers.clone());
        Some(Self { issuers, audiences })
    }

    fn by_server(spec: &NodeSpec) -> Option<Self> {
        Self::by(&spec.components.api_server.as_ref()?.flags)
    }

    fn by_file(cluster: &Cluster, node: &NodeDecl<'_>) -> Option<Self> {
        let mut flags = cluster.tuning(node, Component::ApiServer).flags;
        flags.entry(ISSUER.into()).or_insert_with(|| cluster.spec.network.domain.default_issuer().into());
        Self::by(&flags)
    }

    /// Returns whether `other` accepts the tokens that this server issues, without relying on any former value.
    fn issues_for(&self, other: &Self) -> bool {
        self.issuers[0] == other.issuers[0] && self.audiences.iter().any(|audience| other.audiences.contains(audience))
    }
}

/// Returns the audiences in `--api-audiences`, or `None` if it lists none. An API server then uses its issuers as its
/// audiences.
fn listed_audiences(flags: &Flags) -> Option<Vec<String>> {
    let joined = flags.get(AUDIENCES)?.joined();
    let audiences: Vec<String> = joined.split(',').filter(|item| !item.is_empty()).map(String::from).collect();
    if audiences.is_empty() { None } else { Some(audiences) }
}

/// Whether a running API server still trusts a service-account key that the new spec has dropped.
fn trusts_retired_key(server: &NodeSpec, new: &NodeSpec) -> bool {
    let path = format!("{PKI}/sa.pub");
    let trusted = new.file(&path).unwrap_or_default();
    let mut keys = server.file(&path).unwrap_or_default().split("-----END PUBLIC KEY-----");
    keys.any(|key| !trusted.contains(key.trim()))
}

/// Appends the former values that a list lacks, in an order that does not depend on who reported them.
fn with_former<'a>(mut list: Vec<String>, former: impl Iterator<Item = &'a String>) -> Vec<String> {
    let missing: BTreeSet<String> = former.filter(|value| !list.contains(value)).cloned().collect();
    list.extend(missing);
    list
}

/// Adds the former issuers and audiences to the flags of a new spec's API server. `servers` are the specs that run now,
/// including this node's own.
pub(super) fn keep_accepted(spec: &mut NodeSpec, servers: &[&NodeSpec], secrets: &Secrets) -> Result<(), Refusal> {
    let Some(wanted) = Accepted::by_server(spec) else { return Ok(()) };
    let running: Vec<(&NodeSpec, Accepted)> =
        servers.iter().filter_map(|server| Some((*server, Accepted::by_server(server)?))).collect();
    let is_new = !running.is_empty() && !running.iter().any(|(_, accepted)| accepted.issues_for(&wanted));
    if is_new && secrets.phase(KeyKind::ServiceAccount) == Some(Phase::Switch) {
        return Err(Refusal::new(
            format!("--{ISSUER} and --{AUDIENCES} cannot change while the service-account key is being replaced"),
            "put them back, run `kubestead apply` to finish the rotation, and change them afterwards",
        )
        .at("spec.controlPlane.apiServer.flags"));
    }
    let mut sources = Vec::new();
    for (server, accepted) in &running {
        if !(trusts_retired_key(server, spec) && accepted.issues_for(&wanted)) {
            sources.push(accepted);
        }
    }
    let mut issuers = with_former(wanted.issuers.clone(), sources.iter().flat_map(|source| &source.issuers));

    // A pod may call any API server, so none issues tokens that another would refuse.
    let refuses_wanted = |(server, accepted): &&(&NodeSpec, Accepted)| {
        server.name != spec.name && !accepted.issuers.contains(&wanted.issuers[0])
    };
    if let Some(other) = running.iter().find(refuses_wanted) {
        let (_, model) = running.iter().find(|(server, _)| server.name == spec.name).unwrap_or(other);
        issuers.retain(|issuer| *issuer != model.issuers[0]);
        issuers.insert(0, model.issuers[0].clone());
    }

    let Some(api_server) = &mut spec.components.api_server else { return Ok(()) };
    let own_audiences = listed_audiences(&api_server.flags).unwrap_or_else(|| issuers.clone());
    let audiences = with_former(own_audiences.clone(), sources.iter().flat_map(|source| &source.audiences));
    if audiences != own_audiences {
        api_server.flags.insert(AUDIENCES.into(), audiences.join(",").into());
    }
    api_server.flags.extend(FlagValue::from_values(issuers).map(|issuers| (ISSUER.into(), issuers)));
    Ok(())
}

/// Returns whether a new control-plane node must begin with a former issuer, because a running API server does not
/// accept the wanted issuer yet.
pub(crate) fn starts_with_former_issuer(cluster: &Cluster, node: &NodeDecl<'_>, servers: &[&NodeSpec]) -> bool {
    let Some(wanted) = Accepted::by_file(cluster, node) else { return false };
    let mut running = servers.iter().filter_map(|server| Accepted::by_server(server));
    running.any(|accepted| !accepted.issuers.contains(&wanted.issuers[0]))
}

/// Returns a note that names the issuers and audiences which the API servers accept beyond the cluster file's, and says
/// how to drop them.
pub(crate) fn note_on_former_values(cluster: &Cluster, observed: &Observed) -> Option<String> {
    let mut wanted_issuers = BTreeSet::new();
    let mut wanted_audiences = BTreeSet::new();
    for name in cluster.control_plane_nodes() {
        let wanted = Accepted::by_file(cluster, &NodeDecl { name, pool: None, host: None })?;
        wanted_issuers.extend(wanted.issuers);
        wanted_audiences.extend(wanted.audiences);
    }
    let mut former = BTreeSet::new();
    for accepted in observed.specs().filter_map(Accepted::by_server) {
        former.extend(accepted.issuers.into_iter().filter(|issuer| !wanted_issuers.contains(issuer)));
        former.extend(accepted.audiences.into_iter().filter(|audience| !wanted_audiences.contains(audience)));
    }
    if former.is_empty() {
        return None;
    }
    Some(format!(
        "Tokens with the former issuer or audience {} stay accepted, until `kubestead rotate service-account`.",
        Vec::from_iter(former).join(" or ")
    ))
}
