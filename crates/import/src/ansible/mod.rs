//! Reads an inventory by Ansible's rules. This module knows nothing of Kubernetes.

mod files;
mod ini;
mod pattern;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use kubestead_spec::cluster::MAX_NODES;
use kubestead_spec::yaml::{MAX_DEPTH, Node};
use kubestead_spec::{Diagnostic, Problem};

use crate::Error;
use crate::source::{Format, Source, VAULT, scalar};

pub type Variables = BTreeMap<Rc<str>, Variable>;

#[derive(Clone)]
pub struct Variable {
    pub value: Node,
    /// The file that sets the variable, relative to the inventory's folder.
    pub file: Rc<str>,
}

#[derive(Default)]
pub struct Host {
    pub name: String,
    /// The place where the inventory first names the host.
    pub span: Range<usize>,
    /// The host's groups. After `Inventory::resolve`, the set includes their ancestors.
    pub groups: BTreeSet<String>,
    /// The host's variables. After `Inventory::resolve`, they include those from its groups, `group_vars` and
    /// `host_vars`.
    pub variables: Variables,
}

#[derive(Default)]
struct Group {
    parents: BTreeSet<String>,
    variables: Variables,
}

#[derive(Default)]
pub struct Inventory {
    /// The hosts, in the order in which the file names them.
    pub hosts: Vec<Host>,
    /// The files of variables that were not read, because ansible-vault has encrypted them as a whole.
    pub sealed: Vec<String>,
    file: Rc<str>,
    places: BTreeMap<String, usize>,
    groups: BTreeMap<String, Group>,
}

/// Reads an inventory, and returns the hosts, groups and variables that `ansible-inventory --list` would show.
pub fn read(path: &Path) -> Result<Inventory, Error> {
    let source = Source::read(path)?;
    Inventory::parse(&source)?.resolve(&source)
}

