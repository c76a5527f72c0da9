//! This agent's vote for the one writer. It lives in memory, and ends with the run's connections.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use kubestead_protocol::{Holder, LEASE_EXPIRY};
use kubestead_spec::Locked;
use tokio::time::Instant;

/// Kept by each connection of the holder.
pub(crate) type Grip = Arc<Holder>;

#[derive(Default)]
pub(crate) struct Lease(Mutex<Option<(Weak<Holder>, Instant)>>);

fn live(grant: &Option<(Weak<Holder>, Instant)>) -> Option<Grip> {
    grant.as_ref().filter(|(_, renewed)| renewed.elapsed() < LEASE_EXPIRY).and_then(|(holder, _)| holder.upgrade())
}

impl Lease {
    fn grant(&self) -> MutexGuard<'_, Option<(Weak<Holder>, Instant)>> {
        self.0.locked()
    }

    /// Takes or renews the lease, or says who has it.
    pub fn take(&self, holder: Holder) -> Result<Grip, Grip> {
        let mut grant = self.grant();
        let grip = match live(&grant) {
            Some(other) if other.run != holder.run => return Err(other),
            Some(same) => same,
            None => Arc::new(holder),
        };
        *grant = Some((Arc::downgrade(&grip), Instant::now()));
        Ok(grip)
    }

    /// The holder, if it is another than the one that this grip belongs to.
    pub fn rival(&self, grip: Option<&Grip>) -> Option<Grip> {
        live(&self.grant()).filter(|holder| grip.is_none_or(|own| own.run != holder.run))
    }
}
