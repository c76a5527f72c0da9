//! Certificates, rotations and the secrets file.
#![allow(clippy::unwrap_used)]

mod certificates;
mod rotation;
mod sops;
