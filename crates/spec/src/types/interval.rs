use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Diagnostic;

/// A positive length of time in whole seconds, written as Kubernetes writes it: `90s`, `5m`, `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval(u32);

as_text!(Interval, { "type": "string", "pattern": "^([0-9]+[dhms])+$" });

impl Interval {
    pub const fn seconds(seconds: u32) -> Self {
        Self(seconds)
    }

    pub const fn minutes(minutes: u32) -> Self {
        Self(minutes * 60)
    }

    pub const fn hours(hours: u32) -> Self {
        Self(hours * 3600)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

fn seconds(text: &str) -> Option<u32> {
    text.split_inclusive(|c: char| !c.is_ascii_digit()).try_fold(0u32, |total, part| {
        let units = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];
        let (count, unit) = units.iter().find_map(|(letter, unit)| Some((part.strip_suffix(*letter)?, *unit)))?;
        total.checked_add(count.parse::<u32>().ok()?.checked_mul(unit)?)
    })
}

impl FromStr for Interval {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        seconds(text).filter(|seconds| *seconds > 0).map(Self).ok_or_else(|| {
            Diagnostic::new(
                format!("{text:?} is not a length of time"),
                "write whole numbers with the units s, m, h or d, such as 90s or 1h30m",
            )
        })
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        [(self.0 / 3600, 'h'), (self.0 / 60 % 60, 'm'), (self.0 % 60, 's')]
            .iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}
