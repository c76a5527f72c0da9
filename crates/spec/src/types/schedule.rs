use std::fmt;
use std::str::FromStr;

use croner::Cron;
use jiff::Timestamp;

use crate::Diagnostic;

/// Times in UTC, as the five fields of a crontab; or `off`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule(String);

as_text!(Schedule, { "type": "string" });

impl Schedule {
    pub fn hourly() -> Self {
        Self("0 * * * *".into())
    }

    /// Returns the first scheduled time after `time`, or None if the schedule is off.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let time = chrono::DateTime::from_timestamp(time.as_second(), 0)?;
        Timestamp::from_second(self.0.parse::<Cron>().ok()?.find_next_occurrence(&time, false).ok()?.timestamp()).ok()
    }
}

impl FromStr for Schedule {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let fields: Vec<&str> = text.split_whitespace().collect();
        let schedule = Self(fields.join(" "));
        let ever_fires =
            (fields.len() == 5 || text.starts_with('@')) && schedule.after(Timestamp::UNIX_EPOCH).is_some();
        let cure = r#"write minute, hour, day, month and weekday in UTC, as in "0 * * * *"; or @daily; or off"#;
        if ever_fires || text == "off" {
            Ok(schedule)
        } else {
            Err(Diagnostic::new(format!("{text:?} is not a schedule"), cure))
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
