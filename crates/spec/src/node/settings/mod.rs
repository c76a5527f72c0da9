//! What Kubestead knows about the settings of components.
//!
//! One row of the table holds a setting's flag and its field, so validation, plans and adoption treat the two alike.
//! A setting that has no row is open to the user, and a change to it restarts its component.

mod table;

use crate::node::Component;

/// This describes one setting of a component. In a flag or a field, a star stands for any text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ComponentSetting {
    /// This is the name of the setting's flag, without dashes in front.
    pub flag: Option<&'static str>,
    /// This is the dotted path of the setting's field in the component's configuration file.
    pub field: Option<&'static str>,
    pub access: Access,
    pub class: Class,
}

/// Says whether the cluster file may give a setting a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Open,
    /// The value follows from the cluster's keys, addresses or data.
    Reserved,
    /// The setting is on by default, and must stay on.
    AlwaysOn,
    /// The value must match the runtime's, so it is open only where the runtime is the user's own.
    FollowsRuntime,
    /// The value must match the domain that the cluster's DNS serves.
    FollowsDomain,
    /// The flag has no effect on a component that has a configuration file.
    FieldOnly,
}

/// Says what it takes to change a setting on a running node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Nothing restarts.
    Live,
    /// The component restarts, and pods keep running.
    Restart,
    /// The component restarts, and running pods may depend on the value. An adoption must keep it.
    RestartAndKeep,
    /// Running pods would not follow the change, or would be restarted by it.
    Drain,
    /// The kubelet may refuse running pods when this number falls. It has the value `unset` by default.
    DrainIfLower { unset: u32 },
    /// The kubelet may refuse running pods when this list loses an item.
    DrainIfShorter,
}

impl Class {
    /// Returns whether running pods, or their tokens, may depend on the setting's value.
    pub fn binds_pods(self) -> bool {
        !matches!(self, Self::Live | Self::Restart)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == pattern,
    }
}

/// Returns a dotted path and each path above it: `a.b.c`, `a.b` and `a`.
fn with_parents(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(path).chain(path.rmatch_indices('.').map(|(end, _)| &path[..end]))
}

/// Returns every row of a component.
pub fn of(component: Component) -> impl Iterator<Item = &'static ComponentSetting> {
    table::rows(component).iter().copied().flatten()
}

pub fn by_flag(component: Component, name: &str) -> Option<&'static ComponentSetting> {
    of(component).find(|setting| setting.flag.is_some_and(|flag| matches(flag, name)))
}

/// Finds the setting whose field is at a dotted path, or contains that path.
pub fn by_field(component: Component, path: &str) -> Option<&'static ComponentSetting> {
    of(component).find(|setting| setting.field.is_some_and(|field| with_parents(path).any(|own| matches(field, own))))
}

/// Returns whether a flag takes the place of the field at a dotted path.
///
/// A flag that has no row is named like its field, as `--sync-frequency` is like `syncFrequency`.
pub fn overrides(component: Component, flag: &str, path: &str) -> bool {
    if let Some(setting) = by_flag(component, flag) {
        return by_field(component, path) == Some(setting);
    }
    // The gates of a flag are merged with those of the field.
    if flag == "feature-gates" {
        return false;
    }
    let letters = flag.replace('-', "");
    with_parents(path).any(|own| own.replace('.', "").eq_ignore_ascii_case(&letters))
}

/// Returns whether a component has a configuration file that `config` goes into.
pub fn has_config(component: Component) -> bool {
    !matches!(component, Component::Etcd | Component::ApiServer | Component::ControllerManager)
}
