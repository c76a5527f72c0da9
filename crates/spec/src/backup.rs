//! How a control-plane node keeps backups, and how these are named.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Schedule;
use crate::node::Login;

const SUFFIX: &str = ".tar.gz.age";
const TIME: &str = "%Y%m%dT%H%M%SZ";
/// An upgrade takes one for each hop, and must not push out its own first.
const LEAST_KEPT: usize = 5;

pub const SCHEDULED: &str = "scheduled";
pub const MANUAL: &str = "manual";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backups {
    pub schedule: Schedule,
    pub keep: u32,
    /// In GiB.
    pub max_size: u32,
    /// Of age.
    pub recipients: Vec<String>,
    pub s3: Option<BucketSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BucketSpec {
    pub endpoint: String,
    pub bucket: String,
    pub region: String,
    pub path_style: bool,
    /// How the keys of this cluster's backups begin.
    pub folder: String,
    pub login: Login,
    /// An authority in PEM, in place of the system's.
    pub trust: Option<String>,
}

/// A backup, by what its name says.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupFile {
    pub taken_at: Timestamp,
    /// One word, as in `scheduled` or `before-1.34`.
    pub reason: String,
    pub size: u64,
}

impl BackupFile {
    /// None for a file that is not ours.
    pub fn parse(name: &str, size: u64) -> Option<Self> {
        let (time, reason) = name.strip_suffix(SUFFIX)?.split_once('-')?;
        let taken_at = jiff::tz::Offset::UTC.to_timestamp(jiff::civil::DateTime::strptime(TIME, time).ok()?).ok()?;
        let plain = reason.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
        Some(Self { taken_at, reason: reason.into(), size }).filter(|file| plain && file.name() == name)
    }

    pub fn name(&self) -> String {
        format!("{}-{}{SUFFIX}", self.taken_at.strftime(TIME), self.reason)
    }

    /// Each class is counted by itself, so that the hourly ones push out no other.
    fn class(&self) -> usize {
        [SCHEDULED, MANUAL].iter().position(|reason| *reason == self.reason).unwrap_or(2)
    }
}

impl Backups {
    /// What goes once `new` is safe: those beyond the count, and then, for room, scheduled ones before others.
    pub fn surplus(&self, mut files: Vec<BackupFile>, new: &BackupFile, room: u64) -> Vec<BackupFile> {
        // One from a clock that was ahead counts as the oldest.
        files.sort_by_key(|file| std::cmp::Reverse((file == new, file.taken_at <= new.taken_at, file.taken_at)));
        let mut counts = [0; 3];
        let beyond = |file: &mut BackupFile| {
            counts[file.class()] += 1;
            counts[file.class()] > (self.keep as usize).max(if file.reason == SCHEDULED { 1 } else { LEAST_KEPT })
        };
        let mut surplus: Vec<BackupFile> = files.extract_if(.., beyond).collect();
        files.sort_by_key(|file| (file != new, file.reason == SCHEDULED));
        while files.len() > 1 && files.iter().map(|file| file.size).sum::<u64>() > room {
            surplus.extend(files.pop());
        }
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(hour: u8, reason: &str) -> BackupFile {
        BackupFile::parse(&format!("20260102T{hour:02}0000Z-{reason}.tar.gz.age"), 10).unwrap()
    }

    #[test]
    fn only_our_own_names_are_backups() {
        assert_eq!(file(3, "before-1.34").taken_at.to_string(), "2026-01-02T03:00:00Z");
        for name in ["notes.txt", "20260102T030000Z-../x.tar.gz.age", "2026T03Z-manual.tar.gz.age", "a-b.tar.gz.age"] {
            assert_eq!(BackupFile::parse(name, 0), None, "{name}");
        }
    }

    #[test]
    fn the_count_and_the_room_take_the_oldest_scheduled_ones_and_never_the_new() {
        let rules = Backups { schedule: Schedule::hourly(), keep: 2, max_size: 1, recipients: Vec::new(), s3: None };
        let all = [(1, "before-1.34"), (2, MANUAL), (3, SCHEDULED), (4, SCHEDULED), (5, SCHEDULED), (23, SCHEDULED)];
        let all: Vec<_> = all.map(|(hour, reason)| file(hour, reason)).into();
        let gone = |room| -> Vec<usize> {
            let surplus = rules.surplus(all.clone(), &all[4], room);
            surplus.iter().map(|gone| all.iter().position(|file| file == gone).unwrap()).collect()
        };
        assert_eq!([gone(u64::MAX), gone(30), gone(1)], [vec![2, 5], vec![2, 5, 3], vec![2, 5, 3, 0, 1]]);
    }
}
