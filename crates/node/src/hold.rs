//! Keeps the agent from starting anything while a request is stopping the control plane.

use std::sync::{Arc, Mutex, Weak};

use kubestead_spec::Locked;

/// A guard that keeps the agent from starting anything for as long as the guard exists.
pub(crate) type Hold = Arc<()>;

/// Tracks whether any [`Hold`] exists.
#[derive(Default)]
pub(crate) struct Holds(Mutex<Weak<()>>);

impl Holds {
    pub fn take(&self) -> Hold {
        let mut held = self.0.locked();
        let hold = held.upgrade().unwrap_or_default();
        *held = Arc::downgrade(&hold);
        hold
    }

    pub fn is_held(&self) -> bool {
        self.0.locked().strong_count() > 0
    }
}
