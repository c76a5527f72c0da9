//! Decides which certificate signing requests to approve: a kubelet's request for its own certificates, and a machine's
//! request to join a pool.
//!
//! Each error is the reason to deny a request, and is written for the requester to read.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use base64::prelude::*;
use jiff::Timestamp;
use kubestead_k8s::{CertificateSigningRequest, Condition};
use kubestead_pki::{NODE_GROUP, NODE_USER, SigningRequest};
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, Listed};
use kubestead_spec::pool::{JOIN_SIGNER, token_group};
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::tunnel::TunnelKey;

use crate::encryption;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    KubeletClient,
    KubeletServing,
    Join,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::KubeletClient, Self::KubeletServing, Self::Join];

    pub fn signer(self) -> &'static str {
        match self {
            Self::KubeletClient => "kubernetes.io/kube-apiserver-client-kubelet",
            Self::KubeletServing => "kubernetes.io/kubelet-serving",
            Self::Join => JOIN_SIGNER,
        }
    }

    /// Returns the kind of a pending request, or `None` if it is for another signer or has already been decided.
    pub fn pending(request: &CertificateSigningRequest) -> Option<Self> {
        let is_verdict = |condition: &Condition| ["Approved", "Denied", "Failed"].contains(&condition.kind.as_str());
        if request.status.conditions.iter().any(is_verdict) {
            return None;
        }
        Self::ALL.into_iter().find(|kind| request.spec.signer_name == kind.signer())
    }
}

macro_rules! require {
    ($holds:expr, $($reason:tt)+) => {
        if !$holds {
            return Err(format!($($reason)+));
        }
    };
}

fn words(list: &[String]) -> BTreeSet<&str> {
    list.iter().map(String::as_str).collect()
}

fn content(request: &CertificateSigningRequest) -> Result<SigningRequest, String> {
    let pem = BASE64_STANDARD.decode(&request.spec.request).unwrap_or_default();
    SigningRequest::parse(&pem).map_err(|error| error.to_string())
}

pub fn kubelet(request: &CertificateSigningRequest, kind: Kind, roster: &Roster, now: Timestamp) -> Result<(), String> {
    let spec = &request.spec;
    let asked = content(request)?;
    let requester = spec.username.as_str();
    let is_in_node_group = words(&spec.groups).contains(NODE_GROUP);
    let name = if is_in_node_group { requester.strip_prefix(NODE_USER) } else { None };
    let name: Name = name.and_then(|name| name.parse().ok()).ok_or(format!("{requester} is not a node"))?;
    require!(asked.user == requester, "{requester} may not have a certificate for {}", asked.user);
    let member = roster.members.get(&name).ok_or(format!("{name} does not belong to the cluster"))?;
    // Kubernetes identifies a node by its name alone, so the requester may be the member or a revoked node that had the
    // same name.
    if let Some(until) = roster.contested(&name, now) {
        return Err(format!(
            "a revoked node may pass for {name} until {until}; meanwhile its agent renews by its identity"
        ));
    }
    require!(asked.groups == [NODE_GROUP], "its only group must be {NODE_GROUP}");

    let serving = kind == Kind::KubeletServing;
    let mut usages = words(&spec.usages);
    let purpose = if serving { "server auth" } else { "client auth" };
    // A kubelet adds this usage for an RSA key.
    usages.remove("key encipherment");
    require!(usages == ["digital signature", purpose].into(), "its usages must be digital signature and {purpose}");

    let names = asked.names.iter().filter(|other| !serving || *other != name.as_str()).cloned();
    let addresses =
        asked.addresses.iter().filter(|other| !serving || **other != member.address).map(Ipv4Addr::to_string);
    let foreign = names.chain(addresses).collect::<Vec<_>>().join(", ");
    require!(foreign.is_empty(), "this certificate of {name} may not name {foreign}");
    require!(!serving || asked.names.len() + asked.addresses.len() > 0, "it names nothing to serve");
    Ok(())
}

/// A machine whose token lets it join a pool. Its agent has not yet been seen at the address that it claims.
#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub name: Name,
    /// The machine's entry for the roster. Its pod range is chosen only when the machine is admitted.
    pub member: Member,
}

