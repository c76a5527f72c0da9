//! The parts of API objects that policies depend on. They are far smaller than the objects, and change far less often.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use kubestead_k8s::{
    self as k8s, ContainerPort, IntOrString, Namespace, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort,
    PolicyType, Resource,
};
use kubestead_kubeapi::{ObjectKey, key_of};
use serde_json::Value;

use super::selector::{Labels, Selector};

#[derive(Debug, Default)]
pub struct World {
    pub(crate) pods: BTreeMap<ObjectKey, Pod>,
    pub(crate) namespaces: BTreeMap<ObjectKey, Labels>,
    pub(crate) policies: BTreeMap<ObjectKey, Policy>,
    /// The pod, with its UID, that each address was last given to on this node. The API learns of the address only
    /// later.
    pub(crate) claims: BTreeMap<IpAddr, (ObjectKey, String)>,
}

impl World {
    pub fn from_objects(pods: &[Value], namespaces: &[Value], policies: &[Value]) -> Self {
        fn all<K: Resource, T>(objects: &[Value], read: fn(&K) -> Option<T>) -> BTreeMap<ObjectKey, T> {
            objects.iter().map(k8s::read).filter_map(|object: K| Some((key_of(&object), read(&object)?))).collect()
        }
        Self {
            pods: all(pods, Pod::read),
            namespaces: all(namespaces, |namespace: &Namespace| Some(Labels::of(&namespace.metadata))),
            policies: all(policies, Policy::read),
            claims: BTreeMap::new(),
        }
    }
}

/// Returns a port's protocol as nft names it.
fn protocol(name: Option<&str>) -> Option<&'static str> {
    match name {
        None | Some("TCP") => Some("tcp"),
        Some("UDP") => Some("udp"),
        Some("SCTP") => Some("sctp"),
        Some(_) => None,
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Pod {
    pub uid: String,
    pub node: String,
    /// The creation time in RFC 3339, so that sorting the text sorts by time.
    pub created: String,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    /// The pod's named ports, each as its name, protocol and number.
    pub ports: Vec<(String, &'static str, u16)>,
}

impl Pod {
    /// Reads a pod. Returns `None` if the pod uses the host's network, or has finished and so released its address.
    pub fn read(pod: &k8s::Pod) -> Option<Self> {
        if pod.spec.host_network || pod.has_finished() {
            return None;
        }
        let ports = pod.spec.lasting_containers().flat_map(|container| &container.ports);
        Some(Self {
            uid: pod.mirror_of().or(pod.metadata.uid.as_deref()).unwrap_or_default().into(),
            node: pod.spec.node_name.clone().unwrap_or_default(),
            created: pod.metadata.creation_timestamp.clone().unwrap_or_default(),
            labels: Labels::of(&pod.metadata),
            addresses: pod.status.pod_ips.iter().filter_map(|entry| entry.ip.parse().ok()).collect(),
            ports: ports.filter_map(named_port).collect(),
        })
    }
}

fn named_port(port: &ContainerPort) -> Option<(String, &'static str, u16)> {
    Some((port.name.clone()?, protocol(port.protocol.as_deref())?, port.container_port.try_into().ok()?))
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Policy {
    pub(super) pods: Selector,
    /// The rules for each direction. They are `None` if the policy does not cover that direction.
    pub(super) ingress: Option<Vec<Rule>>,
    pub(super) egress: Option<Vec<Rule>>,
}

/// One ingress or egress rule. `None` stands for every peer or every port. A list in which no entry could be read is
/// empty, and allows nothing.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rule {
    pub peers: Option<Vec<Peer>>,
    pub ports: Option<Vec<(&'static str, Port)>>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Peer {
    /// The pods that match the selectors. If `namespaces` is `None`, only the policy's own namespace is searched.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Block {
        range: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Port {
    Any,
    Range(u16, u16),
    Named(String),
}

impl Peer {
    fn read(peer: &NetworkPolicyPeer) -> Option<Self> {
        if let Some(block) = &peer.ip_block {
            let range = |text: &String| Some(text.parse::<IpNet>().ok()?.trunc());
            let except = block.except.iter().map(range).collect::<Option<_>>()?;
            return Some(Self::Block { range: range(&block.cidr)?, except });
        }
        if peer.namespace_selector.is_none() && peer.pod_selector.is_none() {
            return None;
        }
        Some(Self::Pods {
            namespaces: peer.namespace_selector.as_ref().map(Selector::read),
            pods: peer.pod_selector.as_ref().map(Selector::read).unwrap_or_default(),
        })
    }
}

impl Port {
    fn read(port: &NetworkPolicyPort) -> Option<(&'static str, Self)> {
        let which = match &port.port {
            None => Self::Any,
            Some(IntOrString::String(name)) => Self::Named(name.clone()),
            Some(IntOrString::Int(first)) => {
                let first = u16::try_from(*first).ok()?;
                let last = port.end_port.and_then(|last| u16::try_from(last).ok()).unwrap_or(first);
                Self::Range(first, last.max(first))
            }
            Some(IntOrString::Other(_)) => return None,
        };
        Some((protocol(port.protocol.as_deref())?, which))
    }
}

impl Rule {
    fn read(peers: &[NetworkPolicyPeer], ports: &[NetworkPolicyPort]) -> Self {
        Self {
            peers: (!peers.is_empty()).then(|| peers.iter().filter_map(Peer::read).collect()),
            ports: (!ports.is_empty()).then(|| ports.iter().filter_map(Port::read).collect()),
        }
    }
}

impl Policy {
    pub fn read(policy: &NetworkPolicy) -> Option<Self> {
        let spec = &policy.spec;
        let covers = |direction: PolicyType, by_default: bool| {
            if spec.policy_types.is_empty() { by_default } else { spec.policy_types.contains(&direction) }
        };
        let ingress = spec.ingress.iter().map(|rule| Rule::read(&rule.from, &rule.ports));
        let egress = spec.egress.iter().map(|rule| Rule::read(&rule.to, &rule.ports));
        Some(Self {
            pods: Selector::read(&spec.pod_selector),
            ingress: covers(PolicyType::Ingress, true).then(|| ingress.collect()),
            egress: covers(PolicyType::Egress, !spec.egress.is_empty()).then(|| egress.collect()),
        })
    }
}
