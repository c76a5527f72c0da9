//! Removes outdated checkpoints of the kubelet, which record the CPUs and memory that each pod has. The kubelet does
//! not start with a checkpoint from another policy.

use anyhow::Result;
use kubestead_spec::layout::KUBELET_DATA;
use kubestead_spec::node::NodeSpec;
use kubestead_sys::files;
use serde_json::Value;

use crate::Root;

pub(super) fn keep(root: &Root, spec: &NodeSpec) -> Result<()> {
    let Some(kubelet) = spec.components.kubelet.as_ref().map(|kubelet| &kubelet.process) else { return Ok(()) };
    for kind in ["cpu", "memory"] {
        let flag = kubelet.flags.get(&format!("{kind}-manager-policy"));
        let field = format!("{kind}ManagerPolicy");
        let policy = flag.map(|flag| flag.last()).or(kubelet.config[field].as_str()).unwrap_or("none");
        let path = root.at(KUBELET_DATA).join(format!("{kind}_manager_state"));
        let record: Value = files::read(&path)?.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        if let Some(old) = record["policyName"].as_str().filter(|old| !old.eq_ignore_ascii_case(policy)) {
            files::remove(&path)?;
            tracing::info!("removed the kubelet's record of the {kind} policy {old}");
        }
    }
    Ok(())
}
