//! Checks of NetworkPolicy that share no code with its enforcement.

pub mod cases;
pub mod cast;

mod probe;

pub use kubestead_sim::policy::{Connection, Evaluator, Protocol, addresses};
pub use probe::{PROBE_IMAGE, Prober, SINK_PORT, Target, probe_image, probe_pod};
