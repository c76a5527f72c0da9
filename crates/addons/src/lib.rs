//! Add-ons: reading their files, comparing them with a cluster, applying them, and pruning what has left them.
//!
//! The command line and the control plane's agents share this crate, and also each add-on's record in the cluster.

mod api;
mod causes;
pub mod chart;
mod claims;
mod compression;
mod data;
pub mod demands;
mod diff;
pub mod digests;
mod effect;
#[cfg(test)]
mod fake_api;
mod faults;
pub mod files;
pub mod health;
pub mod helm;
mod jobs;
mod kustomization;
pub mod limits;
pub mod manifests;
pub mod namespace;
mod object;
pub mod prune;
mod ready;
mod record;
mod release;
mod shield;
pub mod survey;
mod suspect;
#[cfg(test)]
mod testing;
pub mod tracker;
mod walk;
mod wanted;
mod yaml;

pub use api::Api;
pub use compression::{gunzip, gzip};
pub use effect::Effect;
pub use faults::Faults;
pub use object::{Id, Object};
pub use record::{Record, State};
pub use release::{Release, ReleaseId, Rendered};
pub use wanted::Wanted;

/// The number of requests that one add-on may have in flight at once.
const PARALLEL: usize = 8;
/// How long a run retries after a fault that may be transient.
pub const RETRYING: std::time::Duration = std::time::Duration::from_secs(10);
