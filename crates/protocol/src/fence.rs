//! The lease's fencing token, and its expiry.

use std::time::Duration;

/// A lease that its holder has not renewed for this long is free, even if the connection lingers.
pub const LEASE_EXPIRY: Duration = Duration::from_secs(60);

/// Counts how many times, since its machine booted, an agent has given its vote to a run other than the previous
/// holder.
///
/// A run that gets the same term again knows that no other run has had that vote in between. The term is the body of
/// the answer to `Request::Lease`, and is zero if the answer has no body.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Term(pub u64);

impl Term {
    pub fn from_body(body: &[u8]) -> Self {
        Self(body.try_into().map_or(0, u64::from_be_bytes))
    }

    pub fn to_body(self) -> Vec<u8> {
        self.0.to_be_bytes().into()
    }

    /// Returns whether a vote has stayed with one run from the earlier term to this one. A step from 0 to 1 qualifies:
    /// a run may upgrade an agent that does not count terms, and is then the first holder that the new agent counts.
    pub fn continues(self, earlier: Self) -> bool {
        self == earlier || (earlier.0, self.0) == (0, 1)
    }
}
