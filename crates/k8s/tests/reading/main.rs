//! Reading objects as the API serves them, and objects that are incomplete or odd.
#![allow(clippy::unwrap_used)]

mod kinds;
mod odd;
