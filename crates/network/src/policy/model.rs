//! The parts of API objects that policies depend on. They are far smaller than the objects, and change far less often.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use kubestead_kubeapi::{ObjectKey, key_of};
use serde_json::Value;

use super::selector::{Labels, Selector};

/// The annotation on a mirror pod that holds the UID by which the kubelet and the runtime know the static pod.
const MIRROR_OF: &str = "kubernetes.io/config.mirror";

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
        fn all<T>(objects: &[Value], read: fn(&Value) -> Option<T>) -> BTreeMap<ObjectKey, T> {
            objects.iter().filter_map(|object| Some((key_of(object), read(object)?))).collect()
        }
        Self {
            pods: all(pods, Pod::read),
            namespaces: all(namespaces, |namespace| Some(Labels::of(namespace))),
            policies: all(policies, Policy::read),
            claims: BTreeMap::new(),
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}

/// Returns a port's protocol as nft names it.
fn protocol(port: &Value) -> Option<&'static str> {
    match port["protocol"].as_str() {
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
    pub fn read(pod: &Value) -> Option<Self> {
        let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
        if spec["hostNetwork"] == true || status["phase"] == "Succeeded" || status["phase"] == "Failed" {
            return None;
        }
        let sidecars = items(&spec["initContainers"]).filter(|container| container["restartPolicy"] == "Always");
        let ports = items(&spec["containers"]).chain(sidecars).flat_map(|container| items(&container["ports"]));
        Some(Self {
            uid: metadata["annotations"][MIRROR_OF].as_str().map_or_else(|| text(&metadata["uid"]), Into::into),
            node: text(&spec["nodeName"]),
            created: text(&metadata["creationTimestamp"]),
            labels: Labels::of(pod),
            addresses: items(&status["podIPs"]).filter_map(|entry| entry["ip"].as_str()?.parse().ok()).collect(),
            ports: ports
                .filter_map(|port| {
                    Some((port["name"].as_str()?.into(), protocol(port)?, number(&port["containerPort"])?))
                })
                .collect(),
        })
    }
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
    fn read(peer: &Value) -> Option<Self> {
        let range = |text: &Value| Some(text.as_str()?.parse::<IpNet>().ok()?.trunc());
        match (&peer["ipBlock"], &peer["namespaceSelector"], &peer["podSelector"]) {
            (Value::Null, Value::Null, Value::Null) => None,
            (Value::Null, namespaces, pods) => Some(Self::Pods {
                namespaces: namespaces.is_object().then(|| Selector::read(namespaces)),
                pods: Selector::read(pods),
            }),
            (block, ..) => Some(Self::Block {
                range: range(&block["cidr"])?,
                except: items(&block["except"]).map(range).collect::<Option<_>>()?,
            }),
        }
    }
}

impl Port {
    fn read(port: &Value) -> Option<(&'static str, Self)> {
        let which = match &port["port"] {
            Value::Null => Self::Any,
            Value::String(name) => Self::Named(name.clone()),
            first => {
                let first = number(first)?;
                Self::Range(first, number(&port["endPort"]).unwrap_or(first).max(first))
            }
        };
        Some((protocol(port)?, which))
    }
}

impl Policy {
    pub fn read(policy: &Value) -> Option<Self> {
        fn some<T>(list: &Value, read: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
            items(list).next().map(|_| items(list).filter_map(read).collect())
        }
        let spec = &policy["spec"];
        let rules = |list: &str, peers: &str| -> Vec<Rule> {
            items(&spec[list])
                .map(|rule| Rule { peers: some(&rule[peers], Peer::read), ports: some(&rule["ports"], Port::read) })
                .collect()
        };
        let (ingress, egress, types) = (rules("ingress", "from"), rules("egress", "to"), &spec["policyTypes"]);
        let covers = |kind: &str, by_default: bool| {
            items(types).next().map_or(by_default, |_| items(types).any(|listed| listed == kind))
        };
        Some(Self {
            pods: Selector::read(&spec["podSelector"]),
            ingress: covers("Ingress", true).then_some(ingress),
            egress: covers("Egress", !egress.is_empty()).then_some(egress),
        })
    }
}
