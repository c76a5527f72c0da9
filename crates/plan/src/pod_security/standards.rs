//! A copy of the Pod Security Standards, since a plan must judge pods before there is an API server to ask.

use std::collections::BTreeMap;

use kubestead_k8s::{
    Container, ControllerSpec, CronJobSpec, ObjectMeta, PodSpec, PodTemplateSpec, Profile, SecurityContext, read,
    read_metadata, read_spec,
};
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
/// The types of volume that `restricted` allows, besides `emptyDir` and `persistentVolumeClaim`.
const OTHER_ALLOWED_VOLUMES: [&str; 7] =
    ["configMap", "csi", "downwardAPI", "ephemeral", "image", "projected", "secret"];

fn is_unset_or(value: Option<&str>, allowed: &[&str]) -> bool {
    value.is_none_or(|text| allowed.contains(&text))
}

fn is_unconfined(profile: Option<&Profile>) -> bool {
    profile.is_some_and(|profile| !is_unset_or(profile.kind.as_deref(), &CONFINED_PROFILES))
}

/// Returns the description of the first rule that is broken.
fn first_broken<const N: usize>(rules: [(&'static str, bool); N]) -> Option<&'static str> {
    rules.into_iter().find(|(_, is_broken)| *is_broken).map(|(description, _)| description)
}

/// A pod, or the template of one.
struct Pod<'a> {
    metadata: &'a ObjectMeta,
    spec: &'a PodSpec,
    /// The minor of Kubernetes whose edition of the standards applies.
    minor: u16,
}

impl Pod<'_> {
    /// Returns whether the security context of a container has this property.
    fn any_container(&self, holds: impl Fn(&SecurityContext) -> bool) -> bool {
        self.spec.all_containers().any(|container| holds(&container.security_context))
    }

    /// Returns whether the security context of the pod, or that of a container, has this property.
    fn any_context(&self, holds: impl Fn(&SecurityContext) -> bool) -> bool {
        holds(&self.spec.security_context) || self.any_container(holds)
    }

    fn adds_capability_beyond(&self, allowed: &[&str]) -> bool {
        self.any_container(|context| context.capabilities.add.iter().any(|added| !allowed.contains(&added.as_str())))
    }

    fn has_host_port(&self) -> bool {
        self.spec.all_containers().flat_map(|container| &container.ports).any(|port| port.host_port != 0)
    }

    fn probes_a_host(&self) -> bool {
        let mut handlers = self.spec.all_containers().flat_map(Container::handlers);
        handlers.any(|handler| !handler.http_get.host.is_empty() || !handler.tcp_socket.host.is_empty())
    }

    fn escapes_apparmor(&self) -> bool {
        let is_confined =
            |profile: &str| ["", "runtime/default"].contains(&profile) || profile.starts_with("localhost/");
        let mut annotations = self.metadata.annotations.iter();
        annotations.any(|(key, value)| key.starts_with(APPARMOR_ANNOTATION) && !is_confined(value))
            || self.any_context(|context| is_unconfined(context.app_armor_profile.as_ref()))
    }

    fn escapes_selinux(&self) -> bool {
        self.any_context(|context| {
            let options = &context.se_linux_options;
            !SELINUX_TYPES.contains(&options.kind.as_str()) || !options.user.is_empty() || !options.role.is_empty()
        })
    }

    fn has_unsafe_sysctl(&self) -> bool {
        let is_safe = |name: &str| SAFE_SYSCTLS.iter().any(|(safe, since)| name == *safe && self.minor >= *since);
        self.spec.security_context.sysctls.iter().any(|sysctl| !is_safe(&sysctl.name))
    }

    fn unmasks_proc(&self) -> bool {
        self.any_container(|context| !is_unset_or(context.proc_mount.as_deref(), &["Default"]))
    }

    /// Returns whether the pod has its own user namespace, and the standards are those of 1.35 or later, which ask less
    /// of such a pod.
    fn has_user_namespace(&self) -> bool {
        self.minor >= 35 && self.spec.host_users == Some(false)
    }

    /// Returns whether a container is left without a setting that it may also take from the pod.
    fn lacks_setting(&self, is_set: impl Fn(&SecurityContext) -> bool) -> bool {
        !is_set(&self.spec.security_context) && self.any_container(|context| !is_set(context))
    }

    fn may_run_as_root(&self) -> bool {
        self.lacks_setting(|context| context.run_as_non_root.is_some())
            || self.any_context(|context| context.run_as_non_root == Some(false) || context.run_as_user == Some(0))
    }

    fn has_restricted_volume(&self) -> bool {
        self.spec.volumes.iter().any(|volume| {
            let mut types = volume.other_sources.keys();
            volume.host_path.is_some() || types.any(|kind| !OTHER_ALLOWED_VOLUMES.contains(&kind.as_str()))
        })
    }

    fn breach_of_baseline(&self) -> Option<&'static str> {
        let spec = self.spec;
        first_broken([
            ("uses the host's network", spec.host_network),
            ("uses the host's PID or IPC namespace", spec.host_pid || spec.host_ipc),
            ("has a privileged container", self.any_container(|context| context.privileged)),
            ("has a hostPath volume", spec.volumes.iter().any(|volume| volume.host_path.is_some())),
            ("has a hostPort", self.has_host_port()),
            ("adds a capability", self.adds_capability_beyond(&BASELINE_CAPABILITIES)),
            ("names a host in a probe or a hook", self.minor >= 34 && self.probes_a_host()),
            ("turns AppArmor off", self.escapes_apparmor()),
            ("sets SELinux options", self.escapes_selinux()),
            ("unmasks /proc", self.unmasks_proc() && !self.has_user_namespace()),
            ("turns seccomp off", self.any_context(|context| is_unconfined(context.seccomp_profile.as_ref()))),
            ("sets an unsafe sysctl", self.has_unsafe_sysctl()),
            ("is a host process", self.any_context(|context| context.windows_options.host_process)),
        ])
    }

    /// Returns the first rule of `restricted` that the pod breaks. It does not repeat the rules of `baseline`, which
    /// the pod must meet as well.
    fn breach_of_restricted(&self) -> Option<&'static str> {
        let may_escalate = |context: &SecurityContext| context.allow_privilege_escalation != Some(false);
        let drops_all = |context: &SecurityContext| context.capabilities.drop.iter().any(|dropped| dropped == "ALL");
        first_broken([
            ("may run as root", self.may_run_as_root() && !self.has_user_namespace()),
            ("allows privilege escalation", self.any_container(may_escalate)),
            ("does not drop all capabilities", self.any_container(|context| !drops_all(context))),
            ("adds a capability", self.adds_capability_beyond(&["NET_BIND_SERVICE"])),
            ("names no seccomp profile", self.lacks_setting(|context| context.seccomp_profile.is_some())),
            ("has a volume of a restricted type", self.has_restricted_volume()),
            ("unmasks /proc", self.unmasks_proc()),
        ])
    }
}

