//! What is installed in a cluster: manifests, Kustomize folders and Helm charts.

use serde_json::{Map, Value};

use super::is_default;
use crate::{Interval, Name, Text};

blocks! {
    /// It takes one of `manifests`, `kustomize`, `helm` and `preset`. Paths are relative to this file.
    #[derive(Default)]
    #[serde(default)]
    pub struct Addon {
        /// Also the name of a chart's release. A preset has its own.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<Name>,
        /// Files of objects, plain or encrypted by sops, and folders of such files.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub manifests: Vec<String>,
        /// A folder with a kustomization.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub kustomize: Option<String>,
        /// A chart. Beside `preset`, it changes what the preset says.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub helm: Option<Helm>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub preset: Option<Preset>,
        /// For objects that name none. The default is `default`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub namespace: Option<Name>,
        /// The add-ons that must be in place first.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub depends_on: Vec<Name>,
        /// Whether it is in place only once its objects are ready.
        #[serde(skip_serializing_if = "is_default")]
        pub wait: bool,
        /// The limit on that wait, and on a chart's hooks. The default is 5m.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout: Option<Interval>,
        /// Whether objects, or a release, that exist already become this add-on's, to change and to delete.
        #[serde(skip_serializing_if = "is_default")]
        pub adopt: bool,
        /// Whether its namespace admits privileged pods. That holds for everyone who may create pods there.
        #[serde(skip_serializing_if = "is_default")]
        pub privileged: bool,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Helm {
        /// A folder or an archive, an `oci://` address, or a name in `repository`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub chart: Option<String>,
        /// The URL of a chart repository.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub repository: Option<String>,
        /// The exact version of a chart that is fetched.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub version: Option<Text>,
        /// It is made if need be.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub namespace: Option<Name>,
        /// Files of values, plain or encrypted by sops. Later ones win.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub values_files: Vec<String>,
        /// Values over those.
        #[serde(skip_serializing_if = "Map::is_empty")]
        pub values: Map<String, Value>,
        /// For `repository`. An OCI registry takes the login from `helm registry login`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub username: Option<String>,
        /// A file with the password, plain or encrypted by sops.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password_file: Option<String>,
        /// Whether an OCI registry is reached without TLS.
        #[serde(rename = "plainHTTP", skip_serializing_if = "is_default")]
        pub plain_http: bool,
    }

    /// A pinned chart with values that suit the cluster.
    #[derive(Copy, Eq)]
    pub enum Preset {
        #[serde(rename = "metrics-server")]
        MetricsServer,
        /// A default storage class on the nodes' own disks.
        #[serde(rename = "local-path")]
        LocalPath,
        /// Traefik, on the ports 80 and 443.
        Ingress,
        /// Hetzner's cloud controller: a balancer of Hetzner's for each Service of the type LoadBalancer.
        #[serde(rename = "hetzner-ccm")]
        HetznerCcm,
        /// Hetzner's CSI driver, and a storage class of its volumes.
        #[serde(rename = "hetzner-csi")]
        HetznerCsi,
    }
}

impl Addon {
    /// Returns whether the add-on's namespace admits privileged pods. Two presets always need that, because their pods
    /// or helper pods use the host's files.
    pub fn is_privileged(&self) -> bool {
        match self.preset {
            Some(Preset::LocalPath | Preset::HetznerCsi) => true,
            Some(Preset::MetricsServer | Preset::Ingress | Preset::HetznerCcm) | None => self.privileged,
        }
    }

    /// Returns the add-on's own name, or else that of its preset. Every add-on of a validated file has a name.
    pub fn name(&self) -> Option<Name> {
        let preset = || serde_json::json!(self.preset?).as_str()?.parse().ok();
        self.name.clone().or_else(preset)
    }

    pub fn is_chart(&self) -> bool {
        self.helm.is_some() || self.preset.is_some()
    }
}

impl Helm {
    pub fn is_oci(&self) -> bool {
        self.chart.as_ref().is_some_and(|chart| chart.starts_with("oci://"))
    }

    pub fn is_remote(&self) -> bool {
        self.repository.is_some() || self.is_oci()
    }
}
