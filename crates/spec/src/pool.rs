//! The tokens and templates that let a machine join a pool without being listed in the cluster file.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::lock::Arch;
use crate::node::{File, Generation, Login, NodeSpec};
use crate::roster::Member;
use crate::{ClusterId, Endpoint, Interval, Name, PublicKey, Secret, layout};

/// Machines ask to join by certificate signing requests with this signer name. Nothing is ever signed under it.
pub const JOIN_SIGNER: &str = "kubestead.dev/join";
/// Every pool token is in this group, and in its pool's.
pub const TOKEN_GROUP: &str = "system:bootstrappers:kubestead";
pub const CONFIG_PREFIX: &str = "pool-";

pub fn token_group(pool: &Name) -> String {
    format!("{TOKEN_GROUP}:{pool}")
}

/// Returns the name of a pool's ConfigMap.
pub fn config_name(pool: &Name) -> String {
    format!("{CONFIG_PREFIX}{pool}")
}

/// Returns the key of the signed template in a pool's ConfigMap.
pub fn template_key(arch: Arch) -> String {
    format!("template-{arch}")
}

/// Returns the key of the agent's SHA-256 in a pool's ConfigMap.
pub fn agent_key(arch: Arch) -> String {
    format!("agent-{arch}")
}

pub fn withheld_path(pool: &Name) -> String {
    format!("{}/{pool}.json", layout::POOLS)
}

/// An invitation holds everything that a machine is given in order to join. Only the token is secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub servers: Vec<Endpoint>,
    /// This is the API's pinned CA certificate, in PEM.
    pub trust: String,
    pub cluster: ClusterId,
    /// A template must be signed by one of these keys.
    pub signers: Vec<PublicKey>,
    pub token: Secret,
}

/// A pool token is all that a worker in pull mode holds besides the cluster file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolToken {
    pub pool: Name,
    #[serde(flatten)]
    pub invitation: Invitation,
}

/// A template describes what any node of a pool runs. It holds no secret, and it is signed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    pub pool: Name,
    pub allow_join: bool,
    /// A node contacts the agents of these members before it has a roster.
    pub control_plane: Vec<Member>,
    pub health_timeout: Interval,
    /// The spec is written for a node with the placeholder address 0.0.0.0.
    pub spec: NodeSpec,
}

/// These parts of a pool's spec are not published. A control-plane agent adds them for a node that has joined.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Withheld {
    /// The commands are withheld because people put tokens into them.
    pub prepare: Vec<String>,
    pub proxy: Option<Login>,
    pub registries: BTreeMap<String, Login>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, File>,
}

impl Withheld {
    pub fn take_from(spec: &mut NodeSpec) -> Self {
        let registries = spec.components.registries_mut();
        Self {
            prepare: std::mem::take(&mut spec.host.prepare),
            files: spec.files.extract_if(.., |_, file| matches!(file, File::Secret(_))).collect(),
            proxy: spec.host.proxy.as_mut().and_then(|proxy| proxy.login.take()),
            registries: registries
                .filter_map(|(host, registry)| Some((host.clone(), registry.login.take()?)))
                .collect(),
        }
    }
}

impl Template {
    /// Returns a new member's first generation, which is the same that `apply` would send it.
    pub fn first_generation(self, name: &Name, member: &Member, mut withheld: Withheld) -> Generation {
        let mut spec = self.spec;
        spec.name = name.clone();
        spec.address = member.address;
        spec.host.prepare = withheld.prepare;
        spec.files.append(&mut withheld.files);
        if let Some(network) = &mut spec.network {
            network.range = member.pod_range;
        }
        if let Some(proxy) = &mut spec.host.proxy {
            proxy.login = withheld.proxy;
            if let Some(own) = proxy.exempt.iter_mut().find(|entry| entry.parse() == Ok(Ipv4Addr::UNSPECIFIED)) {
                *own = member.address.to_string();
            }
        }
        for (host, registry) in spec.components.registries_mut() {
            registry.login = withheld.registries.remove(host);
        }
        Generation { number: 1, replaces: None, health_timeout: self.health_timeout, no_return: false, spec }
    }
}
