//! Renders CRI-O's configuration and unit. CRI-O reads none of the host's own container configuration, except the CA
//! certificates of registries.

use base64::prelude::*;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, Crio, File, NodeSpec};
use kubestead_spec::{Endpoint, Secret, layout};
use serde_json::{Map, Value, json};

use crate::runtime::{as_runtime, as_toml};
use crate::unit::Service;
use crate::{Files, cni, config_file};

fn registries(crio: &Crio) -> Value {
    let mirror = |url: &String| {
        // CRI-O adds the API version, `/v2`, to the path by itself.
        let place = url
            .split_once("://")
            .map_or(url.as_str(), |(_, place)| place)
            .trim_end_matches('/')
            .replacen("/v2/", "/", 1);
        let plain = Endpoint::of_url(url)
            .and_then(|own| crio.registries.get(&own.to_string()))
            .is_some_and(|own| own.plain_http);
        json!({"location": place, "insecure": plain || url.starts_with("http://")})
    };
    let entries = crio.registries.iter().map(|(host, registry)| {
        json!({"location": host, "insecure": registry.plain_http, "mirror": registry.mirrors.iter().map(mirror).collect::<Vec<_>>()})
    });
    // As with containerd, an unqualified name such as `nginx` refers to Docker Hub.
    json!({"unqualified-search-registries": ["docker.io"], "registry": entries.collect::<Vec<_>>()})
}

fn logins(crio: &Crio) -> File {
    let logins = crio.registries.iter().filter_map(|(host, registry)| Some((host, registry.login.as_ref()?)));
    let auths: Map<String, Value> = logins
        .map(|(host, login)| {
            (
                host.clone(),
                json!({"auth": BASE64_STANDARD.encode(format!("{}:{}", login.username, login.password.expose()))}),
            )
        })
        .collect();
    File::Secret(Secret::new(json!({"auths": auths}).to_string()))
}

pub(crate) fn service(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Option<Service> {
    let crio = spec.components.crio.as_ref()?;
    for (host, registry) in &crio.registries {
        let trust = registry.trust.as_ref().and_then(|path| spec.files.get(path));
        files.extend(trust.map(|pem| (format!("/etc/containers/certs.d/{host}/kubestead.crt"), pem.clone())));
    }
    let auth = format!("{}/crio/auth.json", layout::CONFIG);
    let (networks, plugins) = cni::folders(spec);
    files.insert(auth.clone(), logins(crio));
    let policy = config_file(
        files,
        "crio/policy.json",
        format!("{:#}\n", json!({"default": [{"type": "insecureAcceptAnything"}]})),
    );
    let program = |name: &str| format!("{}/{name}", layout::BIN);
    let config = json!({"crio": {
        "root": format!("{}/storage", layout::CRIO_DATA),
        "runroot": format!("{}/storage", layout::CRIO_STATE),
        "storage_driver": "overlay",
        "api": {"listen": layout::CRIO_SOCKET},
        "runtime": {
            "cgroup_manager": if facts.cgroup_v2 { "systemd" } else { "cgroupfs" },
            "default_runtime": "runc",
            "pinns_path": program("pinns"),
            "runtimes": {"runc": {
                "runtime_path": program("runc"),
                "runtime_root": format!("{}/runc", layout::CRIO_STATE),
                "monitor_path": program("conmon"),
                "monitor_cgroup": "pod",
            }},
        },
        "image": {"pause_image": crio.sandbox_image, "signature_policy": policy, "global_auth_file": auth},
        "network": {"network_dir": networks, "plugin_dirs": [plugins]},
    }});
    let flags = [
        ("config", config_file(files, "crio/crio.conf", as_toml(&config))),
        // Without this flag, CRI-O would read the drop-in files of a CRI-O that the host had before.
        ("config-dir", format!("{}/crio/conf.d", layout::CONFIG)),
        ("registries-conf", config_file(files, "crio/registries.conf", as_toml(&registries(crio)))),
    ];
    let mut service = Service::new(Component::Crio, &flags.map(|(name, value)| (name.into(), value.into())).into());
    service.notifies = true;
    Some(as_runtime(service, layout::CRIO_SOCKET, spec, files))
}
