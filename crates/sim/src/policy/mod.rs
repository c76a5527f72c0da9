//! A model of NetworkPolicy that follows the wording of its specification, and judges one connection at a time.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// Returns the protocol's name as the Kubernetes API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// A connection to be judged. Its addresses are those after a Service's address has been translated to a pod's.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

/// Decides whether NetworkPolicies allow a connection. It knows nothing of nodes, so the caller must add the exemption
/// for a pod's own node.
pub struct Evaluator<'a> {
    pods: BTreeMap<IpAddr, &'a Value>,
    /// The labels of each namespace.
    namespaces: BTreeMap<&'a str, Value>,
    policies: &'a [Value],
    isolate: bool,
}

/// Returns a pod's addresses. The list is empty if the pod has finished or uses the host's network.
pub fn addresses(pod: &Value) -> Vec<IpAddr> {
    if pod["spec"]["hostNetwork"] == true || matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) {
        return Vec::new();
    }
    list(&pod["status"]["podIPs"]).iter().map(|entry| entry["ip"].as_str().unwrap().parse().unwrap()).collect()
}

impl<'a> Evaluator<'a> {
    /// Makes an evaluator. The objects may be as a user writes them or as the API server returns them.
    pub fn new(pods: &'a [Value], namespaces: &'a [Value], policies: &'a [Value], isolate: bool) -> Self {
        let given = namespaces.iter().map(|it| (it["metadata"]["name"].as_str().unwrap(), &it["metadata"]["labels"]));
        let implied = pods.iter().map(|pod| (namespace(pod), &Value::Null));
        let namespaces = implied.chain(given).map(|(name, labels)| {
            let mut labels = labels.clone();
            labels["kubernetes.io/metadata.name"] = name.into();
            (name, labels)
        });
        let pods = pods.iter().flat_map(|pod| addresses(pod).into_iter().map(move |address| (address, pod)));
        Self { pods: pods.collect(), namespaces: namespaces.collect(), policies, isolate }
    }

    pub fn allows(&self, connection: Connection) -> bool {
        let Connection { source, destination, .. } = connection;
        source == destination
            || (self.are_neighbours(source, destination)
                && self.permits(source, destination, ["Egress", "egress", "to"], connection)
                && self.permits(destination, source, ["Ingress", "ingress", "from"], connection))
    }

    fn are_neighbours(&self, one: IpAddr, other: IpAddr) -> bool {
        let (true, Some(one), Some(other)) = (self.isolate, self.pods.get(&one), self.pods.get(&other)) else {
            return true;
        };
        let one = namespace(one);
        let other = namespace(other);
        let is_global = |name| name == "kube-system" || self.namespaces[name]["kubestead.dev/network-global"] == "true";
        let group = |name| self.namespaces[name]["kubestead.dev/network-group"].as_str().unwrap_or("");
        one == other || is_global(one) || is_global(other) || (!group(one).is_empty() && group(one) == group(other))
    }

    /// Returns whether the policies of the pod at `end` allow the connection. The three strings are the API's names for
    /// the direction: the policy type, the field of its rules, and the field of their peers.
    fn permits(&self, end: IpAddr, other: IpAddr, [kind, rules, peers]: [&str; 3], connection: Connection) -> bool {
        let Some(pod) = self.pods.get(&end) else { return true };
        let selecting: Vec<&Value> = (self.policies.iter())
            .filter(|policy| namespace(policy) == namespace(pod) && has_type(&policy["spec"], kind))
            .filter(|policy| selects(&policy["spec"]["podSelector"], &pod["metadata"]["labels"]))
            .collect();
        let fits = |rule: &Value| {
            any_or_empty(&rule[peers], |peer| self.is_peer(peer, namespace(pod), other))
                && any_or_empty(&rule["ports"], |port| self.is_port(port, connection))
        };
        selecting.is_empty() || selecting.iter().flat_map(|policy| list(&policy["spec"][rules])).any(fits)
    }

    fn is_peer(&self, peer: &Value, home: &str, address: IpAddr) -> bool {
        if let block @ Value::Object(_) = &peer["ipBlock"] {
            let holds = |range: &Value| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&address);
            return holds(&block["cidr"]) && !list(&block["except"]).iter().any(holds);
        }
        let Some(pod) = self.pods.get(&address) else { return false };
        let in_namespace = match &peer["namespaceSelector"] {
            Value::Null => namespace(pod) == home,
            selector => selects(selector, &self.namespaces[namespace(pod)]),
        };
        in_namespace && selects(&peer["podSelector"], &pod["metadata"]["labels"])
    }

    fn is_port(&self, entry: &Value, connection: Connection) -> bool {
        let has_protocol = |port: &Value| port["protocol"].as_str().unwrap_or("TCP") == connection.protocol.name();
        let number = u64::from(connection.port);
        has_protocol(entry)
            && match &entry["port"] {
                Value::Null => true,
                name @ Value::String(_) => self.pods.get(&connection.destination).is_some_and(|pod| {
                    let sidecars =
                        list(&pod["spec"]["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
                    let mut ports =
                        list(&pod["spec"]["containers"]).iter().chain(sidecars).flat_map(|it| list(&it["ports"]));
                    ports.any(|port| port["name"] == *name && port["containerPort"] == number && has_protocol(port))
                }),
                first => {
                    let first = first.as_u64().unwrap();
                    (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&number)
                }
            }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn any_or_empty(value: &Value, fits: impl Fn(&Value) -> bool) -> bool {
    list(value).is_empty() || list(value).iter().any(fits)
}

fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or("default")
}

fn has_type(spec: &Value, kind: &str) -> bool {
    match list(&spec["policyTypes"]) {
        [] => kind == "Ingress" || !list(&spec["egress"]).is_empty(),
        types => types.iter().any(|listed| listed == kind),
    }
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let holds = |expression: &Value| {
        let label = labels.get(expression["key"].as_str().unwrap());
        let is_listed = label.is_some_and(|label| list(&expression["values"]).contains(label));
        match expression["operator"].as_str().unwrap() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => label.is_some(),
            "DoesNotExist" => label.is_none(),
            operator => panic!("{operator} is no operator"),
        }
    };
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(holds)
}

#[cfg(test)]
mod tests;
