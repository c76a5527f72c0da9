//! The program against real clusters. `scripts/test` runs `real`, and `scripts/soak` runs `soak`.
//!
//! Most tests are suites of scenarios that share a cluster, and both scripts also take a scenario's name.
//! With `KEEP_FAILED=1`, a test that fails leaves its cluster up, and says where.
#![allow(clippy::unwrap_used)]

mod real;
mod soak;

use kubestead_testkit::Cluster;
use serde_json::Value;

/// The soak tests run the release build, which `scripts/soak` names.
fn program() -> String {
    std::env::var("KUBESTEAD_RELEASE").unwrap_or(env!("CARGO_BIN_EXE_kubestead").into())
}

fn cluster(patch: Value) -> Cluster {
    Cluster::new(program(), patch)
}
