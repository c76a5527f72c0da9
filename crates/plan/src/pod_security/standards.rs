//! A copy of the Pod Security Standards, since a plan must judge pods before there is an API server to ask.

use std::collections::BTreeMap;

use kubestead_spec::cluster::PodSecurity;
use serde_json::Value;

/// Each kind that runs pods, with the API path that lists it. An owner comes before the objects that it creates, so
/// that a plan names the object that the user knows.
pub const WORKLOAD_LISTS: [(&str, &str); 8] = [
    ("Deployment", "/apis/apps/v1/deployments"),
    ("StatefulSet", "/apis/apps/v1/statefulsets"),
    ("DaemonSet", "/apis/apps/v1/daemonsets"),
    ("CronJob", "/apis/batch/v1/cronjobs"),
    ("ReplicationController", "/api/v1/replicationcontrollers"),
    ("ReplicaSet", "/apis/apps/v1/replicasets"),
    ("Job", "/apis/batch/v1/jobs"),
    ("Pod", "/api/v1/pods"),
];

const BASELINE_CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
/// Each safe sysctl, with the first minor that allows it.
const SAFE_SYSCTLS: [(&str, u16); 12] = [
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
];
const SELINUX_TYPES: [&str; 5] = ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"];
const CONFINED_PROFILES: [&str; 2] = ["RuntimeDefault", "Localhost"];
const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";
const RESTRICTED_VOLUMES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];
/// The places in a container that can make the kubelet call a host.
const HANDLERS: [&str; 5] =
    ["/livenessProbe", "/readinessProbe", "/startupProbe", "/lifecycle/postStart", "/lifecycle/preStop"];

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn is_one_of(value: &Value, allowed: &[&str]) -> bool {
    value.as_str().is_some_and(|text| allowed.contains(&text))
}

fn is_unset_or(value: &Value, allowed: &[&str]) -> bool {
    value.is_null() || is_one_of(value, allowed)
}

