//! What is installed in a cluster: manifests, Kustomize folders and Helm charts.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::validate::Faults;
use super::{Cluster, is_default};
use crate::{Endpoint, Interval, Name, Text, yaml};

/// Helm's limit on the name of a release.
const MAX_RELEASE_NAME: usize = 53;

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
    /// Returns whether its namespace admits privileged pods. Two presets' pods, or their helpers, use the host's files.
    pub fn is_privileged(&self) -> bool {
        match self.preset {
            Some(Preset::LocalPath | Preset::HetznerCsi) => true,
            Some(Preset::MetricsServer | Preset::Ingress | Preset::HetznerCcm) | None => self.privileged,
        }
    }

    /// Every add-on of a validated file has one.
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

impl Cluster {
    pub fn has_charts(&self) -> bool {
        self.spec.network.plugin.addon().is_some() || self.spec.addons.iter().any(Addon::is_chart)
    }
}

/// `pinned` is for the block over a preset or a plugin, which has a chart already.
fn helm(path: &str, helm: &Helm, pinned: bool, faults: &mut Faults) {
    let mut refuse = |field: &str, cause: &str, cure: &str| faults.add(format!("{path}.{field}"), cause, cure);
    let (chart, version) = (helm.chart.as_deref(), helm.version.as_ref().map(Text::to_string));
    let is_plain = |text: &str, also: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
    };
    match chart {
        None if !pinned => {
            refuse("chart", "`chart` is missing", "name a folder, an oci:// address, or a chart in `repository`")
        }
        Some("") => refuse("chart", "`chart` is empty", "name a folder, an oci:// address, or a chart in `repository`"),
        Some(_) if helm.is_oci() && helm.repository.is_some() => {
            refuse("repository", "an oci:// address needs no repository", "remove it")
        }
        Some(chart) if helm.is_oci() && !is_plain(chart, "._-/:") => {
            refuse("chart", "this is not a plain address", "write it as oci://host/path/name")
        }
        Some(chart) if helm.repository.is_some() && !is_plain(chart, "._-") => {
            refuse("chart", "this is not the name of a chart", "write only its name in the repository")
        }
        Some(chart) if chart.contains("://") && !helm.is_oci() => {
            refuse("chart", "a chart is not fetched by its URL", "give `repository`, its name and `version`")
        }
        Some(_) if helm.is_remote() && version.is_none() => {
            refuse("chart", "a chart that is fetched needs `version`", "add the exact one")
        }
        Some(_) if !helm.is_remote() && version.is_some() => {
            refuse("version", "a chart on disk has its own version", "remove it, or add `repository`")
        }
        _ => {}
    }
    // Helm reads 1.2 and 1.2.x as ranges.
    let is_exact = |version: &str| {
        let numbers: Vec<&str> =
            version.trim_start_matches('v').split(['-', '+']).next().unwrap_or_default().split('.').collect();
        is_plain(version, ".-+") && numbers.len() == 3 && numbers.iter().all(|number| number.parse::<u64>().is_ok())
    };
    if version.is_some_and(|version| !is_exact(&version)) {
        refuse("version", "this is not an exact version", "write all three numbers, as in 1.2.3");
    }
    if helm.repository.as_deref().is_some_and(|url| Endpoint::of_url(url).is_none()) {
        let cure = "write it as https://host/path; a login goes in `username` and `passwordFile`, and an oci:// address in `chart`";
        refuse("repository", "this is not a plain URL", cure);
    }
    if helm.username.is_some() && helm.repository.is_none() {
        refuse(
            "username",
            "this login is for `repository`",
            "remove it; for an OCI registry, run `helm registry login`",
        );
    }
    faults.login(path, &helm.username, &helm.password_file);
}

fn source(path: &str, addon: &Addon, faults: &mut Faults) {
    let sources = [!addon.manifests.is_empty(), addon.kustomize.is_some(), addon.is_chart()];
    if sources.into_iter().filter(|given| *given).count() != 1 {
        faults.add(path, "an add-on has one source", "give one of `manifests`, `kustomize`, `helm` and `preset`");
    }
    if addon.manifests.iter().chain(&addon.kustomize).any(|path| path.is_empty() || path.contains("://")) {
        faults.add(path, "manifests and kustomizations are read from this disk", "name a path, relative to this file");
    }
    if let Some(chart) = &addon.helm {
        helm(&format!("{path}.helm"), chart, addon.preset.is_some(), faults);
        if chart.namespace.is_some() && addon.namespace.is_some() {
            faults.add(format!("{path}.namespace"), "the namespace is given twice", "keep one of them");
        }
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let (addons, network) = (&cluster.spec.addons, &cluster.spec.network);
    network.helm.iter().for_each(|chart| helm("spec.network.helm", chart, true, faults));
    let plugin: BTreeSet<Name> = network.plugin.addon().and_then(|name| name.parse().ok()).into_iter().collect();
    let mut names = plugin.clone();
    for (index, addon) in addons.iter().enumerate() {
        let path = format!("spec.addons.{index}");
        source(&path, addon, faults);
        if matches!(addon.preset, Some(Preset::HetznerCcm | Preset::HetznerCsi))
            && !matches!(cluster.spec.provider, super::Provider::Hetzner(_))
        {
            faults.add(format!("{path}.preset"), "this preset needs the provider `hetzner`", "remove it");
        }
        let (cause, cure) = match addon.name() {
            None => ("this add-on has no name".into(), "add `name:`"),
            Some(name) if plugin.contains(&name) => {
                (format!("{name} is the network's add-on"), "change that one in network.helm")
            }
            Some(name) if !names.insert(name.clone()) => {
                (format!("two add-ons are named {name}"), "give each a name of its own")
            }
            Some(name) if addon.is_chart() && name.as_str().len() > MAX_RELEASE_NAME => {
                (format!("Helm takes names of up to {MAX_RELEASE_NAME} characters"), "shorten it")
            }
            Some(_) => continue,
        };
        faults.add(format!("{path}.name"), cause, cure);
    }
    let mut placed = plugin;
    let waits = |addon: &Addon, placed: &BTreeSet<Name>| {
        addon.depends_on.iter().position(|name| names.contains(name) && !placed.contains(name))
    };
    while let Some(next) = addons
        .iter()
        .filter(|addon| waits(addon, &placed).is_none())
        .filter_map(Addon::name)
        .find(|name| !placed.contains(name))
    {
        placed.insert(next);
    }
    for (index, addon) in addons.iter().enumerate() {
        let path = |place: usize| format!("spec.addons.{index}.dependsOn.{place}");
        for (place, name) in addon.depends_on.iter().enumerate().filter(|(_, name)| !names.contains(*name)) {
            let meant = yaml::nearest(name.as_str(), names.iter().map(Name::as_str));
            faults.add(
                path(place),
                format!("there is no add-on {name}"),
                meant.map_or("remove it, or add that add-on".into(), |meant| format!("did you mean {meant}?")),
            );
        }
        if let Some(place) = waits(addon, &placed) {
            faults.add(path(place), "this leads into a circle of dependencies", "remove one of them");
        }
    }
}
