//! The opinions: what each node of a cluster runs, and how it is configured.
//!
//! A spec depends on its own node alone, so adding a node changes no other node's.

mod control_plane;
mod every_node;
mod host;
mod pools;

use std::collections::BTreeMap;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::lock::Release;
use kubestead_spec::node::{
    Authority, Binary, Certificates, Component, Components, File, Flags, Leaf, NodeSpec, PodNetwork,
};
use kubestead_spec::roster::Member;
use kubestead_spec::{Text, layout, yaml};
use serde_json::json;

pub use self::pools::template;
use crate::preflight::no_agent;
use crate::{Desired, Refusal};

const ON_EVERY_NODE: &[&str] = &[
    "kubelet",
    "kube-proxy",
    "coredns",
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "ptp",
    "host-local",
    "loopback",
    "portmap",
];
const WHERE_THE_SOURCE_HAS_IT: &[&str] = &["crictl"];

pub fn node_spec(
    desired: &Desired,
    release: &Release,
    node: &NodeDecl<'_>,
    member: &Member,
) -> Result<NodeSpec, Refusal> {
    let cluster = &desired.cluster;
    let secrets =
        desired.secrets.as_ref().ok_or_else(|| Refusal::new("there are no secrets yet", "run `kubestead apply`"))?;
    let agent =
        desired.agents.get(&release.arch).ok_or_else(|| Refusal { why: no_agent(release.arch), field: None })?;
    let mut spec = NodeSpec {
        name: node.name.clone(),
        address: member.address,
        kubernetes: release.kubernetes,
        binaries: Default::default(),
        components: Components::default(),
        host: host::setup(desired, release, node, member.address)?,
        files: [(Authority::Kubernetes.trust_path(), File::Text(secrets.trust(Authority::Kubernetes)))].into(),
        certificates: Some(Certificates {
            lifetime: cluster.spec.pki.leaf_lifetime,
            leaves: Leaf::EVERY_NODE.into(),
            api_names: Vec::new(),
        }),
        network: Some(PodNetwork { cluster: cluster.spec.network.pod_cidr, range: member.pod_range }),
    };
    let required = [ON_EVERY_NODE, if node.is_control_plane() { layout::CONTROL_PLANE_BINARIES } else { &[] }].concat();
    if let Some(missing) = required.iter().find(|name| release.binary(name).is_none()) {
        return Err(Refusal::new(
            format!("cluster.lock lacks {missing}"),
            "restore the file from git, or delete it to lock anew",
        ));
    }
    let wanted = release.binaries().filter(|(name, ..)| {
        required.contains(&name.as_str())
            || WHERE_THE_SOURCE_HAS_IT.contains(&name.as_str())
            || release.images().any(|image| image == *name)
    });
    spec.binaries.extend(wanted.map(|(name, version, file)| (name.clone(), Binary { version: version.into(), file })));
    spec.binaries.extend(Component::Agent.binary().parse().map(|name| (name, agent.clone())));

    every_node::add(&mut spec, cluster, node);
    spec.components.containerd = Some(host::runtime(&mut spec, desired, release)?);
    if node.is_control_plane() {
        control_plane::add(&mut spec, desired, secrets)?;
        pools::add_withheld(&mut spec, desired, release)?;
    }
    Ok(spec)
}

/// Builds flags from `"name" => value` pairs.
macro_rules! flags {
    ($($name:expr => $value:expr),* $(,)?) => {
        $crate::nodespec::Flags::from([$(($name.to_string(), $value.to_string())),*])
    };
}
use flags;

/// Our flags, with the user's over them.
fn tuned(mut ours: Flags, theirs: &BTreeMap<String, Text>) -> Flags {
    ours.extend(theirs.iter().map(|(name, value)| (name.clone(), value.to_string())));
    ours
}

/// Adds a kubeconfig and returns its path. It names the certificate's files, which clients reread.
fn kubeconfig(spec: &mut NodeSpec, name: &str, port: u16, leaf: Leaf) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default", "cluster": {
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority": Authority::Kubernetes.trust_path(),
        }}],
        "users": [{"name": "default", "user": {"client-certificate": leaf.cert_path(), "client-key": leaf.key_path()}}],
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "current-context": "default",
    });
    add_file(spec, format!("{}/{name}.conf", layout::KUBECONFIGS), File::Text(yaml::to_string(&config)))
}

fn add_file(spec: &mut NodeSpec, path: String, file: File) -> String {
    spec.files.insert(path.clone(), file);
    path
}
