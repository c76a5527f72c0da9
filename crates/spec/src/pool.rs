//! What lets a machine that is in no file join a pool.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::lock::Arch;
use crate::node::{File, Generation, Login, NodeSpec};
use crate::roster::Member;
use crate::{ClusterId, Endpoint, Interval, Name, PublicKey, Secret, layout};

/// The signer of the certificate requests by which machines ask to join. It signs nothing.
pub const JOIN_SIGNER: &str = "kubestead.dev/join";
/// Every pool token is in this group, and in its pool's.
pub const TOKEN_GROUP: &str = "system:bootstrappers:kubestead";
pub const CONFIG_PREFIX: &str = "pool-";

pub fn token_group(pool: &Name) -> String {
    format!("{TOKEN_GROUP}:{pool}")
}

/// The name of a pool's ConfigMap.
pub fn config_name(pool: &Name) -> String {
    format!("{CONFIG_PREFIX}{pool}")
}

/// The key of the signed template in that ConfigMap.
pub fn template_key(arch: Arch) -> String {
    format!("template-{arch}")
}

/// The key of the agent's SHA-256 in that ConfigMap.
pub fn agent_key(arch: Arch) -> String {
    format!("agent-{arch}")
}

pub fn withheld_path(pool: &Name) -> String {
    format!("{}/{pool}.json", layout::POOLS)
}

/// All that a machine is given. Only the token is secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub servers: Vec<Endpoint>,
    /// The pinned authority of the API, in PEM.
    pub trust: String,
    pub cluster: ClusterId,
    /// The keys that a template must be signed by.
    pub signers: Vec<PublicKey>,
    pub token: Secret,
}

/// All that a worker in pull mode holds beside the cluster file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolToken {
    pub pool: Name,
    #[serde(flatten)]
    pub invitation: Invitation,
}

/// What any node of a pool runs, with no secret in it. It travels signed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    pub pool: Name,
    pub allow_join: bool,
    /// The agents to turn to before the node has a roster.
    pub control_plane: Vec<Member>,
    pub health_timeout: Interval,
    /// For a node at 0.0.0.0.
    pub spec: NodeSpec,
}

/// The parts of a pool's spec that are not published. A control-plane agent adds them for a node that has joined.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Withheld {
    /// People put tokens into such commands.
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
    /// The same that `apply` would send this member.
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
