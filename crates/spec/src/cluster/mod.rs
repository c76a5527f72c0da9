//! The cluster file.

mod labels;
mod load;
mod model;
mod nodes;
mod pending;
mod validate;

pub use labels::{Effect, LabelKey, LabelValue, Labels, Taint};
pub use load::{Loaded, load, schema, template};
pub use model::*;
pub use nodes::{CONTROL_PLANE_LABEL, NodeDecl};

/// The most nodes that one file may describe.
pub const MAX_NODES: usize = 10_000;
/// Each node's pods get a range of this length out of `network.podCIDR`.
pub const NODE_RANGE_LENGTH: u8 = 24;
