//! The sequence of releases that leads from the running version to the version in the file.

use kubestead_spec::{Version, VersionRequest};

use crate::Job;
use crate::{Desired, Observed};

#[derive(Debug, Clone)]
pub struct Route {
    /// The version of the oldest API server, or `None` before any has been configured.
    pub from: Option<Version>,
    /// One release for each minor on the way. The last is the file's version.
    pub hops: Vec<VersionRequest>,
    /// Whether every API server is known to have the file's minor, even one that does not answer now. Kubelets are
    /// upgraded only after all API servers, starting with the control plane's, so one upgraded kubelet on the control
    /// plane proves it.
    pub is_settled: bool,
}

impl Route {
    pub fn new(desired: &Desired, observed: &Observed) -> Self {
        let control_plane_nodes: Vec<(Version, Version)> =
            observed.specs().filter_map(|spec| Some((spec.api_version()?, spec.kubernetes))).collect();
        let from = control_plane_nodes.iter().map(|(api, _)| *api).min();
        let target = desired.version(observed);
        let begun = |minor| control_plane_nodes.iter().map(|(api, _)| *api).filter(|api| api.minor == minor).max();
        let between = from.into_iter().flat_map(|from| from.minor + 1..target.minor);
        let hops = between.map(|minor| begun(minor).map_or(VersionRequest { minor, patch: None }, Into::into));
        let is_settled = control_plane_nodes.is_empty()
            || control_plane_nodes.iter().any(|(_, kubelet)| kubelet.minor == target.minor);
        match from {
            // A node that is replaced in an unfinished upgrade takes the oldest API server's release, and nothing else moves.
            Some(from) if desired.orders.job == Some(Job::Nodes) && !is_settled => {
                Self { from: Some(from), hops: vec![from.into()], is_settled: true }
            }
            _ => Self { from, hops: hops.chain([target]).collect(), is_settled },
        }
    }

    pub fn target(&self) -> VersionRequest {
        self.hops[self.hops.len() - 1]
    }

    /// Returns the release for a control-plane node that is added before any hop.
    pub fn start(&self) -> VersionRequest {
        self.from.filter(|from| from.minor != self.target().minor).map_or(self.target(), Into::into)
    }
}
