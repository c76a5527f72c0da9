//! The one way in which a mutex is taken.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub trait Locked<T> {
    /// Locks the mutex and ignores poisoning. A release build aborts at a panic, and a test should fail only at its
    /// first panic.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
