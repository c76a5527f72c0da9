//! The planner, against a model of a cluster that its own steps change.
#![allow(clippy::unwrap_used)]

mod convergence;
mod plans;
mod preflight;
mod rendering;
mod world;
