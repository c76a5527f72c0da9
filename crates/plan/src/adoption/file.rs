//! Completes a cluster file with the settings of the running cluster. Values that the file already has are never
//! changed.

use std::collections::BTreeSet;

use kubestead_k8s::{Node, Whole};
use kubestead_render::fill;
use kubestead_spec::cluster::{CONTROL_PLANE_LABEL, Cluster, Domain, NodeDecl, tuning_field};
use kubestead_spec::layout::PKI;
use kubestead_spec::node::settings::{self, Access, ComponentSetting};
use kubestead_spec::node::{Authority, Component, FlagValue};
use kubestead_spec::{Cidr, Endpoint};
use serde_json::{Map, Value, json};

use super::host::api_names;
use super::host::items;
use super::{Host, Hosts};
use crate::Api;
use crate::nodespec::tokens::ISSUER;

/// The kubeadm flags that are not carried into the cluster file. An entry with only a name is a flag whose work we do
/// in our own way. An entry with a value is a default of kubeadm's.
const REPLACED: &str = "authentication-kubeconfig authorization-kubeconfig cluster-cidr node-cidr-mask-size* \
    service-cluster-ip-range pod-infra-container-image \
    listen-metrics-urls=http://127.0.0.1:2381 snapshot-count=10000 experimental-initial-corrupt-check \
    experimental-watch-progress-notify-interval=5s watch-progress-notify-interval=5s \
    feature-gates=InitialCorruptCheck=true allow-privileged=true authorization-mode=Node,RBAC \
    enable-admission-plugins=NodeRestriction kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname \
    requestheader-allowed-names=front-proxy-client requestheader-extra-headers-prefix=X-Remote-Extra- \
    requestheader-group-headers=X-Remote-Group requestheader-username-headers=X-Remote-User \
    bind-address=127.0.0.1 leader-elect=true \
    cluster-name=kubernetes controllers=*,bootstrapsigner,tokencleaner use-service-account-credentials=true";
/// The flags that name files which we keep at the same paths as kubeadm.
const OUR_FILES: &str = "client-ca-file kubelet-client-certificate kubelet-client-key proxy-client-cert-file \
    proxy-client-key-file";

fn is_reserved(row: Option<&ComponentSetting>) -> bool {
    row.is_some_and(|row| matches!(row.access, Access::Reserved | Access::AlwaysOn))
}

/// Whether a flag with this value stays out of the file, because we do its work in our own way.
pub(super) fn is_replaced(component: Component, name: &str, value: &str) -> bool {
    let is_listed = REPLACED.split_whitespace().any(|entry| match entry.split_once('=') {
        Some(default) => default == (name, value),
        None => entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start)),
    });
    let is_our_file = (OUR_FILES.split_whitespace().any(|own| own == name) && value.starts_with(PKI))
        || (name == "requestheader-client-ca-file"
            && component == Component::ApiServer
            && value == Authority::FrontProxy.trust_path());
    is_reserved(settings::by_flag(component, name)) || is_listed || is_our_file
}

fn carried_flag(component: Component, name: &str, given: &FlagValue, domain: &Domain) -> Option<FlagValue> {
    let is_default_issuer = name == ISSUER && *given == domain.default_issuer().into();
    if is_default_issuer || given.values().iter().all(|value| is_replaced(component, name, value)) {
        return None;
    }
    match name {
        // The controller manager's own approver would approve certificate requests that the agents deny.
        "controllers" => Some(format!("-csrapproving,{}", given.joined()).into()),
        _ => Some(given.clone()),
    }
}

/// Returns the domain of the running cluster, as the first control-plane host has it.
fn domain_of(hosts: &Hosts) -> Option<Domain> {
    hosts.values().find(|host| host.is_control_plane())?.domain()
}

fn only_name_server(host: &Host) -> Option<&Value> {
    let servers = items(&host.config["clusterDNS"]);
    if servers.len() == 1 { servers.first() } else { None }
}

fn carried_config(host: &Host, name_server: &Value, domain: &Domain) -> Value {
    let mut ours = json!({"clusterDNS": [name_server], "clusterDomain": domain, "healthzBindAddress": "127.0.0.1"});
    fill(&mut ours, crate::nodespec::kubelet_access());
    let mut config = host.config.as_object().cloned().unwrap_or_default();
    config.retain(|key, value| {
        let is_idle = key == "staticPodPath" && !host.has_other_pods();
        ours[key] != *value && !is_idle && !is_reserved(settings::by_field(Component::Kubelet, key))
    });
    config.into()
}