/// Checks a request to join, and returns the machine that it describes. The request is signed by the machine's
/// identity. It holds the machine's name, its pool as the group, its address and its WireGuard key.
pub fn candidate(request: &CertificateSigningRequest, cluster: &Cluster) -> Result<Candidate, String> {
    let asked = content(request)?;
    let key = asked.names.first().and_then(|name| TunnelKey::from_name(name));
    let has_other_names = asked.names.len() > usize::from(key.is_some());
    let ([pool], [address], false) = (asked.groups.as_slice(), asked.addresses.as_slice(), has_other_names) else {
        return Err("it must name one pool and one address".into());
    };
    let parse = |text: &str| text.parse::<Name>().map_err(|invalid| invalid.cause);
    let name = parse(&asked.user)?;
    let pool = parse(pool)?;
    let address = *address;
    require!(words(&request.spec.groups).contains(token_group(&pool).as_str()), "the token is not for the pool {pool}");
    let entry = cluster.listed().find(|host| *host.name == name || host.address == address);
    if let Some(host) = entry.filter(|host| *host != Listed { name: &name, address, pool: Some(&pool) }) {
        let group = host.pool.map_or("the control plane".into(), |pool| format!("the pool {pool}"));
        return Err(format!("the file has {} at {}, in {group}", host.name, host.address));
    }
    require!(
        entry.is_some() || cluster.pool(&pool).is_some_and(|pool| pool.allow_join),
        "the pool {pool} does not allow joining{}",
        if cluster.is_pulled() {
            ", and the file that the control plane has applied does not list this host"
        } else {
            ""
        }
    );

    // A node gets a serving certificate for its name and its address. That certificate must not be valid for the API.
    let network = &cluster.spec.network;
    let api = cluster.spec.api.all_names();
    let reserved = ["kubernetes", "localhost", "kube-controller-manager", "kube-scheduler"].contains(&name.as_str());
    let listed = cluster.nodes().iter().any(|node| node.name == name);
    // A name with dots could be `kubernetes.default`.
    require!(name.is_label(), "{name} is not a valid name for a node that joins; choose one without dots with --name");
    require!(
        !reserved && !listed && !api.contains(&name.to_string()),
        "the name {name} is taken; choose another with --name"
    );
    let special = address.is_loopback()
        || address.is_link_local()
        || address.is_multicast()
        || address.is_broadcast()
        || address.octets()[0] == 0;
    let ours = network.pod_cidr.contains(address)
        || network.service_cidr.contains(address)
        || api.contains(&address.to_string());
    let outside = network.node_cidr.is_some_and(|range| !range.contains(address));
    require!(!special && !ours && !outside, "a node cannot have the address {address}; choose another with --address");
    let tunnel = encryption::first_tunnel(cluster, key);
    let member = Member { joined: true, tunnel, ..Member::new(Some(pool), address, network.pod_cidr, asked.key) };
    Ok(Candidate { name, member })
}

impl Candidate {
    /// Adds the candidate to a roster, unless it is already there. If a node that joined earlier is listed with the
    /// address at which the candidate has been seen, that node is revoked.
    pub fn admit(&self, roster: &mut Roster, cluster: &Cluster, now: Timestamp) -> Result<(), String> {
        let name = &self.name;
        let new = &self.member;
        require!(roster.revocation(&new.identity).is_none(), "this machine's identity has been revoked");
        require!(roster.barred(name, now).is_none(), "the node {name} has been revoked, and its name is not free");
        if let Some((known, member)) = roster.by_identity(&new.identity) {
            let same = known == name && (&member.pool, member.address) == (&new.pool, new.address);
            require!(same, "this machine is the node {known} already; was its image taken after it had joined?");
            return Ok(());
        }
        if let Some(former) =
            roster.revoked.iter().find(|former| former.address == Some(new.address) && former.is_barred(now))
        {
            return Err(format!("{} is the address of {}, which has been revoked", new.address, former.name));
        }
        if let Some((holder, member)) = roster.members.clone().iter().find(|(_, member)| member.address == new.address)
        {
            require!(member.joined, "{holder} has the address {}", new.address);
            roster.revoke(holder, now, cluster.spec.pki.leaf_lifetime.duration());
        }
        require!(
            !roster.members.contains_key(name),
            "another node is named {name}; choose another with --name, or revoke that one"
        );
        encryption::admit(cluster, roster, new)?;
        let pod_range = roster.free_range().ok_or(format!("the pod range {} holds no more nodes", roster.pod_cidr))?;
        roster.members.insert(name.clone(), Member { pod_range, ..new.clone() });
        Ok(())
    }
}
