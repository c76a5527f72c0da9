//! What a control-plane agent says of its work for the cluster between runs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kubestead_spec::Name;
use serde::{Deserialize, Serialize};

use kubestead_spec::backup::BackupFile;

/// What a node knows of its backups and of its etcd member's data. A worker has at most a copy of a backup.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Upkeep {
    pub last_backup: Option<BackupFile>,
    /// The newest backup that this agent knows the bucket to have. Another agent may know of a newer one.
    pub last_upload: Option<BackupFile>,
    /// Why the last attempt at a scheduled backup failed, or else why the bucket cannot be used now.
    pub backup_fault: Option<String>,
    /// The number of scheduled backups and uploads that have failed since the agent started.
    pub backup_failures: u64,
    /// The duties that keep failing on this node. Each is listed once.
    pub failures: Vec<DutyFailure>,
    /// Whether each add-on was ready when this agent last measured it.
    pub addons: BTreeMap<Name, bool>,
    pub space: Option<Space>,
    /// What etcd has said of damage to this member's data.
    pub damage: Option<String>,
}

/// A piece of work that control-plane agents do between runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Duty {
    Certificates,
    Nodes,
    Objects,
    Addons,
    Balancers,
    Operator,
    Etcd,
    /// Keeping copies of the newest backup on workers.
    BackupCopies,
    /// A duty that only a newer agent knows.
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DutyFailure {
    pub duty: Duty,
    /// A whole clause, such as "cannot defragment etcd: no answer".
    pub reason: String,
    pub since: Timestamp,
}

/// The size, use and quota of etcd's database, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub size: u64,
    pub used: u64,
    pub quota: u64,
    /// Whether etcd's `NOSPACE` alarm is raised. While it is, etcd accepts no writes.
    pub alarm: bool,
}

impl Space {
    pub fn is_tight(&self) -> bool {
        self.size > self.quota / 5 * 4
    }
}
