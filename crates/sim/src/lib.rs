//! Models for the tests that need no root. They use only the pure crates, so that those crates' tests build quickly.
//! The models panic on any error.
#![allow(clippy::unwrap_used)]

pub mod objects;
pub mod pod_security;
pub mod policy;
pub mod world;
