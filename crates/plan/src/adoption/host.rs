//! Reads a host's settings from kubeadm's files and processes.

use std::collections::BTreeMap;

use kubestead_k8s::{Container, PodSpec, VolumeMount, read_spec};
use kubestead_render::fill;
use kubestead_spec::cluster::Domain;
use kubestead_spec::kubeadm::{KUBELET_CONFIG, MANIFESTS, Reading, manifest};
use kubestead_spec::layout::{self, PKI};
use kubestead_spec::node::{Authority, Component, Flags, Leaf};
use kubestead_spec::yaml;
use serde_json::{Value, json};

use crate::Refusal;
use kubestead_pki::Certificate;

pub(super) const ENCRYPTION: &str = "encryption-provider-config";

const VOLUME_PLUGINS: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/";
/// The controller manager's upstream defaults that an adopted cluster keeps. With our values, it would delete finished
/// pods and miss FlexVolume drivers.
const DEFAULTS: [(&str, &str); 2] =
    [("terminated-pod-gc-threshold", "12500"), ("flex-volume-plugin-dir", VOLUME_PLUGINS)];

#[derive(Debug, Clone)]
pub struct Host {
    /// The name of the host's Node.
    pub name: String,
    /// The versions that the API server and etcd report, on a control-plane node.
    pub api_version: Option<String>,
    pub etcd_version: Option<String>,
    pub(super) reading: Reading,
    /// The flags of the kubelet and of the static pods. Paths inside a pod are translated to paths on the host.
    pub(super) flags: BTreeMap<Component, Flags>,
    /// The names of the environment variables that each static pod sets.
    pub(super) variables: Vec<(Component, String)>,
    /// The kubelet's configuration, with explicit values for those of the kubelet's defaults that differ from ours.
    pub(super) config: Value,
}

pub fn files_to_read() -> Vec<String> {
    let authorities = Authority::ALL.into_iter().flat_map(|authority| [authority.trust_path(), authority.key_path()]);
    let others = [format!("{PKI}/sa.key"), format!("{PKI}/sa.pub"), Leaf::ApiServer.cert_path(), KUBELET_CONFIG.into()];
    authorities.chain(others).collect()
}

/// Parses a YAML mapping. The parser's error is dropped, because its message could quote a secret key.
pub(super) fn document(text: &str) -> Option<Value> {
    yaml::typed(yaml::parse_generated(text).ok()?.first()?).ok().filter(Value::is_object)
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Parses command-line flags of the forms `--name=value`, `--name value` and `--name`.
fn flags<'a>(words: impl Iterator<Item = &'a str>) -> Vec<(String, String)> {
    let mut words = words.peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else { continue };
        let apart = || (flag, words.next_if(|next| !next.starts_with('-')).unwrap_or("true"));
        let (name, value) = flag.split_once('=').unwrap_or_else(apart);
        flags.push((name.replace('_', "-"), value.to_owned()));
    }
    flags
}

/// Gathers the values of each flag in their order. A value that only repeats the one before it is dropped.
fn by_name(list: Vec<(String, String)>) -> Flags {
    let mut flags = Flags::new();
    for (name, value) in list {
        match flags.get_mut(&name) {
            Some(earlier) if earlier.last() == value => {}
            Some(earlier) => earlier.push(value),
            None => drop(flags.insert(name, value.into())),
        }
    }
    flags
}

/// Translates a path inside a static pod to the path on its host. Any other value is returned unchanged.
fn on_host(pod: &PodSpec, container: &Container, value: String) -> String {
    let leads = |mount: &VolumeMount| {
        let rest = value.strip_prefix(mount.mount_path.trim_end_matches('/'))?;
        let volume = pod.volumes.iter().find(|volume| volume.name == mount.name)?;
        let folder = volume.host_path.as_ref()?.path.trim_end_matches('/');
        (rest.is_empty() || rest.starts_with('/')).then(|| (rest.len(), format!("{folder}{rest}")))
    };
    let nearest = container.volume_mounts.iter().filter_map(leads).min();
    nearest.map_or(value.clone(), |(_, path)| path)
}

/// Removes the fields that kubeadm writes out although they are not set. Returns whether anything is left of `value`.
fn drop_unset(value: &mut Value, is_logging: bool) -> bool {
    match value {
        Value::Object(block) => {
            block.retain(|key, value| drop_unset(value, is_logging || key == "logging"));
            !block.is_empty()
        }
        _ => !(value.is_null() || *value == "0s" || (is_logging && (*value == 0 || *value == "0"))),
    }
}

