//! Renders containerd's configuration and unit.

use kubestead_spec::cluster::merge;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, Containerd, File, Flags, NodeSpec, Registry};
use kubestead_spec::{Endpoint, Secret, layout, shell_quote};
use serde_json::{Value, json};

use crate::unit::Service;
use crate::{Error, Files, Probe, cni, config_file};

const REGISTRY_FOLDER: &str = "registries";

pub(crate) fn service(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Result<Option<Service>, Error> {
    let Some(containerd) = &spec.components.containerd else { return Ok(None) };
    let version = spec.binary("containerd").map_or((2, 1), |binary| binary.series());
    let mut config = config(version, containerd, cni::folders(spec), facts);
    if let Some(ours) = config.as_object_mut() {
        merge(ours, &containerd.config);
    }
    let path = format!("{}/containerd.toml", layout::CONFIG);
    let config = toml::to_string(&config).map_err(|_| Error::Config(Component::Containerd))?;
    let has_logins = containerd.registries.values().any(|registry| registry.login.is_some());
    files.insert(path.clone(), if has_logins { File::Secret(Secret::new(config)) } else { File::Text(config) });
    for (host, registry) in &containerd.registries {
        config_file(files, &format!("{REGISTRY_FOLDER}/{host}/hosts.toml"), hosts(host, registry, containerd));
    }

    let flags: Flags = containerd.flags.clone().into_iter().chain([("config".into(), path.into())]).collect();
    let mut service = Service::new(Component::Containerd, &flags);
    service.notifies = true;
    Ok(Some(as_runtime(service, layout::CONTAINERD_SOCKET, spec, files)))
}

/// Adds the settings and checks that the unit of every container runtime has.
pub(crate) fn as_runtime(mut service: Service, socket: &str, spec: &NodeSpec, files: &mut Files) -> Service {
    // The shims must outlive the daemon, so that the pods keep running.
    service.settings.extend(["KillMode=process", "Delegate=yes", "TasksMax=infinity"].map(String::from));
    service.settings.push(format!("Environment=PATH={}:{}", layout::BIN, layout::SYSTEM_PATH));
    if let Some(proxy) = &spec.host.proxy {
        let lines =
            proxy.variables().into_iter().map(|(name, value)| format!("{name}={}\n", shell_quote(value.expose())));
        let path = format!("{}/proxy.env", layout::CONFIG);
        files.insert(path.clone(), File::Secret(Secret::new(lines.collect::<String>())));
        service.settings.push(format!("EnvironmentFile={path}"));
    }
    service.health.push(Probe::Runtime(socket.into()).for_("an answer at its socket"));
    service.needs.extend(cni::path(spec));
    service
}

pub(crate) fn as_toml(value: &Value) -> String {
    toml::to_string(value).expect("the value is a table without nulls")
}

/// Returns a registry's `hosts.toml`. containerd reads the file for each pull, so a change restarts nothing. It tries
/// the mirrors in the order in which the file lists them.
fn hosts(host: &str, registry: &Registry, containerd: &Containerd) -> String {
    let settings = |mut settings: Value, of: Option<&Registry>| {
        if let Some(trust) = of.and_then(|registry| registry.trust.as_ref()) {
            settings["ca"] = json!(trust);
        }
        settings
    };
    let server = format!("{}://{}", if registry.plain_http { "http" } else { "https" }, real_host(host));
    let mirror = |url: &String| {
        let own = Endpoint::of_url(url).and_then(|endpoint| containerd.registries.get(&endpoint.to_string()));
        let mut mirror = settings(json!({"capabilities": ["pull", "resolve"]}), own);
        // A path that contains the API version is used as the whole prefix, as for a project in a pull-through cache.
        mirror["override_path"] = url.contains("/v2/").into();
        as_toml(&json!({"host": {url: mirror}}))
    };
    as_toml(&settings(json!({"server": server}), Some(registry)))
        + &registry.mirrors.iter().map(mirror).collect::<String>()
}

fn real_host(host: &str) -> &str {
    if host == "docker.io" { "registry-1.docker.io" } else { host }
}

fn config(version: (u32, u32), containerd: &Containerd, (networks, plugins): (String, &str), facts: &Facts) -> Value {
    let mut runtime = json!({
        "restrict_oom_score_adj": !facts.may_raise_limits,
        "cni": {"conf_dir": networks},
        "containerd": {"runtimes": {"runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": {"SystemdCgroup": facts.cgroup_v2},
        }}},
    });
    if facts.shared_kernel {
        // AppArmor profiles belong to the shared kernel, so a node in a container must not load them.
        runtime["disable_apparmor"] = true.into();
    }
    if version >= (2, 1) {
        runtime["cni"]["bin_dirs"] = json!([plugins]);
    } else {
        runtime["cni"]["bin_dir"] = plugins.into();
    }
    let mut registry = json!({"config_path": format!("{}/{REGISTRY_FOLDER}", layout::CONFIG)});
    for (host, login) in
        containerd.registries.iter().filter_map(|(host, registry)| Some((host, registry.login.as_ref()?)))
    {
        registry["configs"][real_host(host)]["auth"] = json!(login);
    }
    let (format, plugins) = if version < (2, 0) {
        runtime["sandbox_image"] = json!(containerd.sandbox_image);
        runtime["registry"] = registry;
        (2, json!({"io.containerd.grpc.v1.cri": runtime}))
    } else {
        let images = json!({"pinned_images": {"sandbox": containerd.sandbox_image}, "registry": registry, "use_local_image_pull": true});
        (3, json!({"io.containerd.cri.v1.runtime": runtime, "io.containerd.cri.v1.images": images}))
    };
    json!({
        "version": format,
        "root": layout::CONTAINERD_DATA,
        "state": layout::CONTAINERD_STATE,
        // This plugin would create folders in /opt.
        "disabled_plugins": ["io.containerd.internal.v1.opt"],
        "plugins": plugins,
    })
}
