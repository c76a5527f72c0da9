//! The two drivers of the engine that run on a control-plane node, with no user to ask: the operator and pull mode.

pub mod operator;
pub mod pull;
