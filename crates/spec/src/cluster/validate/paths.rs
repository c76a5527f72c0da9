//! Checks the packages of the source `paths`.

use super::faults::Faults;
use crate::cluster::paths::PACKAGES;
use crate::cluster::{Cluster, Runtime, Source, binaries_of};
use crate::{lock, yaml};

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let spec = &cluster.spec;
    let packages = &spec.artifacts.packages;
    let path = "spec.artifacts.packages";
    if spec.artifacts.source != Source::Paths {
        if !packages.is_empty() {
            faults.add(path, "`packages` is for the source `paths`", "remove it, or choose that source");
        }
        return;
    }
    if !cluster.is_pulled() {
        faults.add("spec.artifacts.source", "the source `paths` is for the provider `pull`", "use another source");
    }
    let is_needed = |name: &str| {
        (name == lock::HELM && cluster.has_charts()) || (name == lock::CRIO && spec.runtime == Runtime::Crio)
    };
    for (name, ..) in PACKAGES.iter().filter(|(name, always, _)| *always || is_needed(name)) {
        if packages.keys().all(|given| given.as_str() != *name) {
            let cure = format!("add `{name}: {{version: VERSION, path: FOLDER}}` to artifacts.packages");
            faults.add("spec.artifacts.source", format!("the package {name} has no path"), cure);
        }
    }
    for (name, package) in packages {
        let path = format!("{path}.{name}");
        let version = package.version.to_string();
        if binaries_of(name).is_empty() {
            let known = PACKAGES.map(|(name, ..)| name);
            let cure = yaml::nearest(name.as_str(), known)
                .map_or(format!("use one of: {}", known.join(", ")), |near| format!("did you mean {near}?"));
            faults.add(path, format!("there is no package {name}"), cure);
        } else if !package.path.starts_with('/') {
            faults.add(format!("{path}.path"), "this is not an absolute path", "write one such as /opt/kubernetes/bin");
        } else if !version.starts_with(|c: char| c.is_ascii_digit()) {
            faults.add(format!("{path}.version"), "this is not a version", "write it as 3.5.16");
        } else if name.as_str() == "kubernetes" && (version != spec.version.to_string() || spec.version.patch.is_none())
        {
            let cause = format!("these binaries are {version}, and spec.version is {}", spec.version);
            faults.add(format!("{path}.version"), cause, "write the same exact release in both places");
        }
    }
}
