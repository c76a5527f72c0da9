//! Waits for AWS. Every wait has a timeout and a reason to report.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

/// The timeout for a change to show in AWS's listings.
pub const TO_SHOW: Duration = Duration::from_secs(60);
/// The timeout for an instance, a volume or a load balancer to change its state.
pub const TO_FINISH: Duration = Duration::from_secs(600);

pub struct Wait {
    started: Instant,
}

impl Wait {
    pub fn start() -> Self {
        Self { started: Instant::now() }
    }

    pub fn is_past(&self, limit: Duration) -> bool {
        self.started.elapsed() >= limit
    }

    /// Sleeps before the next poll, for longer as the wait goes on. Fails once the wait has reached `limit`.
    pub async fn pause(&self, limit: Duration, reason: impl Display) -> Result<()> {
        ensure!(!self.is_past(limit), "gave up after {} s of waiting for {reason}", limit.as_secs());
        tracing::debug!("waiting for {reason}");
        sleep((self.started.elapsed() / 3).clamp(Duration::from_millis(50), Duration::from_secs(3))).await;
        Ok(())
    }
}
