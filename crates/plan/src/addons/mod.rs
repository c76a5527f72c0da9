//! The add-ons that the cluster file declares, and how each compares with the cluster.

mod comparison;
mod consent;
mod demands;
mod presets;

use std::collections::BTreeSet;

use kubestead_spec::cluster::{self, Cluster, Helm, merge};
use kubestead_spec::{Interval, Name};
use serde_json::{Map, Value};

pub use self::comparison::{AddonComparison, Demands, Leftover};
pub(crate) use self::consent::some_of;
pub use self::consent::{check, title, unused_consent};
pub(crate) use self::demands::check_demands;
use crate::Observed;

/// An add-on with its preset expanded. The network plugin's chart is represented as an add-on too.
#[derive(Debug, Clone, PartialEq)]
pub struct Addon {
    pub name: Name,
    /// The dotted path of its entry in the file.
    pub field: String,
    pub source: Source,
    pub namespace: String,
    pub depends_on: Vec<Name>,
    pub wait: bool,
    pub timeout: Interval,
    pub adopt: bool,
    /// Whether the add-on's namespace admits privileged pods.
    pub privileged: bool,
    /// Whether the add-on is the pod network, without which no node becomes ready.
    pub is_network: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Manifests(Vec<String>),
    Kustomize(String),
    /// A Helm chart and our values for it. The user's values files and `values` override ours.
    Chart(Box<Helm>, Map<String, Value>),
}

/// Returns a pinned chart with the user's settings laid over it.
fn over(pinned: Helm, theirs: Option<&Helm>) -> Helm {
    let theirs = theirs.cloned().unwrap_or_default();
    let namespace = theirs.namespace.clone().or(pinned.namespace);
    match (&theirs.chart, &theirs.repository) {
        (Some(_), _) => Helm { namespace, ..theirs },
        // A mirror serves an OCI chart under the last segment of the chart's path.
        (None, Some(_)) => {
            let chart = pinned.chart.and_then(|chart| Some(chart.rsplit('/').next()?.into()));
            Helm { chart, version: theirs.version.clone().or(pinned.version), namespace, ..theirs }
        }
        (None, None) => Helm {
            chart: pinned.chart,
            repository: pinned.repository,
            version: theirs.version.clone().or(pinned.version),
            namespace,
            ..theirs
        },
    }
}

fn spell_out(index: usize, addon: &cluster::Addon, cluster: &Cluster, observed: &Observed) -> Option<Addon> {
    let network = observed.network_id.as_deref();
    let source = match (addon.preset.map(|preset| presets::of(preset, cluster, network)), &addon.helm, &addon.kustomize)
    {
        (Some((pinned, values)), theirs, _) => Source::Chart(over(pinned, theirs.as_ref()).into(), values),
        (None, Some(helm), _) => Source::Chart(helm.clone().into(), Map::new()),
        (None, None, Some(folder)) => Source::Kustomize(folder.clone()),
        (None, None, None) => Source::Manifests(addon.manifests.clone()),
    };
    let of_chart = if let Source::Chart(helm, _) = &source { helm.namespace.as_ref() } else { None };
    Some(Addon {
        name: addon.name()?,
        field: format!("spec.addons.{index}"),
        namespace: addon.namespace.as_ref().or(of_chart).map_or("default".into(), Name::to_string),
        source,
        depends_on: addon.depends_on.clone(),
        wait: addon.wait,
        timeout: addon.timeout.unwrap_or(Interval::minutes(5)),
        adopt: addon.adopt,
        privileged: addon.is_privileged(),
        is_network: false,
    })
}

fn network(cluster: &Cluster, observed: &Observed) -> Option<Addon> {
    let (pinned, values) =
        presets::of_plugin(cluster, observed.reports().filter_map(|(_, report)| report.facts.mtu).min())?;
    let name = cluster.spec.network.plugin.addon()?.parse().ok();
    let helm = over(pinned, cluster.spec.network.helm.as_ref());
    let own =
        spell_out(0, &cluster::Addon { name, helm: Some(helm.clone()), ..Default::default() }, cluster, observed)?;
    Some(Addon {
        field: "spec.network.helm".into(),
        source: Source::Chart(helm.into(), values),
        privileged: true,
        is_network: true,
        ..own
    })
}

/// Sorts items so that each follows those that it depends on. Unknown names are ignored, and a cycle is no error.
pub(crate) fn in_order<T>(mut rest: Vec<T>, needs: impl Fn(&T) -> (&Name, &[Name])) -> Vec<T> {
    let mut ordered = Vec::new();
    while !rest.is_empty() {
        let pending: BTreeSet<&Name> = rest.iter().map(|item| needs(item).0).collect();
        let next = rest.iter().position(|item| needs(item).1.iter().all(|name| !pending.contains(name)));
        ordered.push(rest.remove(next.unwrap_or(0)));
    }
    ordered
}

/// Returns the declared add-ons in order: the network plugin first, and each add-on after those that it depends on.
pub fn declared(cluster: &Cluster, observed: &Observed) -> Vec<Addon> {
    let listed =
        cluster.spec.addons.iter().enumerate().filter_map(|(index, addon)| spell_out(index, addon, cluster, observed));
    in_order(network(cluster, observed).into_iter().chain(listed).collect(), |addon| (&addon.name, &addon.depends_on))
}

/// Merges a chart's values. Each values file overrides ours, and the values in the cluster file override both.
pub fn values(ours: &Map<String, Value>, files: &[Map<String, Value>], helm: &Helm) -> Map<String, Value> {
    let mut all = ours.clone();
    for file in files {
        merge(&mut all, file);
    }
    merge(&mut all, &helm.values);
    all
}
