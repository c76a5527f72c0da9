//! Runs blocking work from asynchronous code.

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs work that may block for long, such as a prompt. On a runtime with several threads, the other tasks go on
/// meanwhile, so the lease is still renewed.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}
