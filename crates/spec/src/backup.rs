//! How a control-plane node keeps backups, and how these are named.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Schedule;
use crate::node::Login;

const SUFFIX: &str = ".tar.gz.age";
const TIME: &str = "%Y%m%dT%H%M%SZ";
/// At least this many backups stay in each class other than the scheduled one. An upgrade takes a backup for each minor
/// version, and must not push out the first one that it took.
const LEAST_KEPT: usize = 5;

pub const SCHEDULED: &str = "scheduled";
pub const MANUAL: &str = "manual";
pub const BEFORE_RESTORE: &str = "before-restore";
/// The reason of a backup that was made from an etcd member's files begins with this prefix, and ends with etcd's
/// revision.
pub const SALVAGED: &str = "salvaged-";

/// The control-plane nodes all take their scheduled backups for one time within this span.
const ONE_ROUND: SignedDuration = SignedDuration::from_secs(90);

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const WEEK: i64 = 7 * DAY;
/// Thinning keeps the last backup of each period up to an age, both in seconds. Periods count from the epoch, so the
/// last backup of a week was also the last of its day and of its hour. With five weeks, one is always a month old.
const PERIODS: [(i64, i64); 3] = [(HOUR, DAY), (DAY, WEEK), (WEEK, 5 * WEEK + 3 * DAY)];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backups {
    pub schedule: Schedule,
    pub keep: u32,
    /// If this is true, scheduled backups beyond `keep` are thinned by age. Otherwise they are all deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub thin: bool,
    /// The size limit is in GiB.
    pub max_size: u32,
    /// Backups are encrypted for these age recipients.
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
    /// The object keys of this cluster's backups begin with this prefix.
    pub folder: String,
    pub login: Login,
    /// This CA certificate, in PEM, is trusted in place of the system's CAs.
    pub trust: Option<String>,
}

/// A backup file is described by its size and by what its name says.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupFile {
    pub taken_at: Timestamp,
    /// The reason is one word, as in `scheduled` or `before-1.34`.
    pub reason: String,
    pub size: u64,
}

impl BackupFile {
    /// Parses the name of a backup file. Returns None for a name that Kubestead would not have written.
    pub fn parse(name: &str, size: u64) -> Option<Self> {
        let (time, reason) = name.strip_suffix(SUFFIX)?.split_once('-')?;
        let taken_at = jiff::tz::Offset::UTC.to_timestamp(jiff::civil::DateTime::strptime(TIME, time).ok()?).ok()?;
        let plain = reason.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
        let file = Self { taken_at, reason: reason.into(), size };
        if plain && file.name() == name { Some(file) } else { None }
    }

    pub fn name(&self) -> String {
        format!("{}-{}{SUFFIX}", self.taken_at.strftime(TIME), self.reason)
    }

    /// Returns etcd's revision, for a backup that was made from a member's files.
    pub fn salvaged_revision(&self) -> Option<u64> {
        self.reason.strip_prefix(SALVAGED)?.parse().ok()
    }

    /// Returns whether the backup may hold stale or damaged data. Such a backup pushes out no other.
    pub fn is_suspect(&self) -> bool {
        self.salvaged_revision().is_some() || self.reason == BEFORE_RESTORE
    }

    /// Returns whether a node that has this backup has no use for the other: it is the same one, or another node's
    /// from the same round of the schedule.
    pub fn stands_for(&self, other: &Self) -> bool {
        let slack = if self.reason == SCHEDULED { ONE_ROUND } else { SignedDuration::ZERO };
        self.reason == other.reason && self.taken_at.duration_since(other.taken_at).abs() <= slack
    }

    /// Returns the backup's class: scheduled, manual or other. Each class is counted separately, so that the hourly
    /// backups push out no others.
    fn class(&self) -> usize {
        [SCHEDULED, MANUAL].iter().position(|reason| *reason == self.reason).unwrap_or(2)
    }
}

