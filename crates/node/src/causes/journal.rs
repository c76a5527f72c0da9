//! Reads from the journal what a unit has logged lately, and how its last process ended.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kubestead_spec::node::Component;
use kubestead_sys::process;
use serde::Deserialize;

const FIELDS: &str = "--output-fields=MESSAGE,PRIORITY,_PID,EXIT_CODE,EXIT_STATUS,UNIT_RESULT";
/// This many lines reach back past the usage that a component prints after an error in its flags.
const LINES: &str = "--lines=600";
/// A process's last lines may reach the journal this many microseconds after systemd's record of its exit. The next
/// process starts later than that.
const LAG: i64 = 500_000;

/// The journal gives every value as text.
#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
struct Entry {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    time: String,
    #[serde(rename = "_PID")]
    pid: Option<String>,
    message: Option<String>,
    priority: Option<String>,
    exit_code: Option<String>,
    exit_status: Option<String>,
    unit_result: Option<String>,
}

impl Entry {
    fn microsecond(&self) -> i64 {
        self.time.parse().unwrap_or(0)
    }

    fn is_systemds(&self) -> bool {
        self.pid.as_deref() == Some("1")
    }

    fn exit(&self) -> Option<Exit> {
        let status = self.exit_status.as_ref()?.parse().ok()?;
        Some(if self.exit_code.as_ref()? == "exited" { Exit::Status(status) } else { Exit::Signal(status) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Status(u8),
    Signal(u8),
}

#[derive(Default)]
pub(super) struct Journal(Vec<Entry>);

impl Journal {
    /// Reads the unit's entries that are no older than `age`.
    pub async fn read(component: Component, age: Duration) -> Result<Self> {
        let unit = format!("--unit={}", component.unit());
        let printed = process::run("journalctl", ["--quiet", "--output=json", FIELDS, LINES, unit.as_str()]).await?;
        Ok(Self::parse(&printed, Timestamp::now().as_microsecond() - age.as_micros() as i64))
    }

    /// An entry whose message is not text is left out.
    pub fn parse(printed: &str, since: i64) -> Self {
        let entries = printed.lines().filter_map(|line| serde_json::from_str::<Entry>(line).ok());
        Self(entries.filter(|entry| entry.microsecond() >= since).collect())
    }

    /// Returns the times and the ways in which processes have ended, with the last one first.
    fn exits(&self) -> impl Iterator<Item = (i64, Exit)> {
        let records = self.0.iter().rev().filter(|entry| entry.is_systemds());
        records.filter_map(|entry| Some((entry.microsecond(), entry.exit()?)))
    }

    fn lines_between(&self, after: i64, until: i64) -> Vec<&str> {
        let entries = self.0.iter().filter(|entry| !entry.is_systemds());
        let entries = entries.filter(|entry| entry.microsecond() > after && entry.microsecond() <= until);
        entries.filter_map(|entry| entry.message.as_deref()).collect()
    }

    /// Returns how the last process ended, and the lines that it logged.
    pub fn last_run(&self) -> Option<(Exit, Vec<&str>)> {
        let mut exits = self.exits();
        let (ended, exit) = exits.next()?;
        let began = exits.next().map_or(0, |(time, _)| time + LAG);
        Some((exit, self.lines_between(began, ended + LAG)))
    }

    /// Returns the lines that have been logged since a process last ended.
    pub fn current_run(&self) -> Vec<&str> {
        self.lines_between(self.exits().next().map_or(0, |(time, _)| time + LAG), i64::MAX)
    }

    /// Returns systemd's own error about the unit, such as that it cannot read a file that the unit names.
    pub fn systemds_error(&self) -> Option<&str> {
        let is_error = |entry: &&Entry| entry.is_systemds() && entry.priority.as_deref() == Some("3");
        // The first of a failed start's errors gives the reason, and the rest only say that it failed.
        self.0.iter().filter(is_error).find_map(|entry| entry.message.as_deref())
    }

    /// Returns whether systemd has seen the OOM killer at work in the unit. It can see that only with cgroup v2.
    pub fn has_oom_kill(&self) -> bool {
        self.0.iter().any(|entry| entry.unit_result.as_deref() == Some("oom-kill"))
    }
}
