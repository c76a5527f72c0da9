//! Reads a cluster that kubeadm runs, and plans to take it over.

mod discover;
mod document;
mod draft;
mod read;

pub use self::discover::{Discovery, discover};
pub(crate) use self::draft::{observe_adoption, plan_takeover};
