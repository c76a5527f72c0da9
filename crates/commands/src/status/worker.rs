//! The status of one worker, taken on that worker. It may ask no other agent, and reads only its own Node.

use anyhow::Result;
use jiff::Timestamp;
use kubestead_k8s::{Node, Whole};
use kubestead_kubeapi::Config;
use kubestead_plan::{Api, Machine, MachineState, Observed, health};
use kubestead_protocol::call;
use kubestead_spec::Name;
use kubestead_sys::process;

use super::{Status, encryption, nodes};
use crate::on_node::{ThisNode, kubelet_config};

async fn own_node_object(name: &Name) -> Result<Api> {
    let client = Config::from_kubeconfig(&kubelet_config())?.connect().await?;
    let node = client.get_as::<Whole<Node>>(&format!("/api/v1/nodes/{name}")).await?;
    let nodes = node.map(|node| (name.to_string(), node)).into_iter().collect();
    Ok(Api { nodes, takes_pods: true, ..Api::default() })
}

pub(crate) async fn worker_status() -> Result<Status> {
    let mut own = ThisNode::connect().await?;
    let name = own.enrolment.name.clone();
    let report = own.agent.ask(&call::report(None), process::QUICK).await?;
    let mut problems = health::of_report(&name, &report);
    let observed = Observed {
        at: Timestamp::now(),
        machines: [(name.clone(), Machine::new(report.status.address, MachineState::Reporting(report)))].into(),
        roster: own.roster().await.ok(),
        api: own_node_object(&name).await.map_err(|error| format!("{error:#}")),
        ..Observed::default()
    };
    if problems.is_empty() {
        problems = health::problems(&observed, std::slice::from_ref(&name));
    }
    let pool = observed.roster.as_ref().and_then(|roster| roster.members.get(&name)?.pool.as_ref());
    let mut node = nodes::one(&observed, &name, pool);
    node.role = "worker";
    node.healthy = problems.is_empty();
    Ok(Status {
        healthy: problems.is_empty(),
        exists: true,
        problems,
        nodes: vec![node],
        encryption: observed.roster.as_ref().map(encryption::of),
        certificates: nodes::certificates(&observed),
        warnings: nodes::disk_warnings(&observed),
        repairs: nodes::repairs(&observed),
        only_node: Some(name),
        at: observed.at,
        ..Status::default()
    })
}
