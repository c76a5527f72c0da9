//! A simulated cluster for tests of the real engine. It needs no root, no network and no other program.
//!
//! The engine works on a real [`Folder`], and speaks the real protocols over in-memory streams. Each machine has a real
//! agent with its records in a temporary folder, so signatures, serials, generations and the lease are the product's
//! own. What would run on the hosts is a model: the units, etcd's membership, the Kubernetes API and its controllers.
//! Time is tokio's paused time, so a wait costs only the work that is done during it.
//!
//! The model checks its invariants five times in each simulated second, and every command ends by asserting that they
//! have held.
#![allow(clippy::unwrap_used)]

mod agent;
mod api;
mod backups;
mod cluster;
mod converged;
mod etcd;
mod folder;
mod invariants;
mod journal;
mod machine;
mod model;
mod provider;
mod releases;
mod seeds;
mod wire;

pub use api::fidelity::assert_api_is_like_the_model;
pub use cluster::SimCluster;
pub use folder::{Command, Folder};
pub use journal::Moment;
pub use releases::{NEW_VERSION, OLD_VERSION};
pub use seeds::{for_each_seed, with_one_seed};
