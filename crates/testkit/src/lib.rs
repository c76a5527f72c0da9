//! Real clusters and bare hosts for the tests and the benchmark. Whatever goes wrong here panics.
#![allow(clippy::unwrap_used)]

pub mod aws;
pub mod canaries;
mod cluster;
pub mod faults;
pub mod hetzner;
mod kubeadm;
mod lab;
mod leaves;
pub mod machines;
pub mod mirror;
pub mod nix;
pub mod pod_security;
pub mod policy;
mod programs;
mod project;
mod run;
pub mod s3;
mod servers;
mod stranger;
mod vm;
mod witness;
pub mod workload;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use kubeadm::Kubeadm;
pub use lab::Lab;
pub use leaves::credential;
pub use programs::Programs;
pub use project::{Project, ZONE};
pub use run::{Background, Output, run, shell};
pub use servers::Servers;
pub use stranger::{Capture, Stranger};
pub use vm::VirtualMachine;
pub use witness::{Witness, replicas};

/// Long enough for anything on a busy machine. No test asserts on speed.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

/// Tests that run containers take turns, since two cores bear one cluster.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a state that is bound to come, and panics with the last reason if it does not.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(reason) => assert!(started.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}: {reason}"),
        }
        std::thread::sleep((started.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_secs(1)));
    }
}

/// A name that no other run on this machine has.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}{:04x}", u16::from_be_bytes(kubestead_pki::random()))
}

/// Whether `SKIP_SCENARIOS`, a list of words, leaves a scenario in. It saves time while one is worked on.
pub fn is_wanted(scenario: &str) -> bool {
    !std::env::var("SKIP_SCENARIOS").is_ok_and(|words| words.split_whitespace().any(|word| scenario.contains(word)))
}

/// Whether this is a run of `scripts/soak`, which has time for all.
pub fn long() -> bool {
    std::env::var_os("LONG_SCENARIOS").is_some()
}

/// Runs the parts of a test that share a cluster, and names each as it starts. One that is marked `#[long]` is left to
/// `scripts/soak`, so no unmarked one may depend on it.
#[macro_export]
macro_rules! scenarios {
    ($subject:expr => $($(#[$only:ident])? $scenario:path),+ $(,)?) => {$(
        if $crate::is_wanted(stringify!($scenario)) $(&& $crate::$only())? {
            let started = std::time::Instant::now();
            eprintln!("-- {}", stringify!($scenario));
            $scenario($subject);
            eprintln!("   passed in {:.1} s", started.elapsed().as_secs_f64());
        }
    )+};
}
