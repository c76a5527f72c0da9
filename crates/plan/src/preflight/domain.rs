//! Keeps `network.domain` immutable. The running specs are the record of the domain that a cluster has.

use kubestead_spec::cluster::Domain;
use kubestead_spec::node::NodeSpec;

use crate::{Desired, Observed, Refusal};

/// Returns the domain that a node's API certificate or its CoreDNS serves.
fn served_domain(spec: &NodeSpec) -> Option<&str> {
    let names = spec.certificates.iter().flat_map(|certificates| &certificates.api_names);
    // Kubestead's own names come before those of `api.names`, so the first match is the cluster's domain.
    let certified = names.into_iter().find_map(|name| name.strip_prefix(Domain::API_PREFIX));
    certified.or(spec.components.coredns.as_ref().map(|dns| dns.domain.as_str()))
}

/// Returns the domain that a node's kubelet gives to pods.
fn domain_of_pods(spec: &NodeSpec) -> Option<&str> {
    let kubelet = &spec.components.kubelet.as_ref()?.process;
    kubelet.flags.get("cluster-domain").map(|flag| flag.last()).or(kubelet.config["clusterDomain"].as_str())
}

pub(super) fn check(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let wanted = desired.cluster.spec.network.domain.as_str();
    let served: Vec<&str> = observed.specs().filter_map(served_domain).collect();
    let of_pods: Vec<&str> = observed.specs().filter_map(domain_of_pods).collect();
    // If every kubelet was given a domain by hand, the pods already use that domain, so the file may adopt it.
    if served.contains(&wanted) || of_pods.iter().all(|domain| *domain == wanted) {
        return Ok(());
    }
    let old = served.first().or(of_pods.first()).copied().unwrap_or_default();
    let cause = format!("network.domain is immutable: the cluster has {old}");
    Err(Refusal::new(cause, format!("put {old} back, or make a new cluster")).at("spec.network.domain"))
}
