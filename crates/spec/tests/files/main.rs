//! The cluster file and the Cluster resource, as they are read and validated.
#![allow(clippy::unwrap_used)]

mod clouds;
mod cluster_file;
mod network_and_addons;
mod pull;
mod resource;
mod settings;
mod tenants;