fn kubelet_config(mut config: Value) -> Value {
    drop_unset(&mut config, false);
    let defaults = json!({
        "cgroupDriver": "cgroupfs",
        "resolvConf": "/etc/resolv.conf",
        "volumePluginDir": VOLUME_PLUGINS,
        "kubeReserved": {"cpu": "0", "memory": "0"},
    });
    fill(&mut config, defaults);
    if config["evictionHard"].is_object() && config["mergeDefaultEvictionSettings"] != true {
        fill(&mut config["evictionHard"], json!({"memory.available": "0%"}));
    }
    config
}

impl Host {
    pub fn parse(reading: Reading) -> Result<Self, Refusal> {
        let unreadable = |path: &str| Refusal::new(format!("{path} cannot be read as YAML"), "mend that file");
        let config = reading.file(KUBELET_CONFIG).ok_or_else(|| {
            Refusal::new(
                format!("it is no node of kubeadm's: it lacks {KUBELET_CONFIG}"),
                "list only the cluster's hosts",
            )
        })?;
        let mut config = kubelet_config(document(config).ok_or_else(|| unreadable(KUBELET_CONFIG))?);
        let kubelet = reading.kubelet.as_ref().ok_or_else(|| {
            Refusal::new("its kubelet.service does not run", "only a healthy node is adopted; start that")
        })?;
        let mut lists = vec![(Component::Kubelet, flags(kubelet.iter().map(String::as_str)))];
        let mut variables = Vec::new();
        for (component, path) in Component::CONTROL_PLANE.map(|component| (component, manifest(component))) {
            let Some(text) = reading.file(&path) else { continue };
            let pod: PodSpec = read_spec(&document(text).ok_or_else(|| unreadable(&path))?);
            let container = pod.containers.first().cloned().unwrap_or_default();
            let given = flags(container.command.iter().chain(&container.args).map(String::as_str));
            let translated = given.into_iter().map(|(name, value)| (name, on_host(&pod, &container, value)));
            lists.push((component, translated.collect()));
            variables.extend(container.env.into_iter().map(|variable| (component, variable.name)));
        }
        let mut all: BTreeMap<Component, Flags> =
            lists.into_iter().map(|(component, list)| (component, by_name(list))).collect();
        // The cluster file has one field for the domain, whether the kubelet takes it from a flag or from its
        // configuration.
        if let Some(domain) = all.get_mut(&Component::Kubelet).and_then(|flags| flags.remove("cluster-domain")) {
            config["clusterDomain"] = domain.last().into();
        }
        if let Some(flags) = all.get_mut(&Component::ControllerManager) {
            for (name, value) in DEFAULTS {
                flags.entry(name.into()).or_insert(value.into());
            }
        }
        let name = all[&Component::Kubelet].get("hostname-override").map(|flag| flag.last());
        let name = name.unwrap_or(&reading.hostname).to_lowercase();
        Ok(Self { name, api_version: None, etcd_version: None, reading, flags: all, variables, config })
    }

    pub fn is_control_plane(&self) -> bool {
        self.flags.contains_key(&Component::ApiServer)
    }

    pub(super) fn flag(&self, component: Component, name: &str) -> Option<&str> {
        self.flags.get(&component)?.get(name).map(|flag| flag.last())
    }

    /// Returns the cluster domain that the host's kubelet gives to pods, if it is a valid value for `network.domain`.
    pub(super) fn domain(&self) -> Option<Domain> {
        self.config["clusterDomain"].as_str()?.parse().ok()
    }

    /// Returns the path of the API server's encryption configuration, which the caller must read from the host too.
    pub fn encryption_path(&self) -> Option<&str> {
        self.flag(Component::ApiServer, ENCRYPTION)
    }

    pub(super) fn runtime_socket(&self) -> String {
        let flag = self.flag(Component::Kubelet, "container-runtime-endpoint");
        let socket = flag.or(self.config["containerRuntimeEndpoint"].as_str()).unwrap_or(layout::CONTAINERD_SOCKET);
        socket.trim_start_matches("unix://").replace("/var/run/", "/run/")
    }

    /// Returns whether the host has static pods of the user's own, such as kube-vip.
    pub(super) fn has_other_pods(&self) -> bool {
        let ours = Component::CONTROL_PLANE.map(manifest);
        let is_elsewhere =
            self.config["staticPodPath"].as_str().is_some_and(|path| path.trim_end_matches('/') != MANIFESTS);
        is_elsewhere || self.reading.files.keys().any(|path| path.starts_with(MANIFESTS) && !ours.contains(path))
    }
}

/// Returns the names in the certificate of a host's API server.
pub(super) fn api_names(host: &Host) -> Vec<String> {
    if !host.is_control_plane() {
        return Vec::new();
    }
    let pem = host.reading.file(&Leaf::ApiServer.cert_path());
    let certificate = pem.and_then(|pem| Certificate::parse(pem).ok());
    certificate.iter().flat_map(|certificate| &certificate.profile.serves).map(|name| name.to_lowercase()).collect()
}
