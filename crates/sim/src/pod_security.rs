//! Pods that break one rule of the Pod Security Standards each. The planner and a real API server both judge them.

use kubestead_spec::cluster::PodSecurity::{self, Baseline, Privileged, Restricted};
use serde_json::{Value, json};

use crate::objects::{self, merge};

/// Returns a pod that meets `restricted`, changed by a patch to its `spec` and one to its container.
fn pod(spec: Value, container: Value) -> Value {
    let mut pod = objects::pod("case", None, "true");
    pod["spec"]["securityContext"] = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    pod["spec"]["containers"][0]["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    merge(&mut pod["spec"]["containers"][0], container);
    merge(&mut pod["spec"], spec);
    pod
}

fn with_spec(spec: Value) -> Value {
    pod(spec, json!({}))
}

fn with_container(container: Value) -> Value {
    pod(json!({}), container)
}

fn with_pod_context(context: Value) -> Value {
    with_spec(json!({"securityContext": context}))
}

fn with_context(context: Value) -> Value {
    with_container(json!({"securityContext": context}))
}

fn with_volume(kind: &str, source: Value) -> Value {
    with_spec(json!({"volumes": [{"name": "v", kind: source}]}))
}

fn with_sysctl(name: &str) -> Value {
    with_pod_context(json!({"sysctls": [{"name": name, "value": "1"}]}))
}

fn with_apparmor_annotation(profile: &str) -> Value {
    let mut pod = with_spec(json!({}));
    pod["metadata"]["annotations"] = json!({"container.apparmor.security.beta.kubernetes.io/main": profile});
    pod
}

/// Returns each pod with the strictest level that admits it in Kubernetes 1.34.
pub fn cases() -> Vec<(Value, PodSecurity)> {
    let init = |context: Value| {
        with_spec(json!({"initContainers": [{"name": "init", "image": objects::IMAGE, "securityContext": context}]}))
    };
    let own_context = json!({"runAsNonRoot": true, "seccompProfile": {"type": "Localhost", "localhostProfile": "a"}});
    let cases = [
        ("plain", with_spec(json!({})), Restricted),
        ("own-context", pod(json!({"securityContext": null}), json!({"securityContext": own_context})), Restricted),
        ("claim", with_volume("persistentVolumeClaim", json!({"claimName": "a"})), Restricted),
        ("image", with_volume("image", json!({"reference": objects::IMAGE})), Restricted),
        ("port", with_container(json!({"ports": [{"containerPort": 80, "hostPort": 0}]})), Restricted),
        ("probe", with_container(json!({"livenessProbe": {"tcpSocket": {"port": 80}}})), Restricted),
        ("low-ports", with_context(json!({"capabilities": {"add": ["NET_BIND_SERVICE"]}})), Restricted),
        ("safe-sysctl", with_sysctl("net.ipv4.tcp_rmem"), Restricted),
        ("selinux-type", with_context(json!({"seLinuxOptions": {"type": "container_engine_t"}})), Restricted),
        ("apparmor-profile", with_apparmor_annotation("localhost/own"), Restricted),
        ("any-user", with_pod_context(json!({"runAsNonRoot": null})), Baseline),
        ("may-be-root", with_context(json!({"runAsNonRoot": false})), Baseline),
        ("root", with_pod_context(json!({"runAsUser": 0})), Baseline),
        ("escalation", with_context(json!({"allowPrivilegeEscalation": null})), Baseline),
        ("keeps-capabilities", with_context(json!({"capabilities": {"drop": ["KILL"]}})), Baseline),
        ("usual-capability", with_context(json!({"capabilities": {"add": ["CHOWN"]}})), Baseline),
        ("no-seccomp", with_pod_context(json!({"seccompProfile": null})), Baseline),
        ("nfs", with_volume("nfs", json!({"server": "nfs.test", "path": "/"})), Baseline),
        ("plain-init", init(json!({})), Baseline),
        ("host-network", with_spec(json!({"hostNetwork": true})), Privileged),
        ("host-pid", with_spec(json!({"hostPID": true})), Privileged),
        ("host-ipc", with_spec(json!({"hostIPC": true})), Privileged),
        ("host-path", with_volume("hostPath", json!({"path": "/srv"})), Privileged),
        ("host-port", with_container(json!({"ports": [{"containerPort": 80, "hostPort": 8080}]})), Privileged),
        ("privileged-init", init(json!({"privileged": true})), Privileged),
        ("raw-sockets", with_context(json!({"capabilities": {"add": ["NET_RAW"]}})), Privileged),
        (
            "probe-host",
            with_container(json!({"startupProbe": {"tcpSocket": {"host": "a.test", "port": 80}}})),
            Privileged,
        ),
        (
            "hook-host",
            with_container(json!({"lifecycle": {"preStop": {"httpGet": {"host": "a.test", "port": 80}}}})),
            Privileged,
        ),
        ("apparmor-off", with_pod_context(json!({"appArmorProfile": {"type": "Unconfined"}})), Privileged),
        ("apparmor-annotation", with_apparmor_annotation("unconfined"), Privileged),
        ("selinux-other-type", with_context(json!({"seLinuxOptions": {"type": "spc_t"}})), Privileged),
        ("selinux-user", with_pod_context(json!({"seLinuxOptions": {"user": "system_u"}})), Privileged),
        (
            "unmasked",
            pod(json!({"hostUsers": false}), json!({"securityContext": {"procMount": "Unmasked"}})),
            Privileged,
        ),
        ("seccomp-off", with_context(json!({"seccompProfile": {"type": "Unconfined"}})), Privileged),
        ("unsafe-sysctl", with_sysctl("net.core.somaxconn"), Privileged),
    ];
    let named = |(name, mut pod, level): (&str, Value, PodSecurity)| {
        pod["metadata"]["name"] = name.into();
        (pod, level)
    };
    cases.into_iter().map(named).collect()
}

/// Returns a Deployment that needs a privileged namespace, and has no pod at the moment.
pub fn idle_host_deployment(namespace: &str) -> Value {
    let labels = json!({"app": "idle"});
    let template = json!({"metadata": {"labels": labels}, "spec": with_spec(json!({"hostIPC": true}))["spec"]});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": "idle"},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": template},
    })
}