/// Returns the description of the first rule that is broken.
fn first_broken<const N: usize>(rules: [(&'static str, bool); N]) -> Option<&'static str> {
    rules.into_iter().find(|(_, is_broken)| *is_broken).map(|(description, _)| description)
}

/// A pod, or the template of one.
struct Pod<'a> {
    annotations: &'a Value,
    spec: &'a Value,
    /// The minor of Kubernetes whose edition of the standards applies.
    minor: u16,
}

impl<'a> Pod<'a> {
    fn containers(&self) -> impl Iterator<Item = &'a Value> {
        ["containers", "initContainers", "ephemeralContainers"].into_iter().flat_map(|list| items(&self.spec[list]))
    }

    /// Returns whether the security context of a container has this property.
    fn any_container(&self, holds: impl Fn(&Value) -> bool) -> bool {
        self.containers().any(|container| holds(&container["securityContext"]))
    }

    /// Returns whether the security context of the pod, or that of a container, has this property.
    fn any_context(&self, holds: impl Fn(&Value) -> bool) -> bool {
        holds(&self.spec["securityContext"]) || self.any_container(holds)
    }

    fn adds_capability_beyond(&self, allowed: &[&str]) -> bool {
        self.any_container(|context| items(&context["capabilities"]["add"]).iter().any(|one| !is_one_of(one, allowed)))
    }

    fn has_host_port(&self) -> bool {
        let mut ports = self.containers().flat_map(|container| items(&container["ports"]));
        ports.any(|port| port["hostPort"].as_i64().is_some_and(|number| number != 0))
    }

    fn probes_a_host(&self) -> bool {
        let mut handlers =
            self.containers().flat_map(|container| HANDLERS.iter().filter_map(|place| container.pointer(place)));
        handlers.any(|handler| ["httpGet", "tcpSocket"].iter().any(|way| !is_unset_or(&handler[way]["host"], &[""])))
    }

    fn escapes_apparmor(&self) -> bool {
        let is_confined =
            |profile: &str| ["", "runtime/default"].contains(&profile) || profile.starts_with("localhost/");
        let mut annotations = self.annotations.as_object().into_iter().flatten();
        annotations.any(|(key, value)| key.starts_with(APPARMOR_ANNOTATION) && !value.as_str().is_none_or(is_confined))
            || self.any_context(|context| !is_unset_or(&context["appArmorProfile"]["type"], &CONFINED_PROFILES))
    }

    fn escapes_selinux(&self) -> bool {
        self.any_context(|context| {
            let options = &context["seLinuxOptions"];
            !is_unset_or(&options["type"], &SELINUX_TYPES)
                || !is_unset_or(&options["user"], &[""])
                || !is_unset_or(&options["role"], &[""])
        })
    }

    fn has_unsafe_sysctl(&self) -> bool {
        let is_safe = |name: &Value| SAFE_SYSCTLS.iter().any(|(safe, since)| name == safe && self.minor >= *since);
        items(&self.spec["securityContext"]["sysctls"]).iter().any(|sysctl| !is_safe(&sysctl["name"]))
    }

    fn unmasks_proc(&self) -> bool {
        self.any_container(|context| !is_unset_or(&context["procMount"], &["Default"]))
    }

    /// Returns whether the pod has its own user namespace, and the standards are those of 1.35 or later, which ask less
    /// of such a pod.
    fn has_user_namespace(&self) -> bool {
        self.minor >= 35 && self.spec["hostUsers"] == false
    }

    /// Returns whether a container is left without a setting that it may also take from the pod.
    fn lacks_setting(&self, name: &str) -> bool {
        self.spec["securityContext"][name].is_null() && self.any_container(|context| context[name].is_null())
    }

    fn breach_of_baseline(&self) -> Option<&'static str> {
        let spec = self.spec;
        first_broken([
            ("uses the host's network", spec["hostNetwork"] == true),
            ("uses the host's PID or IPC namespace", spec["hostPID"] == true || spec["hostIPC"] == true),
            ("has a privileged container", self.any_container(|context| context["privileged"] == true)),
            ("has a hostPath volume", items(&spec["volumes"]).iter().any(|volume| !volume["hostPath"].is_null())),
            ("has a hostPort", self.has_host_port()),
            ("adds a capability", self.adds_capability_beyond(&BASELINE_CAPABILITIES)),
            ("names a host in a probe or a hook", self.minor >= 34 && self.probes_a_host()),
            ("turns AppArmor off", self.escapes_apparmor()),
            ("sets SELinux options", self.escapes_selinux()),
            ("unmasks /proc", self.unmasks_proc() && !self.has_user_namespace()),
            (
                "turns seccomp off",
                self.any_context(|context| !is_unset_or(&context["seccompProfile"]["type"], &CONFINED_PROFILES)),
            ),
            ("sets an unsafe sysctl", self.has_unsafe_sysctl()),
            ("is a host process", self.any_context(|context| context["windowsOptions"]["hostProcess"] == true)),
        ])
    }

    /// Returns the first rule of `restricted` that the pod breaks. It does not repeat the rules of `baseline`, which
    /// the pod must meet as well.
    fn breach_of_restricted(&self) -> Option<&'static str> {
        let is_other_source = |(key, source): (&String, &Value)| {
            key != "name" && !source.is_null() && !RESTRICTED_VOLUMES.contains(&key.as_str())
        };
        let mut volume_fields = items(&self.spec["volumes"]).iter().filter_map(Value::as_object).flatten();
        let may_be_root = self.lacks_setting("runAsNonRoot")
            || self.any_context(|context| context["runAsNonRoot"] == false || context["runAsUser"] == 0);
        let drops_all = |context: &Value| items(&context["capabilities"]["drop"]).iter().any(|one| one == "ALL");
        first_broken([
            ("may run as root", may_be_root && !self.has_user_namespace()),
            ("allows privilege escalation", self.any_container(|context| context["allowPrivilegeEscalation"] != false)),
            ("does not drop all capabilities", self.any_container(|context| !drops_all(context))),
            ("adds a capability", self.adds_capability_beyond(&["NET_BIND_SERVICE"])),
            ("names no seccomp profile", self.lacks_setting("seccompProfile")),
            ("has a volume of a restricted type", volume_fields.any(is_other_source)),
            ("unmasks /proc", self.unmasks_proc()),
        ])
    }
}

/// The least strict workload of a namespace.
#[derive(Debug, Clone, PartialEq)]
pub struct Need {
    /// The strictest level that admits its pods.
    pub level: PodSecurity,
    /// Text that names the workload and the rule that it breaks. It quotes no value, since a value may have been
    /// encrypted.
    pub reason: String,
}

/// What workloads need, by their namespaces. A namespace whose workloads all meet `restricted` is not listed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Needs(pub BTreeMap<String, Need>);

impl Needs {
    /// Records the level that one object of a built-in kind needs. An object that runs no pods changes nothing.
    pub fn add(&mut self, kind: &str, namespace: &str, object: &Value, minor: u16) {
        let is_former_revision =
            object["spec"]["replicas"] == 0 && !items(&object["metadata"]["ownerReferences"]).is_empty();
        let template = match kind {
            "Pod" => object,
            "CronJob" => &object["spec"]["jobTemplate"]["spec"]["template"],
            "ReplicaSet" if is_former_revision => return,
            _ => &object["spec"]["template"],
        };
        if !template["spec"].is_object() {
            return;
        }
        let pod = Pod { annotations: &template["metadata"]["annotations"], spec: &template["spec"], minor };
        let (level, breach) = match (pod.breach_of_baseline(), pod.breach_of_restricted()) {
            (Some(breach), _) => (PodSecurity::Privileged, breach),
            (None, Some(breach)) => (PodSecurity::Baseline, breach),
            (None, None) => return,
        };
        if self.0.get(namespace).is_none_or(|known| level < known.level) {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            self.0.insert(namespace.into(), Need { level, reason: format!("{kind}/{namespace}/{name} {breach}") });
        }
    }
}
