//! When upstream stops publishing patches for each minor of Kubernetes.

use jiff::Timestamp;
use jiff::civil::{Date, date};
use jiff::tz::Offset;

use super::Version;

/// Upstream announces these dates at kubernetes.io/releases.
const END_OF_LIFE: [(u16, Date); 8] = [
    (31, date(2025, 11, 11)),
    (32, date(2026, 2, 28)),
    (33, date(2026, 6, 28)),
    (34, date(2026, 10, 27)),
    (35, date(2027, 2, 28)),
    (36, date(2027, 6, 28)),
    (37, date(2027, 10, 28)),
    (38, date(2028, 2, 28)),
];

impl Version {
    /// Returns the start of the day, in UTC, on which this minor's life ends. It is `None` for a minor that is newer
    /// than this program's table.
    pub fn end_of_life(self) -> Option<Timestamp> {
        let (_, day) = END_OF_LIFE.into_iter().find(|(minor, _)| *minor == self.minor)?;
        Offset::UTC.to_timestamp(day.at(0, 0, 0, 0)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tested_minor_has_an_end_and_an_unknown_one_has_none() {
        let end = |minor| Version { minor, patch: 0 }.end_of_life();
        for minor in Version::OLDEST_MINOR..=Version::NEWEST_TESTED.minor {
            assert!(end(minor).is_some(), "add 1.{minor} to the table");
        }
        assert_eq!(end(34).unwrap().to_string(), "2026-10-27T00:00:00Z");
        assert_eq!(end(99), None);
    }
}
