//! containerd, and the CNI configuration that it reads.

use kubestead_spec::facts::Facts;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, Flags, NodeSpec, PodNetwork};
use serde_json::{Value, json};

use crate::unit::Service;
use crate::{Files, Probe, config_file};

const CNI_FOLDER: &str = "cni";

pub(crate) fn service(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Option<Service> {
    let containerd = spec.components.containerd.as_ref()?;
    let version = spec.binary("containerd").map_or((2, 1), |binary| binary.series());
    let config = toml::to_string(&config(version, &containerd.sandbox_image, facts))
        .expect("the value is a table without nulls");
    let path = config_file(files, "containerd.toml", config);
    let mut service = Service::new(Component::Containerd, &Flags::from([("config".into(), path)]));
    service.notifies = true;
    // The shims outlive the daemon, and the pods with them.
    service.settings.extend(["KillMode=process", "Delegate=yes", "TasksMax=infinity"].map(String::from));
    service.settings.push(format!("Environment=PATH={}:{}", layout::BIN, layout::SYSTEM_PATH));
    service.health.push(Probe::Socket(layout::CONTAINERD_SOCKET.into()).for_("its socket"));
    if let Some(network) = spec.network {
        let name = format!("{CNI_FOLDER}/10-kubestead.conflist");
        service.needs.push(format!("{}/{name}", layout::CONFIG));
        if let Some(mtu) = facts.pod_mtu() {
            config_file(files, &name, format!("{:#}\n", cni(network, mtu)));
        }
    }
    Some(service)
}

fn config(version: (u32, u32), sandbox_image: &str, facts: &Facts) -> Value {
    let mut runtime = json!({
        "restrict_oom_score_adj": !facts.may_raise_limits,
        "cni": {"conf_dir": format!("{}/{CNI_FOLDER}", layout::CONFIG)},
        "containerd": {"runtimes": {"runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": {"SystemdCgroup": facts.cgroup_v2},
        }}},
    });
    if facts.shared_kernel {
        // Profiles are the kernel's, and so not a container's to load.
        runtime["disable_apparmor"] = true.into();
    }
    if version >= (2, 1) {
        runtime["cni"]["bin_dirs"] = json!([layout::BIN]);
    } else {
        runtime["cni"]["bin_dir"] = layout::BIN.into();
    }
    if version < (2, 0) {
        runtime["sandbox_image"] = sandbox_image.into();
        return json!({"version": 2, "plugins": {"io.containerd.grpc.v1.cri": runtime}});
    }
    json!({"version": 3, "plugins": {
        "io.containerd.cri.v1.runtime": runtime,
        "io.containerd.cri.v1.images": {"pinned_images": {"sandbox": sandbox_image}},
    }})
}

/// Pods are routed, not bridged, so Services work between neighbours without `br_netfilter`.
fn cni(network: PodNetwork, mtu: u32) -> Value {
    json!({"cniVersion": "1.0.0", "name": "kubestead", "plugins": [
        {"type": "ptp", "mtu": mtu, "ipMasq": false, "ipam": {
            "type": "host-local",
            // In memory, so that a power cut frees the addresses of the pods that it ends.
            "dataDir": "/run/kubestead/ipam",
            "ranges": [[{"subnet": network.range}]],
            "routes": [{"dst": "0.0.0.0/0"}],
        }},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]})
}
