//! Works out which pod has which address, and which pods a selector matches.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;

use super::Scope;
use super::model::{Pod, World};
use super::selector::{Index, Labels, Selector};

pub(super) struct Member<'a> {
    pub pod: &'a Pod,
    pub addresses: Vec<IpAddr>,
    pub is_local: bool,
}

pub(super) struct Namespace<'a> {
    pub name: &'a str,
    pub labels: &'a Labels,
    /// The indexes of this namespace's pods in `Directory::members`.
    pub members: Range<usize>,
}

pub(super) struct Directory<'a> {
    /// The pods, sorted by namespace and name. No two share an address.
    pub members: Vec<Member<'a>>,
    /// The namespaces that have pods, sorted by name.
    pub namespaces: Vec<Namespace<'a>>,
    pods_by_label: Index<'a>,
    namespaces_by_label: Index<'a>,
}

/// Maps each address to the index of its pod in `world.pods`. A pod's status may still show an address that another pod
/// has by now.
fn holders(world: &World, scope: &Scope) -> HashMap<IpAddr, usize> {
    let pods: Vec<&Pod> = world.pods.values().collect();
    let mut holders = HashMap::<IpAddr, usize>::new();
    let is_own = |address: &IpAddr| scope.own.iter().any(|range| range.contains(address));
    for (place, pod) in pods.iter().enumerate() {
        // Another node's kubelet is not trusted to report an address in this node's range.
        let credible =
            |address: &&IpAddr| is_own(address) == (pod.node == scope.node) && !world.claims.contains_key(address);
        for address in pod.addresses.iter().filter(credible) {
            let holder = holders.entry(*address).or_insert(place);
            *holder = if pods[*holder].created < pod.created { place } else { *holder };
        }
    }
    let local: HashMap<_, usize> = (0..)
        .zip(&world.pods)
        .filter(|(_, (_, pod))| pod.node == scope.node)
        .map(|(place, (key, pod))| ((key, &pod.uid), place))
        .collect();
    holders.extend(world.claims.iter().filter_map(|(address, (key, uid))| Some((*address, *local.get(&(key, uid))?))));
    holders
}

impl<'a> Directory<'a> {
    pub fn new(world: &'a World, scope: &Scope) -> Self {
        let mut addresses = vec![Vec::new(); world.pods.len()];
        for (address, place) in holders(world, scope) {
            addresses[place].push(address);
        }
        let known: HashMap<&str, &Labels> =
            world.namespaces.iter().map(|((_, name), labels)| (name.as_str(), labels)).collect();
        let mut members = Vec::new();
        let mut namespaces = Vec::<Namespace<'_>>::new();
        for (((name, _), pod), mut addresses) in world.pods.iter().zip(addresses) {
            // Leave a pod out until its namespace is known, because until then the rules for the pod cannot be decided.
            let Some(labels) = known.get(name.as_str()) else { continue };
            if addresses.is_empty() {
                continue;
            }
            match namespaces.last_mut().filter(|last| last.name == name) {
                Some(last) => last.members.end += 1,
                None => namespaces.push(Namespace { name, labels, members: members.len()..members.len() + 1 }),
            }
            addresses.sort_unstable();
            members.push(Member { pod, addresses, is_local: pod.node == scope.node });
        }
        Self {
            pods_by_label: Index::new(members.iter().map(|member| &member.pod.labels).collect()),
            namespaces_by_label: Index::new(namespaces.iter().map(|namespace| namespace.labels).collect()),
            members,
            namespaces,
        }
    }

    pub fn in_namespace(&self, name: &str, pods: &'a Selector) -> Vec<usize> {
        let found = self.namespaces.binary_search_by_key(&name, |namespace| namespace.name);
        found.map(|at| self.pods_by_label.select(pods, self.namespaces[at].members.clone())).unwrap_or_default()
    }

    pub fn in_namespaces(&self, namespaces: &'a Selector, pods: &'a Selector) -> Vec<usize> {
        if *namespaces == Selector::default() {
            return self.pods_by_label.select(pods, 0..self.members.len());
        }
        let matched = self.namespaces_by_label.select(namespaces, 0..self.namespaces.len());
        let run =
            |run: &[usize]| self.namespaces[run[0]].members.start..self.namespaces[run[run.len() - 1]].members.end;
        matched
            .chunk_by(|one, next| one + 1 == *next)
            .flat_map(|adjacent| self.pods_by_label.select(pods, run(adjacent)))
            .collect()
    }

    pub fn addresses(&self, places: impl IntoIterator<Item = usize>) -> impl Iterator<Item = IpAddr> {
        places.into_iter().flat_map(|place| self.members[place].addresses.iter().copied())
    }
}
