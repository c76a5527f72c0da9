//! The one way in which a mutex is taken.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub trait Locked<T> {
    /// Poison is passed over: a release build ends at a panic, and a test should fail only where it began to.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
