//! The metrics of what ends with time: certificates, CAs and the versions that the node runs.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kubestead_pki::Certificate;
use kubestead_protocol::Status;
use kubestead_spec::layout;
use kubestead_spec::node::{Authority, Component, Leaf, NodeSpec};

use super::Metrics;
use super::text::seconds;
use crate::Root;

/// Returns whether a certificate should have been renewed by now, whatever its lifetime. It is `None` if the
/// certificate cannot be read.
fn is_overdue(root: &Root, leaf: Leaf, now: Timestamp) -> Option<bool> {
    let certificate = Certificate::parse(&root.read(&leaf.cert_path()).ok()?).ok()?;
    Some(if leaf.is_kubelets() { certificate.is_overdue(now) } else { now > certificate.renew_at() })
}

/// Returns when the first certificate in one of the spec's files ends. In a file of CAs, that is the one that signs.
fn end_of(spec: &NodeSpec, path: &str) -> Option<u64> {
    Some(seconds(Certificate::parse(spec.file(path)?).ok()?.not_after))
}

pub(super) fn add_certificates(metrics: &mut Metrics, root: &Root, spec: &NodeSpec, status: &Status, now: Timestamp) {
    let ends = status.certificates.iter().map(|leaf| ([leaf.name.as_str()], seconds(leaf.not_after)));
    metrics.labelled("certificate_expiry_timestamp_seconds", "When a certificate ends.", ["certificate"], ends);

    let leaves = spec.certificates.iter().flat_map(|certificates| &certificates.leaves);
    let overdue = leaves.filter_map(|leaf| Some(([leaf.name()], u64::from(is_overdue(root, *leaf, now)?))));
    metrics.labelled("certificate_overdue", "Whether a certificate's renewal is late.", ["certificate"], overdue);

    let authorities = Authority::ALL.into_iter().filter_map(|ca| Some(([ca.name()], end_of(spec, &ca.trust_path())?)));
    metrics.labelled("ca_expiry_timestamp_seconds", "When a CA that signs ends.", ["ca"], authorities);

    let own = end_of(spec, layout::OWN_CERTIFICATE);
    metrics.optional("api_certificate_expiry_timestamp_seconds", "When the certificate in api.certificate ends.", own);
}

pub(super) fn add_versions(metrics: &mut Metrics, spec: &NodeSpec, status: &Status) {
    let mut components: BTreeSet<Component> = status.components.iter().map(|unit| unit.name).collect();
    components.insert(Component::Agent);
    let versions = components.into_iter().filter_map(|component| {
        // conda's versions end in `=build`.
        let version = spec.binary(component.binary())?.version.split('=').next()?;
        Some(([component.name(), version], 1))
    });
    metrics.labelled("version_info", "The version of a component.", ["component", "version"], versions);

    // The kubelet is never newer than the control plane beside it, so its minor is the first on the node to end.
    let minor = format!("1.{}", spec.kubernetes.minor);
    let end = spec.kubernetes.end_of_life().map(|end| ([minor], seconds(end)));
    metrics.labelled("end_of_life_timestamp_seconds", "When upstream's patches for a minor end.", ["minor"], end);
}
