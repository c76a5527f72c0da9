//! Tests that run containers take turns, because two cores can run only one cluster.

use std::sync::{Condvar, Mutex};

/// How many tests have a turn now.
static TAKEN: Mutex<usize> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();

/// The right to run containers. It ends when this is dropped.
#[must_use]
pub struct Turn(());

/// Waits until no other test runs containers. With `CLUSTERS_AT_ONCE=N`, that many tests may have a turn together.
pub fn turn() -> Turn {
    let limit: usize = match std::env::var("CLUSTERS_AT_ONCE") {
        Ok(text) => text.parse().ok().filter(|limit| *limit > 0).expect("CLUSTERS_AT_ONCE is a number above zero"),
        Err(_) => 1,
    };
    let mut taken = RETURNED.wait_while(TAKEN.lock().unwrap(), |taken| *taken >= limit).unwrap();
    *taken += 1;
    Turn(())
}

impl Drop for Turn {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap() -= 1;
        RETURNED.notify_one();
    }
}