/// Removes from `block`, at any depth, each key that `other` has too, and then each block that is left empty.
fn subtract(block: &mut Value, other: &Value) {
    let Some(block) = block.as_object_mut() else { return };
    block.retain(|key, value| {
        if value.is_object() {
            subtract(value, &other[key]);
            *value != json!({})
        } else {
            other[key].is_null()
        }
    });
}

/// Keeps in `block`, at any depth, only the values that are the same in `other`.
fn intersect(block: &mut Value, other: &Value) {
    let Some(block) = block.as_object_mut() else { return };
    block.retain(|key, value| {
        if value.is_object() {
            intersect(value, &other[key]);
            *value != json!({})
        } else {
            other[key] == *value
        }
    });
}

/// Returns the settings of a node that the cluster file does not have yet, keyed by component.
fn carried(cluster: &Cluster, node: &NodeDecl<'_>, host: &Host, name_server: &Value, domain: &Domain) -> Value {
    let mut settings = json!({});
    let mut declared = json!({});
    for (component, flags) in host.flags.iter().filter(|(own, _)| node.is_control_plane() || !own.is_control_plane()) {
        let flag = |(name, given): (&String, &FlagValue)| {
            Some((name.clone(), json!(carried_flag(*component, name, given, domain)?)))
        };
        settings[tuning_field(*component)] = json!({"flags": flags.iter().filter_map(flag).collect::<Map<_, _>>()});
        declared[tuning_field(*component)] = json!(cluster.tuning(node, *component));
    }
    settings["kubelet"]["config"] = carried_config(host, name_server, domain);
    subtract(&mut settings, &declared);
    settings
}

fn of_the_cluster(cluster: &Cluster, hosts: &Hosts, api: &Api) -> Value {
    let first = hosts.values().find(|host| host.is_control_plane());
    let flag = |component, name| first.and_then(|host| host.flag(component, name));
    let is_tainted =
        |host: &Host| api.node(&host.name).is_some_and(|node| node.has_no_schedule_taint(CONTROL_PLANE_LABEL));
    let mut network = json!({
        "podCIDR": flag(Component::ControllerManager, "cluster-cidr"),
        "serviceCIDR": flag(Component::ApiServer, "service-cluster-ip-range"),
        "domain": domain_of(hosts).filter(|domain| *domain != Domain::default()),
        "plugin": "none",
        "kubeProxy": "off",
        "loadBalancers": "off",
        "dnsAddress": first.and_then(only_name_server),
        "dns": {"runAs": "off"},
    });
    if let Some(block) = network.as_object_mut() {
        block.retain(|_, value| !value.is_null());
    }
    let takes_pods = !hosts.values().filter(|host| host.is_control_plane()).all(is_tainted);
    let mut spec = json!({"runtime": "external", "network": network, "controlPlane": {"runWorkloads": takes_pods}});
    spec["runtimeSocket"] = json!(cluster.spec.runtime_socket.clone().or(first.map(Host::runtime_socket)));
    spec
}

/// Returns the names in kubeadm's API server certificates that our certificates would otherwise lack.
fn more_names(cluster: &Cluster, hosts: &Hosts, api: &Api, domain: &Domain) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for host in hosts.values() {
        let range =
            host.flag(Component::ApiServer, "service-cluster-ip-range").and_then(|range| range.parse::<Cidr>().ok());
        let ours = format!(
            "{} {} {} localhost 127.0.0.1 kubernetes kubernetes.default kubernetes.default.svc kubernetes.default.svc.{domain}",
            host.name,
            api.node(&host.name).and_then(Node::internal_address).unwrap_or_default(),
            range.map(|range| range.nth(1).to_string()).unwrap_or_default(),
        );
        names.extend(api_names(host).into_iter().filter(|name| !ours.split(' ').any(|own| own == name)));
    }
    &names - &cluster.spec.api.all_names().into_iter().collect()
}

