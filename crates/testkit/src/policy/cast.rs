//! The pods that the NetworkPolicy test cases select and connect.

use serde_json::{Value, json};

use super::Protocol::{self, Sctp, Tcp, Udp};
use super::probe_pod;

pub const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
pub const PORTS: [(Protocol, u16); 7] = [(Tcp, 80), (Tcp, 81), (Tcp, 82), (Udp, 80), (Udp, 81), (Sctp, 80), (Sctp, 81)];
/// A Service's ports differ from its pod's by this much, so a rule that matches the wrong port fails the test.
pub const SERVICE_OFFSET: u16 = 8000;

pub struct Member {
    pub namespace: &'static str,
    /// The pod's name, which is also its Service's name and its label `app`.
    pub name: &'static str,
    node: usize,
    tier: Option<&'static str>,
    ports: &'static [(&'static str, Protocol, u16)],
}

const fn member(
    namespace: &'static str,
    name: &'static str,
    node: usize,
    tier: Option<&'static str>,
    ports: &'static [(&'static str, Protocol, u16)],
) -> Member {
    Member { namespace, name, node, tier, ports }
}

/// These pods share nodes both within a namespace and across namespaces. Each port name means different ports on
/// different pods.
pub const MEMBERS: [Member; 9] = [
    member("red", "a", 0, Some("web"), &[("http", Tcp, 80), ("dns", Udp, 80), ("signal", Sctp, 81)]),
    member("red", "b", 0, Some("db"), &[("http", Tcp, 81), ("dns", Udp, 81)]),
    member("red", "c", 1, None, &[("dns", Tcp, 80), ("signal", Sctp, 80)]),
    member("green", "a", 1, Some("web"), &[("http", Tcp, 82), ("signal", Sctp, 80)]),
    member("green", "b", 2, Some("cache"), &[("http", Tcp, 80), ("dns", Udp, 81)]),
    member("green", "c", 2, None, &[]),
    member("blue", "a", 2, Some("db"), &[("http", Tcp, 81)]),
    member("blue", "b", 0, Some("web"), &[("http", Udp, 80)]),
    member("blue", "c", 1, None, &[("http", Tcp, 82), ("dns", Udp, 80)]),
];

pub fn namespaces() -> Vec<Value> {
    let labels = [json!({"env": "prod", "team": "x"}), json!({"env": "test", "team": "x"}), json!({"env": "prod"})];
    let namespace = |(name, mut labels): (&str, Value)| {
        // The probes need raw sockets.
        labels["pod-security.kubernetes.io/enforce"] = "privileged".into();
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    };
    NAMESPACES.into_iter().zip(labels).map(namespace).collect()
}

impl Member {
    pub fn pod(&self, nodes: &[String; 3]) -> Value {
        let mut pod = probe_pod(self.namespace, self.name, &nodes[self.node], &[80, 81, 82]);
        if let Some(tier) = self.tier {
            pod["metadata"]["labels"]["tier"] = tier.into();
        }
        let ports = (self.ports.iter())
            .map(|(name, protocol, port)| json!({"name": name, "protocol": protocol.name(), "containerPort": port}));
        // One pod declares its named ports on a sidecar container.
        if (self.namespace, self.name) == ("blue", "c") {
            pod["spec"]["initContainers"] = json!([{
                "name": "sidecar", "image": super::PROBE_IMAGE, "imagePullPolicy": "Never", "command": ["probe", "idle"],
                "restartPolicy": "Always", "ports": ports.collect::<Value>(),
            }]);
        } else {
            pod["spec"]["containers"][0]["ports"] = ports.collect();
        }
        pod
    }

    pub fn service(&self) -> Value {
        let ports = PORTS.map(|(protocol, port)| {
            let name = format!("{}-{port}", protocol.name().to_lowercase());
            json!({"name": name, "protocol": protocol.name(), "port": port + SERVICE_OFFSET, "targetPort": port})
        });
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": self.namespace, "name": self.name},
            "spec": {"ipFamilyPolicy": "RequireDualStack", "selector": {"app": self.name}, "ports": ports},
        })
    }
}

/// Returns the object with this namespace and name, and panics if there is none.
#[track_caller]
pub fn find<'a>(objects: &'a [Value], namespace: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|it| it["metadata"]["namespace"] == namespace && it["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {namespace}/{name}"))
}