impl Inventory {
    pub(crate) fn parse(source: &Source) -> Result<Self, Error> {
        if source.text.starts_with(VAULT) {
            return Err(
                source.refuse(Diagnostic::new("the file is encrypted", "import what `ansible-vault view` prints"))
            );
        }
        let file = source.path.file_name().unwrap_or_default().to_string_lossy().into();
        let mut inventory = Self { file, ..Self::default() };
        match source.format() {
            Format::Yaml => source.yaml()?.map_or(Ok(()), |root| yaml::read(&root, &mut inventory)),
            _ => ini::read(&source.text, &mut inventory),
        }
        .map_err(|problem| source.refuse(problem))?;
        Ok(inventory)
    }

    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.groups.keys().map(String::as_str)
    }

    fn group(&mut self, name: &str) -> &mut Group {
        self.groups.entry(name.into()).or_default()
    }

    fn set(&mut self, group: &str, key: &str, value: Node) {
        let file = self.file.clone();
        self.group(group).variables.insert(key.into(), Variable { value, file });
    }

    fn add_hosts(
        &mut self,
        group: &str,
        pattern: &str,
        span: &Range<usize>,
        own: &[(&str, Node)],
    ) -> Result<(), Problem> {
        let (names, port) = pattern::expand(pattern).map_err(|invalid| invalid.at(span.clone()))?;
        let port = port.map(|port| ("ansible_port", scalar(port, true, span.clone())));
        for name in names {
            let next = self.hosts.len();
            let place = *self.places.entry(name.clone()).or_insert(next);
            if place == MAX_NODES {
                return Err(pattern::too_many().at(span.clone()));
            } else if place == next {
                self.hosts.push(Host { name, span: span.clone(), ..Host::default() });
            }
            self.hosts[place].groups.insert(group.into());
            // Ansible takes the port from a host pattern only the first time that the inventory names the host.
            for (key, value) in port.iter().filter(|_| place == next).chain(own) {
                self.hosts[place]
                    .variables
                    .insert((*key).into(), Variable { value: value.clone(), file: self.file.clone() });
            }
        }
        Ok(())
    }

    /// Returns the given groups with all their ancestors, including `all`.
    fn lineage(&self, groups: &BTreeSet<String>) -> BTreeSet<String> {
        let mut found = BTreeSet::from(["all".to_owned()]);
        let mut next = Vec::from_iter(groups);
        while let Some(name) = next.pop() {
            if found.insert(name.clone()) {
                next.extend(self.groups.get(name).into_iter().flat_map(|group| &group.parents));
            }
        }
        found
    }

    fn add_child(&mut self, parent: &str, child: &str, span: &Range<usize>) -> Result<(), Problem> {
        if self.lineage(&[parent.into()].into()).contains(child) {
            return Err(
                Diagnostic::new("this group would be inside itself", "remove it from these children").at(span.clone())
            );
        }
        self.group(child).parents.insert(parent.into());
        Ok(())
    }

    /// Adds every host of the groups in `from` to `group`, as a playbook's `group_by` does.
    pub(crate) fn gather(&mut self, group: &str, from: &[&str]) {
        self.group(group);
        for place in 0..self.hosts.len() {
            let own = self.lineage(&self.hosts[place].groups);
            if from.iter().any(|name| own.contains(*name)) {
                self.hosts[place].groups.insert(group.into());
            }
        }
    }

    /// Returns the depth of each group, which is the length of its longest chain of parents up to `all`.
    fn depths(&self) -> Result<BTreeMap<&str, usize>, Diagnostic> {
        let mut depths: BTreeMap<_, _> = self.groups().map(|name| (name, usize::from(name != "all"))).collect();
        for _ in 0..MAX_DEPTH {
            let below = |group: &Group| {
                group.parents.iter().filter_map(|name| depths.get(name.as_str())).max().map(|depth| depth + 1)
            };
            let next = self
                .groups
                .iter()
                .map(|(name, group)| (name.as_str(), below(group).unwrap_or(depths[name.as_str()])))
                .collect();
            if depths == next {
                return Ok(depths);
            }
            depths = next;
        }
        Err(Diagnostic::new(format!("groups are nested deeper than the limit of {MAX_DEPTH}"), "flatten them"))
    }

    /// Works out each host's groups and variables. From lowest to highest precedence, variables come from groups in the
    /// inventory, `group_vars`, the host's entry in the inventory, and `host_vars`. Groups are ordered by depth, then
    /// priority, then name, and a later group wins.
    pub(crate) fn resolve(mut self, source: &Source) -> Result<Self, Error> {
        self.group("all");
        self.group("ungrouped");
        let mut hosts = std::mem::take(&mut self.hosts);
        let mut sealed = Vec::new();
        let mut filed = BTreeMap::new();
        let mut priorities = BTreeMap::new();
        for (name, group) in &mut self.groups {
            let own = group.variables.remove("ansible_group_priority");
            priorities.insert(name.clone(), own.and_then(|own| own.value.text()?.parse::<i64>().ok()).unwrap_or(1));
        }
        let depths = self.depths().map_err(|invalid| source.refuse(invalid))?;
        for host in &mut hosts {
            host.groups.retain(|name| name != "all" && name != "ungrouped");
            if host.groups.is_empty() {
                host.groups.insert("ungrouped".into());
            }
            host.groups = self.lineage(&host.groups);
            let mut order = Vec::from_iter(&host.groups);
            order.sort_by_key(|name| (depths.get(name.as_str()), priorities.get(*name)));
            let listed = order.iter().filter_map(|name| self.groups.get(*name));
            let mut variables: Variables = listed.flat_map(|group| group.variables.clone()).collect();
            for name in order {
                if !filed.contains_key(name) {
                    filed.insert(name.clone(), files::read(source.folder(), "group_vars", name, &mut sealed)?);
                }
                variables.extend(filed[name].clone());
            }
            variables.append(&mut host.variables);
            variables.extend(files::read(source.folder(), "host_vars", &host.name, &mut sealed)?);
            host.variables = variables;
        }
        Ok(Self { hosts, sealed, ..self })
    }
}
