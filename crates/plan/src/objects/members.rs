//! Builds the objects that follow from the roster: its copy in the API, the DNS endpoints, the members' role bindings,
//! and the ban on revoked nodes.

use std::collections::BTreeMap;

use kubestead_pki::{DNS_USER, NODE_USER, PROXY_USER};
use kubestead_spec::Name;
use kubestead_spec::cluster::Plugin;
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::roster::{Bar, Member, Roster};
use serde_json::{Map, Value, json};

use super::{RBAC, dns, network, object};

pub(super) const BAN: &str = "kubestead-revoked-nodes";

/// A role that each member has through one of its certificates.
pub(super) struct Grant {
    binding: &'static str,
    pub role: &'static str,
    /// The prefix of the certificate's user name. The member's name follows it.
    user: &'static str,
}

const PROXY: Grant = Grant { binding: "kubestead:proxies", role: "system:node-proxier", user: PROXY_USER };
/// The network's role is bound to kube-proxy's user. The agent reads with kube-proxy's certificate, which a control
/// plane of any release signs.
const NETWORK: Grant = Grant { binding: network::ROLE, role: network::ROLE, user: PROXY_USER };
const DNS: Grant = Grant { binding: dns::ROLE, role: dns::ROLE, user: DNS_USER };
pub(super) const GRANTS: [Grant; 3] = [PROXY, NETWORK, DNS];

/// The most bindings that the members are spread over for one role, so that each object stays small.
const MAX_SHARDS: u32 = 16;
/// The number of host bits in the block of pod addresses that one shard covers. Such a block holds 512 members.
const SHARD_BITS: u8 = 17;

impl Grant {
    /// Returns the name of a shard's binding. The first shard has the name of an older release's binding to the whole
    /// group, and so replaces that binding.
    fn binding_name(&self, shard: u32) -> String {
        if shard == 0 { self.binding.into() } else { format!("{}-{shard}", self.binding) }
    }

    pub fn binding_names(&self) -> impl Iterator<Item = String> {
        (0..MAX_SHARDS).map(|shard| self.binding_name(shard))
    }

    fn binding(&self, shard: u32, members: &[&Name]) -> Value {
        let subject = |name: &&Name| json!({"apiGroup": RBAC, "kind": "User", "name": format!("{}{name}", self.user)});
        let content = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": self.role},
            "subjects": members.iter().map(subject).collect::<Vec<_>>(),
        });
        object("ClusterRoleBinding", None, &self.binding_name(shard), content)
    }
}

/// Binds each member by its name. A binding to a group would keep a former member's rights until its certificate
/// expires.
///
/// Every shard that the pod range allows is written, even an empty one, since its last member may just have left.
fn bindings(roster: &Roster) -> Vec<Value> {
    let count = (1 << (32 - roster.pod_cidr.length()).saturating_sub(SHARD_BITS)).min(MAX_SHARDS);
    let mut shards = vec![Vec::new(); count as usize];
    for (name, member) in &roster.members {
        shards[((offset(roster, member) >> SHARD_BITS) % count) as usize].push(name);
    }
    let mut grants = vec![PROXY];
    if roster.fixed.plugin == Plugin::Builtin {
        grants.push(NETWORK);
    }
    if !roster.fixed.dns_is_off {
        grants.push(DNS);
    }
    let mut bindings = Vec::new();
    for grant in grants {
        bindings.extend((0..).zip(&shards).map(|(shard, members)| grant.binding(shard, members)));
    }
    bindings
}

pub(super) fn objects(roster: &Roster) -> Vec<Value> {
    let mut objects = bindings(roster);
    if !roster.revoked.is_empty() {
        objects.extend(ban(roster));
    }
    for (number, members) in pages(roster) {
        let endpoint = |(name, member): &(&Name, &Member)| json!({"addresses": [member.address], "nodeName": name, "conditions": {"ready": true}});
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "kube-dns", "endpointslice.kubernetes.io/managed-by": "kubestead.dev"}},
            "addressType": "IPv4",
            "endpoints": members.iter().map(endpoint).collect::<Vec<_>>(),
            "ports": dns::ports(),
        });
        if !roster.fixed.dns_is_deployment && !roster.fixed.dns_is_off {
            objects.push(object("EndpointSlice", Some("kube-system"), &format!("kube-dns-{number}"), slice));
        }
        let data: Map<String, Value> =
            members.iter().map(|(name, member)| (name.to_string(), json!(member).to_string().into())).collect();
        objects.push(object("ConfigMap", Some(NAMESPACE), &format!("roster-{number}"), json!({"data": data})));
    }
    objects
}

/// Returns the admission policy that bans revoked nodes, and its binding. A kubelet needs no role binding for its
/// rights, so only admission can keep a revoked kubelet from writing.
fn ban(roster: &Roster) -> [Value; 2] {
    let users: Vec<String> = roster.banned().iter().map(|name| format!("{NODE_USER}{name}")).collect();
    // The wider rule is evaluated for every write in the cluster, so it is used only in clusters that have had a node
    // revoked.
    let rule = if roster.revoked.iter().any(|former| former.bar() != Bar::Lifted) {
        json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]})
    } else {
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["nodes"]})
    };
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{
            "expression": format!("!(request.userInfo.username in {})", json!(users)),
            "message": "this node has been revoked",
            "reason": "Forbidden",
        }],
    }});
    let binding = json!({"spec": {"policyName": BAN, "validationActions": ["Deny"]}});
    [
        object("ValidatingAdmissionPolicy", None, BAN, policy),
        object("ValidatingAdmissionPolicyBinding", None, BAN, binding),
    ]
}

/// Returns the offset of a member's pod range from the start of the cluster's pod range.
fn offset(roster: &Roster, member: &Member) -> u32 {
    u32::from(member.pod_range.nth(0)).wrapping_sub(roster.pod_cidr.nth(0).into())
}

/// Groups the members into pages of up to 256 by their pod ranges, so that objects stay small and a member never
/// changes its page.
fn pages(roster: &Roster) -> BTreeMap<u32, Vec<(&Name, &Member)>> {
    let mut pages = BTreeMap::<_, Vec<_>>::new();
    for (name, member) in &roster.members {
        pages.entry(offset(roster, member) >> 16).or_default().push((name, member));
    }
    pages
}
