//! A `NodeSpec` as a person writes it: with binaries by their paths, and nothing that a cluster would add.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    Binary, Component, Components, Configured, Containerd, CoreDns, File, Flags, Kubelet, NodeSpec, Process, Resources,
};
use crate::cluster::ApiVersion;
use crate::lock::Artifact;
use crate::yaml::Document;
use crate::{Diagnostic, Digest, Name, Problems, Secret, Text, Version, layout};

macro_rules! blocks {
    ($($item:item)*) => {$(#[derive(Deserialize)] #[serde(rename_all = "camelCase", deny_unknown_fields)] $item)*};
}

blocks! {
    struct Root {
        #[serde(rename = "apiVersion")]
        _version: ApiVersion,
        #[serde(rename = "kind")]
        _kind: Kind,
        metadata: Metadata,
        spec: Body,
    }

    enum Kind {
        #[serde(rename = "NodeSpec")]
        NodeSpec,
    }

    struct Metadata {
        name: Name,
    }

    struct Body {
        version: Version,
        address: Ipv4Addr,
        binaries: BTreeMap<Name, String>,
        components: Blocks,
        #[serde(default)]
        files: BTreeMap<String, Content>,
    }

    struct Blocks {
        etcd: Option<Plain>,
        api_server: Option<Plain>,
        controller_manager: Option<Plain>,
        scheduler: Option<Plain>,
        containerd: Option<Runtime>,
        kubelet: Option<WithConfig>,
        kube_proxy: Option<WithConfig>,
        coredns: Option<Dns>,
    }

    struct Plain {
        #[serde(default)]
        flags: Flags,
    }

    struct WithConfig {
        #[serde(default)]
        flags: Flags,
        #[serde(default)]
        config: Map<String, Value>,
    }

    struct Runtime {
        version: Text,
        sandbox_image: String,
        #[serde(default)]
        flags: Flags,
        #[serde(default)]
        config: Map<String, Value>,
    }

    struct Dns {
        kubeconfig: String,
        domain: Option<String>,
        #[serde(default)]
        flags: Flags,
    }

    struct Content {
        content: String,
        #[serde(default)]
        private: bool,
    }
}

/// The binaries of a hand-written spec are the user's own, so they have paths in place of hashes.
#[derive(Debug, Clone, PartialEq)]
pub struct Written {
    pub spec: NodeSpec,
    pub paths: BTreeMap<Name, String>,
}

fn is_plain(path: &str) -> bool {
    path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(|part| !["", ".", ".."].contains(&part)))
        && !path.contains(char::is_control)
}

impl Body {
    /// Returns what is wrong with the spec, each fault with its dotted path below `spec`.
    fn faults(&self) -> Vec<(String, Diagnostic)> {
        let own = &self.components;
        let mut faults = Vec::new();
        let mut refuse = |path: String, cause: String, cure: &str| faults.push((path, Diagnostic::new(cause, cure)));
        let listed = [
            ("etcd", Component::Etcd, own.etcd.as_ref().map(|block| &block.flags)),
            ("apiServer", Component::ApiServer, own.api_server.as_ref().map(|block| &block.flags)),
            (
                "controllerManager",
                Component::ControllerManager,
                own.controller_manager.as_ref().map(|block| &block.flags),
            ),
            ("scheduler", Component::Scheduler, own.scheduler.as_ref().map(|block| &block.flags)),
            ("containerd", Component::Containerd, own.containerd.as_ref().map(|block| &block.flags)),
            ("kubelet", Component::Kubelet, own.kubelet.as_ref().map(|block| &block.flags)),
            ("kubeProxy", Component::KubeProxy, own.kube_proxy.as_ref().map(|block| &block.flags)),
            ("coredns", Component::CoreDns, own.coredns.as_ref().map(|block| &block.flags)),
        ];
        for (field, component, flags) in
            listed.into_iter().filter_map(|(field, component, flags)| Some((field, component, flags?)))
        {
            if self.binaries.keys().all(|name| name.as_str() != component.binary()) {
                refuse(
                    format!("components.{field}"),
                    format!("`binaries` has no {}", component.binary()),
                    "add its path there",
                );
            }
            let has_config = matches!(component, Component::Containerd | Component::Kubelet | Component::KubeProxy);
            for name in flags.keys() {
                let path = format!("components.{field}.flags.{name}");
                if name.is_empty() || name.starts_with('-') || name.contains(['=', ' ']) {
                    refuse(
                        path,
                        format!("{name:?} is not the name of a flag"),
                        "write `name: value`, with no dashes before it",
                    );
                } else if (has_config && name == "config") || (component == Component::CoreDns && name == "conf") {
                    refuse(
                        path,
                        "that file is written for you".into(),
                        "remove this flag; the block's own fields go into it",
                    );
                }
            }
        }
        if own
            .containerd
            .as_ref()
            .is_some_and(|runtime| !runtime.version.to_string().trim_start_matches('v').starts_with(['1', '2']))
        {
            refuse(
                "components.containerd.version".into(),
                "this is no version of containerd".into(),
                "write it as 1.7 or 2.1; its configuration's format follows from it",
            );
        }
        for (name, path) in self.binaries.iter().filter(|(_, path)| !is_plain(path) || path.starts_with(layout::BIN)) {
            refuse(
                format!("binaries.{name}"),
                format!("{path:?} is not a plain absolute path of your own"),
                "write one such as /opt/kubernetes/1.34.3/kubelet",
            );
        }
        let is_ours = |path: &str| {
            [layout::STATE, layout::CONFIG].iter().any(|folder| path.starts_with(&format!("{folder}/")))
                || path.contains("/kubestead-")
        };
        for path in self.files.keys().filter(|path| !is_plain(path) || is_ours(path)) {
            refuse(
                format!("files.{path}"),
                format!("{path:?} is not a plain absolute path of your own"),
                "write one such as /etc/kubernetes/audit.yaml",
            );
        }
        faults
    }
}

fn components(own: Blocks, address: Ipv4Addr) -> Components {
    let process = |block: Option<Plain>| block.map(|block| Process { flags: block.flags });
    let configured = |block: WithConfig| Configured { flags: block.flags, config: block.config.into() };
    Components {
        etcd: process(own.etcd),
        api_server: process(own.api_server),
        controller_manager: process(own.controller_manager),
        scheduler: process(own.scheduler),
        containerd: own.containerd.map(|block| Containerd {
            sandbox_image: block.sandbox_image,
            registries: BTreeMap::new(),
            images: Vec::new(),
            flags: block.flags,
            config: block.config,
        }),
        kubelet: own
            .kubelet
            .map(|block| Kubelet { process: configured(block), reserve: Resources { millicores: 0, memory_mib: 0 } }),
        kube_proxy: own.kube_proxy.map(configured),
        coredns: own.coredns.map(|block| CoreDns {
            domain: block.domain.unwrap_or(layout::CLUSTER_DOMAIN.into()),
            kubeconfig: block.kubeconfig,
            service: address,
            flags: block.flags,
            server_blocks: String::new(),
            upstreams: Vec::new(),
            zones: BTreeMap::new(),
        }),
        ..Components::default()
    }
}

impl Written {
    pub fn load(file: &str, bytes: &[u8]) -> Result<Self, Problems> {
        // The file may hold keys, so errors do not quote its lines.
        let load = || {
            let document = Document::read(file, bytes)?;
            let root: Root = document.typed()?;
            let problems: Vec<_> = root
                .spec
                .faults()
                .into_iter()
                .map(|(path, invalid)| invalid.at(document.root.locate(&format!("spec.{path}"))))
                .collect();
            if problems.is_empty() { Ok(root) } else { Err(document.problems(problems)) }
        };
        let Root { metadata, spec: body, .. } = load().map_err(Problems::unquoted)?;
        let runtime = body.components.containerd.as_ref().map(|runtime| runtime.version.to_string());
        let binary = |(name, path): (&Name, &String)| {
            let version = match &runtime {
                Some(version) if name.as_str() == Component::Containerd.binary() => version.clone(),
                _ => body.version.to_string(),
            };
            (name.clone(), Binary { version, file: Artifact { sha256: Digest::of(path.as_bytes()), size: 0 } })
        };
        let file = |(path, Content { content, private })| {
            (path, if private { File::Secret(Secret::new(content)) } else { File::Text(content) })
        };
        let spec = NodeSpec {
            name: metadata.name,
            address: body.address,
            kubernetes: body.version,
            binaries: body.binaries.iter().map(binary).collect(),
            components: components(body.components, body.address),
            host: Default::default(),
            files: body.files.into_iter().map(file).collect(),
            certificates: None,
            network: None,
            firewall: None,
            keys: None,
            backup: None,
            built_images: Vec::new(),
        };
        Ok(Self { spec, paths: body.binaries })
    }
}
