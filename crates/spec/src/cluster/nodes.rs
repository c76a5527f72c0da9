//! The nodes that a cluster file describes.

use super::{Cluster, Effect, LabelKey, LabelValue, Labels, Pool, Taint};
use crate::{Invalid, Name};

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub(super) const POOL_LABEL: &str = "kubestead.dev/pool";

/// One node of the file.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeDecl<'a> {
    pub name: Name,
    /// None for a control-plane node.
    pub pool: Option<&'a Pool>,
}

impl NodeDecl<'_> {
    pub fn is_control_plane(&self) -> bool {
        self.pool.is_none()
    }

    pub fn labels(&self) -> Labels {
        let ours = match self.pool {
            Some(pool) => (LabelKey(POOL_LABEL.into()), LabelValue(pool.name.to_string())),
            None => (LabelKey(CONTROL_PLANE_LABEL.into()), LabelValue::default()),
        };
        self.pool.iter().flat_map(|pool| pool.labels.clone()).chain([ours]).collect()
    }

    pub fn taints(&self, cluster: &Cluster) -> Vec<Taint> {
        match self.pool {
            Some(pool) => pool.taints.clone(),
            None if cluster.control_plane_runs_workloads() => Vec::new(),
            None => {
                let key = LabelKey(CONTROL_PLANE_LABEL.into());
                vec![Taint { key, value: LabelValue::default(), effect: Effect::NoSchedule }]
            }
        }
    }
}

/// The control plane or a pool, as far as naming its nodes goes.
pub(super) struct Group<'a> {
    pub path: String,
    pub pool: Option<&'a Pool>,
    pub count: Option<u32>,
    pub ids: Option<&'a [u32]>,
}

impl Group<'_> {
    pub fn size(&self) -> usize {
        self.ids.map_or(self.count.unwrap_or(1) as usize, <[u32]>::len)
    }

    /// The path of the field that sets the size.
    pub fn size_path(&self) -> String {
        format!("{}.{}", self.path, if self.ids.is_some() { "ids" } else { "count" })
    }

    pub fn names(&self, cluster: &Name) -> impl Iterator<Item = Result<Name, Invalid>> {
        let ids = self.ids.map_or_else(|| (1..=self.count.unwrap_or(1)).collect(), <[u32]>::to_vec);
        let group = self.pool.map_or("cp", |pool| pool.name.as_str());
        ids.into_iter().map(move |id| {
            let name = format!("{cluster}-{group}-{id}");
            name.parse().map_err(|_| {
                let cause = format!("the node name {name} is longer than {} characters", Name::MAX_LENGTH);
                Invalid::new(cause, "shorten the name of the cluster or the pool")
            })
        })
    }
}

impl Cluster {
    pub fn name(&self) -> &Name {
        &self.metadata.name
    }

    pub fn control_plane_runs_workloads(&self) -> bool {
        self.spec.control_plane.run_workloads.unwrap_or(self.spec.pools.is_empty())
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        let planes = &self.spec.control_plane;
        let first =
            Group { path: "spec.controlPlane".into(), pool: None, count: planes.count, ids: planes.ids.as_deref() };
        let pools = self.spec.pools.iter().enumerate().map(|(index, pool)| Group {
            path: format!("spec.pools.{index}"),
            pool: Some(pool),
            count: pool.count,
            ids: pool.ids.as_deref(),
        });
        std::iter::once(first).chain(pools)
    }

    /// Every node of a validated file, the control plane first.
    pub fn nodes(&self) -> Vec<NodeDecl<'_>> {
        let mut nodes = Vec::new();
        for group in self.groups() {
            nodes.extend(group.names(self.name()).flatten().map(|name| NodeDecl { name, pool: group.pool }));
        }
        nodes
    }
}
