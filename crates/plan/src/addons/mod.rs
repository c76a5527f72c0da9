//! The add-ons that a file calls for, and how each stands in the cluster.

mod consent;
mod demands;
mod presets;

use std::collections::BTreeSet;

use kubestead_spec::cluster::{self, Cluster, Helm, merge};
use kubestead_spec::{Diagnostic, Interval, Name};
use serde_json::{Map, Value};

pub(crate) use self::consent::some_of;
pub use self::consent::{check, title, unused_consent};
pub use self::demands::Demands;
pub(crate) use self::demands::check_demands;
use crate::{Change, Observed};

/// An add-on with its preset, or the network's plugin, spelled out.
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
    /// Whether its namespace admits privileged pods.
    pub privileged: bool,
    /// Whether it is the pod network, without which no node gets ready.
    pub is_network: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Manifests(Vec<String>),
    Kustomize(String),
    /// With our values, which the user's files and `values` go over.
    Chart(Box<Helm>, Map<String, Value>),
}

/// What comparing one add-on, or the record of a former one, with the cluster has shown.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AddonComparison {
    /// Why it must be applied, if it must.
    pub work: Option<String>,
    pub changes: Vec<Change>,
    /// Whether applying it deletes an object, or may do so because its changes could not be found out.
    pub deletes: bool,
    /// The claims that applying it deletes, by giving a StatefulSet fewer pods.
    pub lost_claims: Vec<String>,
    /// The limit that it exceeds, if it exceeds one.
    pub too_large: Option<Diagnostic>,
    /// The add-ons in whose place it would start empty, while their data stays beside it. One that moves to another
    /// namespace lists itself.
    pub replaces: Vec<Name>,
    /// What has left it, and is still needed by something in the file.
    pub held: Vec<String>,
    /// What it has brought, and the file no longer has.
    pub leftovers: Vec<Leftover>,
    /// The leftovers that hold no data, but are needed to open it or to run a finalizer.
    pub companions: BTreeSet<String>,
    /// What else makes deleting the leftovers a risk to data, such as a delete hook.
    pub risks: Vec<String>,
    /// Whether a release is among the leftovers.
    pub has_former_release: bool,
    /// The other add-ons whose leftovers would go with its namespaces and CRDs.
    pub encloses: Vec<Name>,
    /// What its record is to forget, each with the reason why that is not ours to delete.
    pub forgotten: Vec<(String, String)>,
    /// Whether it has left the file, and its record does not say so yet.
    pub is_leaving: bool,
    /// As recorded.
    pub depends_on: Vec<Name>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Leftover {
    /// As `--delete` takes it.
    pub title: String,
    /// Whether data would go with it, so that it goes only by name.
    pub guarded: bool,
}

impl Leftover {
    /// The kind and the namespace of an object that is in one.
    pub(crate) fn kind_and_namespace(&self) -> Option<(&str, &str)> {
        let (kind, rest) = self.title.split_once('/')?;
        Some((kind, rest.split_once('/')?.0))
    }
}

/// A pinned chart, with what the user has said over it.
fn over(pinned: Helm, theirs: Option<&Helm>) -> Helm {
    let theirs = theirs.cloned().unwrap_or_default();
    let namespace = theirs.namespace.clone().or(pinned.namespace);
    match (&theirs.chart, &theirs.repository) {
        (Some(_), _) => Helm { namespace, ..theirs },
        // A mirror has an OCI chart under its last name.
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
    let (name, helm) =
        (cluster.spec.network.plugin.addon()?.parse().ok(), over(pinned, cluster.spec.network.helm.as_ref()));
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

/// Puts each thing after those that it names. Names of nothing, and circles, are passed over.
pub(crate) fn in_order<T>(mut rest: Vec<T>, needs: impl Fn(&T) -> (&Name, &[Name])) -> Vec<T> {
    let mut ordered = Vec::new();
    while !rest.is_empty() {
        let pending: BTreeSet<&Name> = rest.iter().map(|item| needs(item).0).collect();
        let next = rest.iter().position(|item| needs(item).1.iter().all(|name| !pending.contains(name)));
        ordered.push(rest.remove(next.unwrap_or(0)));
    }
    ordered
}

/// The network's first, and each after those that it depends on.
pub fn declared(cluster: &Cluster, observed: &Observed) -> Vec<Addon> {
    let listed =
        cluster.spec.addons.iter().enumerate().filter_map(|(index, addon)| spell_out(index, addon, cluster, observed));
    in_order(network(cluster, observed).into_iter().chain(listed).collect(), |addon| (&addon.name, &addon.depends_on))
}

/// Ours, then each file's, then those in the cluster file.
pub fn values(ours: &Map<String, Value>, files: &[Map<String, Value>], helm: &Helm) -> Map<String, Value> {
    let mut all = ours.clone();
    files.iter().chain([&helm.values]).for_each(|layer| merge(&mut all, layer));
    all
}
