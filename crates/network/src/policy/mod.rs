//! Compiles NetworkPolicies and namespace isolation to nftables rules. This module does no I/O.

mod compile;
mod directory;
mod isolation;
mod model;
mod scope;
mod selector;
mod text;

pub use compile::compile;
pub use isolation::{GLOBAL_LABEL, GROUP_LABEL};
pub use model::World;
pub(crate) use model::{Pod, Policy};
pub use scope::Scope;
pub(crate) use selector::Labels;
