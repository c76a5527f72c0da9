//! Renders wrapper scripts that give an administrator on a node ready-configured commands.

use std::collections::BTreeMap;

use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Authority, Component, Leaf, NodeSpec};
use kubestead_spec::shell_quote;

use crate::cni;

/// How every script of ours begins.
pub const TOOL_MARK: &str = "#!/bin/sh\n# Written by Kubestead.\n";

pub(crate) fn render(spec: &NodeSpec) -> BTreeMap<String, String> {
    let runtime = format!("unix://{}", spec.components.runtime_socket().unwrap_or(layout::CONTAINERD_SOCKET));
    let etcd = vec![
        ("ETCDCTL_ENDPOINTS", format!("https://127.0.0.1:{}", port::ETCD_CLIENT)),
        ("ETCDCTL_CACERT", Authority::Etcd.trust_path()),
        ("ETCDCTL_CERT", Leaf::EtcdAdmin.cert_path()),
        ("ETCDCTL_KEY", Leaf::EtcdAdmin.key_path()),
    ];
    let tools = [
        ("etcdctl", etcd),
        ("crictl", vec![("CONTAINER_RUNTIME_ENDPOINT", runtime.clone()), ("IMAGE_SERVICE_ENDPOINT", runtime)]),
        ("ctr", vec![("CONTAINERD_NAMESPACE", "k8s.io".into())]),
    ];
    // An external runtime has a `ctr` of its own, which ours must not hide.
    let is_wanted = |name: &str| spec.binary(name).is_some() && (name != "ctr" || spec.components.containerd.is_some());
    let present = tools.into_iter().filter(|(name, _)| is_wanted(name));
    let tools = present.map(|(name, defaults)| (format!("/usr/local/bin/{name}"), script(name, &defaults)));
    // Only a node of a cluster has a status to show.
    let tools = tools.chain(spec.keys.iter().map(|_| ("/usr/local/bin/kubestead".to_owned(), own_script())));
    // The plugins are installed as scripts, which give way to the binaries that another network plugin installs.
    let plugins = layout::CNI_PLUGINS.iter().copied().chain(spec.network.map(|_| Component::Agent.binary()));
    let plugins = plugins.filter(|name| cni::is_shared(spec) && spec.binary(name).is_some());
    tools.chain(plugins.map(|name| (format!("{}/{name}", layout::CNI_PROGRAMS), script(name, &[])))).collect()
}

/// Returns a script that runs the agent's binary, unless the host has another `kubestead`. The user's own must never be
/// hidden, or `apply` on this host would go on installing the old release.
fn own_script() -> String {
    let search = r#"IFS=:
for folder in $PATH; do
  other=$folder/kubestead
  if [ -f "$other" ] && [ -x "$other" ] && ! [ "$other" -ef "$0" ]; then exec "$other" "$@"; fi
done"#;
    format!("{TOOL_MARK}{search}\nexec {} \"$@\"\n", layout::AGENT)
}

/// Returns a script that sets default variables and runs the tool. etcdctl refuses a flag together with its variable,
/// so the script skips a default if the user gives either.
fn script(name: &str, defaults: &[(&str, String)]) -> String {
    let default = |(variable, value): &(&str, String)| {
        let set = format!("[ -n \"${{{variable}-}}\" ] || export {variable}={}", shell_quote(value));
        match variable.strip_prefix("ETCDCTL_").map(str::to_lowercase) {
            Some(flag) => format!("case \" $*\" in *\" --{flag}\"[=\\ ]*) ;; *) {set} ;; esac\n"),
            None => set + "\n",
        }
    };
    format!("{TOOL_MARK}{}exec {}/{name} \"$@\"\n", defaults.iter().map(default).collect::<String>(), layout::BIN)
}
