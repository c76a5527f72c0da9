//! Renders the kubelet and kube-proxy. Their configuration files are completed from the host's facts.

use kubestead_spec::facts::Facts;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Component, Configured, Leaf, NodeSpec};
use serde_json::{Value, json};

use crate::probe::api_gates;
use crate::unit::{Service, open_files};
use crate::{Error, Files, Probe, config_file};

/// Gives `config` the keys of `defaults` that it lacks, at any depth.
pub fn fill(config: &mut Value, defaults: Value) {
    if let (Value::Object(config), Value::Object(defaults)) = (config, defaults) {
        for (key, default) in defaults {
            match config.get_mut(&key) {
                Some(set) => fill(set, default),
                None => drop(config.insert(key, default)),
            }
        }
    }
}

fn configured(
    component: Component,
    process: &Configured,
    defaults: Value,
    files: &mut Files,
) -> Result<Service, Error> {
    let mut config = Some(process.config.clone()).filter(Value::is_object).ok_or(Error::Config(component))?;
    fill(&mut config, defaults);
    config.sort_all_objects();
    let path = config_file(files, &format!("{component}.json"), format!("{config:#}\n"));
    let mut service = Service::new(component, &process.flags);
    // These taints apply only when the Node is created, so a change to them is no reason to restart.
    if let Some(taints) = config.get_mut("registerWithTaints") {
        *taints = json!([]);
        service.counts_as = Some((path.clone(), format!("{config:#}\n")));
    }
    service.arguments.insert(0, format!("--config={path}"));
    Ok(service)
}

/// Gives a kubelet its node's name and address. A name server at 0.0.0.0 is the node itself.
fn on_node(process: &Configured, spec: &NodeSpec) -> Configured {
    let mut process = process.clone();
    process.flags.entry("hostname-override".into()).or_insert(spec.name.to_string().into());
    process.flags.entry("node-ip".into()).or_insert(spec.address.to_string().into());
    if let Some(servers) = process.config.get_mut("clusterDNS").and_then(Value::as_array_mut) {
        for server in servers {
            if *server == "0.0.0.0" {
                *server = json!(spec.address);
            }
        }
    }
    process
}

pub(crate) fn kubelet(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Result<Option<Service>, Error> {
    let Some(kubelet) = &spec.components.kubelet else { return Ok(None) };
    let resolvers = facts.resolvers.iter().map(|resolver| format!("nameserver {resolver}\n")).collect();
    let resolvers = config_file(files, "resolv.conf", resolvers);
    let mut defaults = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": if facts.cgroup_v2 { "systemd" } else { "cgroupfs" },
        "failSwapOn": spec.host.swap_off,
        "maxOpenFiles": open_files(facts),
        "resolvConf": resolvers,
        "kubeReserved": {
            "cpu": format!("{}m", kubelet.reserve.millicores.min(facts.cpus * 500)),
            "memory": format!("{}Mi", kubelet.reserve.memory_mib.min(facts.memory_mib / 2)),
        },
    });
    if (kubelet.reserve.millicores, kubelet.reserve.memory_mib) == (0, 0) {
        defaults.as_object_mut().map(|all| all.shift_remove("kubeReserved"));
    }
    if !facts.may_raise_limits {
        defaults["oomScoreAdj"] = 0.into();
    }
    if facts.shared_kernel {
        // The disk belongs to another machine. With thresholds in percent, a large and fairly full disk would make the
        // kubelet evict every pod, and garbage-collect images that cannot be pulled again.
        defaults["evictionHard"] =
            json!({"memory.available": "100Mi", "nodefs.available": "256Mi", "imagefs.available": "256Mi"});
        defaults["imageGCHighThresholdPercent"] = 100.into();
    }
    if !facts.cgroup_v2 && spec.kubernetes.minor >= 35 {
        defaults["failCgroupV1"] = false.into();
    }
    let mut service = configured(Component::Kubelet, &on_node(&kubelet.process, spec), defaults, files)?;
    if let Some(certificates) = &spec.certificates
        && spec.has_leaf(Leaf::KubeletServer)
    {
        service.needs.push(Leaf::KubeletServer.cert_path());
        // A shorter lifetime replaces the kubelet's certificates, which the kubelet loads only when it starts. This
        // variable changes the fingerprint, and so restarts it.
        service.settings.push(format!("Environment=KUBESTEAD_LEAF_LIFETIME={}", certificates.lifetime));
    }
    service.notifies = true;
    service.rereads.push(resolvers);
    let runtime = if spec.components.containerd.is_some() { "containerd" } else { "the container runtime" };
    service.gates.extend(spec.components.runtime_socket().map(|socket| Probe::Runtime(socket.into()).for_(runtime)));
    // An external runtime has no unit of ours that would show it is down, so the kubelet's health includes it.
    service.health.extend(spec.components.external_runtime.clone().map(|socket| Probe::Runtime(socket).for_(runtime)));
    service.gates.extend(api_gates(spec, None));
    service.health.push(Probe::http(port::KUBELET_HEALTH, "/healthz").for_("its health checks"));
    Ok(Some(service))
}

pub(crate) fn kube_proxy(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Result<Option<Service>, Error> {
    let Some(proxy) = &spec.components.kube_proxy else { return Ok(None) };
    let mut defaults = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "bindAddress": spec.address,
        "hostnameOverride": spec.name,
    });
    if !facts.may_raise_limits {
        defaults["oomScoreAdj"] = 0.into();
    }
    if facts.shared_kernel {
        defaults["conntrack"] = json!({"maxPerCore": 0});
    }
    let mut service = configured(Component::KubeProxy, proxy, defaults, files)?;
    service.gates = api_gates(spec, Some((Leaf::KubeProxy, format!("/api/v1/nodes/{}", spec.name))));
    service.health.push(Probe::http(port::PROXY_HEALTH, "/livez").for_("its rules"));
    Ok(Some(service))
}
