//! What became of each part of a run.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    Passed(Duration),
    /// The time includes the removal of the subject. The message is that of the panic.
    Failed {
        time: Duration,
        message: String,
    },
    NotRun {
        reason: String,
    },
}

/// The outcome of a scenario, or of making or removing a subject.
pub(super) struct Entry {
    pub name: &'static str,
    pub outcome: Outcome,
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name;
        match &self.outcome {
            Outcome::Passed(time) => write!(formatter, "  passed  {:6.1} s  {name}", time.as_secs_f64()),
            Outcome::Failed { time, message } => {
                let first_line = message.lines().next().unwrap_or_default();
                write!(formatter, "  FAILED  {:6.1} s  {name}: {first_line}", time.as_secs_f64())
            }
            Outcome::NotRun { reason } => write!(formatter, "  NOT RUN           {name}: {reason}"),
        }
    }
}

/// The entries are in the order in which they ended. A scenario has one for each subject that it ran on.
#[derive(Default)]
pub(super) struct Report {
    pub entries: Vec<Entry>,
}

impl Report {
    /// Returns a line for everything that has not passed.
    pub fn problems(&self) -> Vec<String> {
        let problems = self.entries.iter().filter(|entry| !matches!(entry.outcome, Outcome::Passed(_)));
        problems.map(Entry::to_string).collect()
    }
}