/// Returns the template of the pods that an object of a built-in kind runs, or `None` for a ReplicaSet that is only
/// kept as a former revision of its Deployment.
fn pod_template(kind: &str, object: &Value) -> Option<PodTemplateSpec> {
    match kind {
        "Pod" => Some(read(object)),
        "CronJob" => Some(read_spec::<CronJobSpec>(object).job_template.spec.template),
        _ => {
            let spec: ControllerSpec = read_spec(object);
            let is_former_revision =
                kind == "ReplicaSet" && spec.replicas == Some(0) && !read_metadata(object).owner_references.is_empty();
            (!is_former_revision).then_some(spec.template)
        }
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
        let Some(template) = pod_template(kind, object) else { return };
        let pod = Pod { metadata: &template.metadata, spec: &template.spec, minor };
        let (level, breach) = match (pod.breach_of_baseline(), pod.breach_of_restricted()) {
            (Some(breach), _) => (PodSecurity::Privileged, breach),
            (None, Some(breach)) => (PodSecurity::Baseline, breach),
            (None, None) => return,
        };
        if self.0.get(namespace).is_none_or(|known| level < known.level) {
            let name = read_metadata(object).name;
            self.0.insert(namespace.into(), Need { level, reason: format!("{kind}/{namespace}/{name} {breach}") });
        }
    }
}
