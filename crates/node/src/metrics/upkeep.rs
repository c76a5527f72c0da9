//! The metrics of a control-plane agent's work for the cluster: backups, duties, add-ons and etcd's space.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kubestead_protocol::Upkeep;
use kubestead_spec::backup::{BackupFile, Backups, SCHEDULED};

use super::Metrics;
use super::text::seconds;

/// Returns whether this node's backups and duties succeed.
pub(super) fn succeeds(upkeep: &Upkeep) -> bool {
    upkeep.backup_fault.is_none() && upkeep.failures.is_empty()
}

/// Adds the metrics of backups. `files` are the backups on this node, oldest first.
pub(super) fn add_backups(
    metrics: &mut Metrics,
    rules: &Backups,
    files: &[BackupFile],
    upkeep: &Upkeep,
    now: Timestamp,
) {
    // A backup that was dated by a clock that ran ahead must not hide that no new ones are taken.
    let taken: Vec<&BackupFile> = files.iter().filter(|file| file.taken_at <= now).collect();
    let newest = taken.last();
    let time = newest.map(|file| seconds(file.taken_at));
    metrics.optional("backup_timestamp_seconds", "When the node's newest backup was taken.", time);
    metrics.optional("backup_size_bytes", "The size of that backup.", newest.map(|file| file.size));

    // With this time, one alert serves every schedule.
    let scheduled = taken.iter().rfind(|file| file.reason == SCHEDULED);
    let due = scheduled.and_then(|file| rules.schedule.after(file.taken_at)).map(seconds);
    metrics.optional("backup_due_timestamp_seconds", "When the next scheduled backup is due.", due);

    let uploaded = upkeep.last_upload.as_ref().filter(|_| rules.s3.is_some()).map(|file| seconds(file.taken_at));
    metrics.optional("backup_uploaded_timestamp_seconds", "When the newest backup in the bucket was taken.", uploaded);

    let fails = u64::from(upkeep.backup_fault.is_some());
    metrics.add([
        ("backup_failing", "Whether the last scheduled backup has failed, or the bucket does.", fails),
        ("backup_failures_total", "Scheduled backups and uploads that have failed.", upkeep.backup_failures),
    ]);
}

pub(super) fn add_duties(metrics: &mut Metrics, upkeep: &Upkeep) {
    let duties: BTreeSet<&'static str> = upkeep.failures.iter().map(|failure| failure.duty.into()).collect();
    let failing = duties.into_iter().map(|duty| ([duty], 1));
    metrics.labelled("duty_failing", "Work between runs that keeps failing on this node.", ["duty"], failing);

    let addons = upkeep.addons.iter().map(|(name, is_ready)| ([name.as_str()], u64::from(*is_ready)));
    metrics.labelled("addon_ready", "Whether an add-on was ready when it was last measured.", ["addon"], addons);

    metrics.add([("etcd_damaged", "Whether this member's data is damaged.", u64::from(upkeep.damage.is_some()))]);
    if let Some(space) = upkeep.space {
        metrics.add([
            ("etcd_size_bytes", "The size of etcd's database.", space.size),
            ("etcd_used_bytes", "The part of it that holds data.", space.used),
            ("etcd_quota_bytes", "The size at which etcd refuses writes.", space.quota),
            ("etcd_space_alarm", "Whether etcd refuses writes for lack of space.", u64::from(space.alarm)),
        ]);
    }
}

#[cfg(test)]
mod tests {
    use kubestead_protocol::{Duty, DutyFailure, Space};
    use kubestead_spec::backup::MANUAL;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn backups(schedule: &str, files: &[(i64, &str)], upkeep: &Upkeep) -> Vec<String> {
        let schedule = schedule.parse().unwrap();
        let rules = Backups { schedule, keep: 1, thin: false, max_size: 1, recipients: Vec::new(), s3: None };
        let files: Vec<BackupFile> = files
            .iter()
            .map(|&(second, reason)| BackupFile { taken_at: at(second), reason: reason.into(), size: 9 })
            .collect();
        let mut metrics = Metrics::default();
        add_backups(&mut metrics, &rules, &files, upkeep, at(20_000));
        metrics.samples().into_iter().map(String::from).collect()
    }

    #[test]
    fn the_next_backup_is_due_after_the_last_scheduled_one_that_is_not_from_the_future() {
        let files = [(3615, SCHEDULED), (9000, MANUAL), (90_000, SCHEDULED)];
        let upkeep = Upkeep { backup_fault: Some("no bucket".into()), backup_failures: 4, ..Upkeep::default() };
        let expected = [
            "backup_timestamp_seconds 9000",
            "backup_size_bytes 9",
            "backup_due_timestamp_seconds 7200",
            "backup_failing 1",
            "backup_failures_total 4",
        ];
        assert_eq!(backups("0 * * * *", &files, &upkeep), expected);
        assert!(!succeeds(&upkeep));
    }

    #[test]
    fn nothing_is_due_on_a_new_node_or_with_the_schedule_off() {
        let upkeep = Upkeep::default();
        assert_eq!(backups("0 * * * *", &[], &upkeep), ["backup_failing 0", "backup_failures_total 0"]);
        assert!(!backups("off", &[(3615, SCHEDULED)], &upkeep).concat().contains("due"));
        assert!(succeeds(&upkeep));
    }

    #[test]
    fn duties_add_ons_and_etcd_are_shown() {
        let upkeep = Upkeep {
            failures: vec![DutyFailure { duty: Duty::Nodes, reason: "no answer".into(), since: at(0) }],
            addons: [("shop".parse().unwrap(), false)].into(),
            space: Some(Space { size: 30, used: 20, quota: 100, alarm: false }),
            ..Upkeep::default()
        };
        let mut metrics = Metrics::default();
        add_duties(&mut metrics, &upkeep);
        let expected = [
            r#"duty_failing{duty="nodes"} 1"#,
            r#"addon_ready{addon="shop"} 0"#,
            "etcd_damaged 0",
            "etcd_size_bytes 30",
            "etcd_used_bytes 20",
            "etcd_quota_bytes 100",
            "etcd_space_alarm 0",
        ];
        assert_eq!(metrics.samples(), expected);
        assert!(!succeeds(&upkeep));
    }
}