impl Backups {
    /// Returns the backups to delete once `new` is safely stored. First come those that neither the count nor thinning
    /// keeps. Then more are added until the rest fit into `room` bytes, scheduled ones before others.
    pub fn surplus(&self, mut files: Vec<BackupFile>, new: &BackupFile, room: u64) -> Vec<BackupFile> {
        // A backup that was dated by a clock that ran ahead counts as the oldest.
        files.sort_by_key(|file| std::cmp::Reverse((file == new, file.taken_at <= new.taken_at, file.taken_at)));
        let by_age = if self.thin { last_of_each_period(&files, new.taken_at) } else { BTreeSet::new() };
        let mut counts = [0; 3];
        let is_surplus = |file: &mut BackupFile| {
            counts[file.class()] += 1;
            let least = if file.reason == SCHEDULED { 1 } else { LEAST_KEPT };
            counts[file.class()] > least.max(self.keep as usize) && !by_age.contains(file)
        };
        let mut surplus: Vec<BackupFile> = files.extract_if(.., is_surplus).collect();
        files.sort_by_key(|file| (file != new, file.reason == SCHEDULED));
        while files.len() > 1 && files.iter().map(|file| file.size).sum::<u64>() > room {
            surplus.extend(files.pop());
        }
        surplus
    }
}

/// Returns the scheduled backups that thinning keeps. `files` begin with the newest.
fn last_of_each_period(files: &[BackupFile], now: Timestamp) -> BTreeSet<BackupFile> {
    let mut kept = BTreeSet::new();
    for (length, max_age) in PERIODS {
        let mut periods = BTreeSet::new();
        for file in files.iter().filter(|file| file.reason == SCHEDULED) {
            let age = now.as_second() - file.taken_at.as_second();
            if (0..max_age).contains(&age) && periods.insert(file.taken_at.as_second().div_euclid(length)) {
                kept.insert(file.clone());
            }
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Backup;

    fn rules(settings: &Backup) -> Backups {
        Backups {
            schedule: Schedule::hourly(),
            keep: settings.keep,
            thin: settings.thins(),
            max_size: 1,
            recipients: Vec::new(),
            s3: None,
        }
    }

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

    /// Returns the ages in hours of the backups that stay after two months at this interval, the newest first.
    fn ages_that_stay(settings: &Backup, minutes: usize, room: u64) -> Vec<i64> {
        let rules = rules(settings);
        let start = file(0, SCHEDULED);
        let mut stored = Vec::new();
        for minute in (0..=60 * 24 * 60).step_by(minutes) {
            let new = BackupFile { taken_at: start.taken_at + SignedDuration::from_mins(minute), ..start.clone() };
            stored.insert(0, new.clone());
            let surplus = rules.surplus(stored.clone(), &new, room);
            stored.retain(|file| !surplus.contains(file));
        }
        stored.iter().map(|file| stored[0].taken_at.duration_since(file.taken_at).as_hours()).collect()
    }

    #[test]
    fn by_default_backups_stay_hourly_for_a_day_daily_for_a_week_and_weekly_for_a_month() {
        let ages = ages_that_stay(&Backup::default(), 60, u64::MAX);
        assert_eq!(ages[..24], Vec::from_iter(0..24));
        assert_eq!(ages[24..], [25, 49, 73, 97, 121, 145, 289, 457, 625, 793]);
        let frequent = ages_that_stay(&Backup::default(), 15, u64::MAX);
        assert!((0..24).all(|hour| frequent.contains(&hour)) && frequent.len() < 55, "{frequent:?}");
        assert_eq!(ages_that_stay(&Backup::default(), 60, 50), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_count_of_the_users_keeps_that_many_unless_thinning_is_asked_for() {
        let stay = |keep, thin| ages_that_stay(&Backup { keep, thin, ..Backup::default() }, 60, u64::MAX).len();
        assert_eq!([stay(3, None), stay(24, Some(false)), stay(3, Some(true))], [3, 24, 34]);
    }

    #[test]
    fn the_count_and_the_room_take_the_oldest_scheduled_ones_and_never_the_new() {
        let rules = rules(&Backup { keep: 2, ..Backup::default() });
        let all = [(1, "before-1.34"), (2, MANUAL), (3, SCHEDULED), (4, SCHEDULED), (5, SCHEDULED), (23, SCHEDULED)];
        let all: Vec<_> = all.map(|(hour, reason)| file(hour, reason)).into();
        let gone = |room| -> Vec<usize> {
            let surplus = rules.surplus(all.clone(), &all[4], room);
            surplus.iter().map(|gone| all.iter().position(|file| file == gone).unwrap()).collect()
        };
        assert_eq!([gone(u64::MAX), gone(30), gone(1)], [vec![2, 5], vec![2, 5, 3], vec![2, 5, 3, 0, 1]]);
    }
}
