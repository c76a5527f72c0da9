//! Checks the add-ons: their sources, their names and their dependencies.

use std::collections::BTreeSet;

use super::faults::Faults;
use crate::Endpoint;
use crate::cluster::{Addon, Cluster, Helm, Preset, Provider};
use crate::{Name, Text, yaml};

/// Helm limits the name of a release to this many characters.
const MAX_RELEASE_NAME: usize = 53;

/// Checks a `helm` block. `pinned` is true for a block that overrides a preset or a network plugin, which has a chart
/// already.
fn helm(path: &str, helm: &Helm, pinned: bool, faults: &mut Faults) {
    let mut refuse = |field: &str, cause: &str, cure: &str| faults.add(format!("{path}.{field}"), cause, cure);
    let chart = helm.chart.as_deref();
    let version = helm.version.as_ref().map(Text::to_string);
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
    let addons = &cluster.spec.addons;
    let network = &cluster.spec.network;
    if let Some(chart) = &network.helm {
        helm("spec.network.helm", chart, true, faults);
    }
    let plugin: BTreeSet<Name> = network.plugin.addon().and_then(|name| name.parse().ok()).into_iter().collect();
    let mut names = plugin.clone();
    for (index, addon) in addons.iter().enumerate() {
        let path = format!("spec.addons.{index}");
        source(&path, addon, faults);
        if matches!(addon.preset, Some(Preset::HetznerCcm | Preset::HetznerCsi))
            && !matches!(cluster.spec.provider, Provider::Hetzner(_))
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