/// Returns the cluster file, completed with the running cluster's settings. `document` is the file as it is written,
/// and `cluster` is the result of loading it. `endpoint` is kubeadm's `controlPlaneEndpoint`.
pub fn complete(mut document: Value, cluster: &Cluster, hosts: &Hosts, api: &Api, endpoint: Option<Endpoint>) -> Value {
    let spec = &mut document["spec"];
    let nodes = cluster.nodes();
    fill(spec, of_the_cluster(cluster, hosts, api));
    let domain = domain_of(hosts).unwrap_or_else(|| cluster.spec.network.domain.clone());
    // The cluster keeps its own network plugin, and we do not control whether that plugin encrypts.
    let mut addresses =
        api.nodes.values().filter_map(|node| node.internal_address()?.parse::<std::net::Ipv4Addr>().ok());
    if addresses.any(|address| !address.is_private()) {
        fill(spec, json!({"network": {"encryption": "off"}}));
    }
    // An endpoint that is just one node is not kept, since it is no better than any other node's address.
    let is_a_node =
        |host: &str| api.nodes.iter().any(|(name, node)| name == host || node.internal_address() == Some(host));
    if let Some(endpoint) = endpoint.filter(|endpoint| !is_a_node(&endpoint.host)) {
        fill(spec, json!({"api": {"address": endpoint}}));
    }
    let (addresses, names): (Vec<_>, Vec<_>) =
        more_names(cluster, hosts, api, &domain).into_iter().partition(|name| name.parse::<std::net::IpAddr>().is_ok());
    for name in names.into_iter().chain(addresses) {
        fill(spec, json!({"api": {"names": []}}));
        if let Some(listed) = spec["api"]["names"].as_array_mut() {
            listed.push(name.as_str().into());
        }
    }
    let name_server = json!(hosts.values().find(|host| host.is_control_plane()).and_then(only_name_server));
    let pools =
        cluster.spec.pools.iter().enumerate().map(|(index, pool)| (format!("/pools/{index}"), Some(&pool.name)));
    for (place, pool) in [("/controlPlane".to_owned(), None)].into_iter().chain(pools) {
        let group = nodes.iter().filter(|node| node.pool.map(|pool| &pool.name) == pool).enumerate();
        let mut settings = Vec::new();
        for (index, node, host) in group.filter_map(|(index, node)| Some((index, node, hosts.get(&node.name)?))) {
            let mut entry = json!({"name": host.name});
            let address = api.node(&host.name).and_then(Node::internal_address);
            if let Some(address) = address {
                entry["privateAddress"] = address.into();
            }
            if let Some(listed) = spec.pointer_mut(&format!("{place}/hosts/{index}")) {
                fill(listed, entry);
            }
            settings.push((&host.name, carried(cluster, node, host, &name_server, &domain)));
        }
        let Some(mut shared) = settings.first().map(|(_, own)| own.clone()) else { continue };
        for (_, own) in &settings {
            intersect(&mut shared, own);
        }
        for (name, mut own) in settings {
            subtract(&mut own, &shared);
            if own != json!({}) {
                fill(spec, json!({"nodes": {name: own}}));
            }
        }
        if let Some(block) = spec.pointer_mut(&place) {
            fill(block, shared);
        }
    }
    document
}

/// Lists every Node as a host in the `spec` of a cluster file. The host `known` is reached at `address`, and the others
/// at their Nodes' addresses of the same type.
pub fn list_hosts(spec: &mut Value, api: &Api, known: &Host, address: &str) {
    let given =
        api.node(&known.name).and_then(|node| node.status.addresses.iter().find(|entry| entry.address == address));
    let entry = |(name, node): (&String, &Whole<Node>)| {
        let alike = node.status.addresses.iter().find(|entry| given.is_some_and(|given| given.kind == entry.kind));
        let other = alike.map(|entry| entry.address.as_str()).or(node.internal_address()).unwrap_or(name);
        json!({"name": name, "address": if *name == known.name { address } else { other }})
    };
    let is_control_plane = |(_, node): &(&String, &Whole<Node>)| node.metadata.label(CONTROL_PLANE_LABEL).is_some();
    let (control_plane_nodes, workers): (Vec<_>, Vec<_>) = api.nodes.iter().partition(is_control_plane);
    spec["controlPlane"] = json!({"hosts": control_plane_nodes.into_iter().map(entry).collect::<Vec<_>>()});
    if !workers.is_empty() {
        spec["pools"] = json!([{"name": "workers", "hosts": workers.into_iter().map(entry).collect::<Vec<_>>()}]);
    }
}
