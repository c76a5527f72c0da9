//! The pause before work that has failed is tried again.

use std::time::Duration;

/// A pause that doubles with each failure in a row, up to a limit.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// Counts a failure, and returns how long to wait before the next try.
    pub fn after_failure(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.longest);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_limit_and_starts_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        assert_eq!([(); 5].map(|()| backoff.after_failure().as_secs()), [2, 4, 8, 10, 10]);
        backoff.reset();
        assert_eq!(backoff.after_failure().as_secs(), 2);
    }
}
