//! The machines' addresses and IDs, for other tools.

pub mod monitoring;

use std::net::Ipv4Addr;

use anyhow::Result;
use kubestead_engine::Run;
use kubestead_engine::observe::{observe_machines, observe_provider};
use kubestead_spec::cluster::{NodeDecl, Provider};
use kubestead_spec::{ClusterId, Name};
use serde::Serialize;
use serde_json::{Map, Value, json};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Export {
    pub cluster: Name,
    pub id: Option<ClusterId>,
    pub network_id: Option<String>,
    /// The load balancer's `id` and `address`.
    pub load_balancer: Option<Value>,
    pub nodes: Vec<ExportedNode>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExportedNode {
    pub name: Name,
    pub role: &'static str,
    pub pool: Option<Name>,
    pub takes_pods: bool,
    /// The node's address in the cluster.
    pub address: Option<Ipv4Addr>,
    /// The host that SSH connects to.
    pub host: Option<String>,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub id: Option<String>,
    pub provider_id: Option<String>,
    pub volume_id: Option<String>,
}

impl Export {
    /// Returns an Ansible inventory, with Kubespray's groups and variables, and a group for each pool.
    pub fn inventory(&self) -> Value {
        let mut hosts = Map::new();
        let mut groups = json!({
            "kube_control_plane": {"hosts": {}},
            "etcd": {"hosts": {}},
            "kube_node": {"hosts": {}},
            "calico_rr": {"hosts": {}},
        });
        for node in &self.nodes {
            let name = node.name.as_str();
            let is_control_plane = node.pool.is_none();
            let mut variables = json!({
                "ansible_host": node.host,
                "ansible_user": node.user,
                "ansible_port": node.port,
                "ip": node.address,
                "etcd_member_name": is_control_plane.then_some(name),
            });
            if let Some(all) = variables.as_object_mut() {
                all.retain(|_, value| !value.is_null());
            }
            hosts.insert(name.into(), variables);
            let own =
                [("kube_control_plane", is_control_plane), ("etcd", is_control_plane), ("kube_node", node.takes_pods)];
            let own = own.into_iter().filter(|(_, is_in)| *is_in).map(|(group, _)| group.to_owned());
            for group in own.chain(node.pool.iter().map(|pool| format!("pool_{pool}").replace('-', "_"))) {
                groups[group]["hosts"][name] = json!({});
            }
        }
        groups["k8s_cluster"] = json!({"children": {"kube_control_plane": {}, "kube_node": {}, "calico_rr": {}}});
        json!({"all": {"hosts": hosts, "children": groups}})
    }
}

/// Describes the file's nodes that have a machine, and the nodes that have joined by a token.
pub async fn export(run: &Run) -> Result<Export> {
    let cluster = run.cluster();
    let has_joiners = cluster.spec.pools.iter().any(|pool| cluster.takes_tokens(pool));
    // A cloud knows its machines' addresses, so their agents need not be asked.
    let observed = if cluster.spec.provider.borrows() || has_joiners {
        observe_machines(run).await?
    } else {
        observe_provider(run).await?
    };
    run.require_existing(&observed)?;
    run.require_ours(&observed)?;
    let cloud_state = observed.cloud_state.as_ref();
    let ssh = if let Provider::Ssh(ssh) = &cluster.spec.provider { Some(ssh) } else { None };
    let export = |node: NodeDecl<'_>| {
        let address = observed.machines.get(&node.name)?.address;
        let server = cloud_state.and_then(|cloud_state| cloud_state.servers.get(&node.name));
        let public = server.and_then(|server| server.public).or(address).map(|address| address.to_string());
        Some(ExportedNode {
            role: if node.is_control_plane() { "control-plane" } else { "worker" },
            pool: node.pool.map(|pool| pool.name.clone()),
            takes_pods: !node.is_control_plane() || cluster.control_plane_runs_workloads(),
            address,
            host: node.host.map(|host| host.address.clone()).or(public),
            user: node.host.and_then(|host| host.user.clone().or(ssh?.user.clone())).or(server.map(|_| "root".into())),
            port: node.host.and_then(|host| host.port.or(ssh?.port)),
            id: server.map(|server| server.id.clone()),
            provider_id: server.map(|server| server.provider_id.clone()),
            volume_id: cloud_state.and_then(|cloud_state| Some(cloud_state.volumes.get(&node.name)?.id.clone())),
            name: node.name,
        })
    };
    Ok(Export {
        cluster: cluster.name().clone(),
        id: observed.owner,
        network_id: cloud_state.and_then(|cloud_state| cloud_state.network_id.clone()),
        load_balancer: cloud_state
            .and_then(|cloud_state| cloud_state.balancer.as_ref())
            .map(|own| json!({"id": own.id, "address": own.address})),
        nodes: observed.nodes(cluster).into_iter().filter_map(export).collect(),
    })
}
