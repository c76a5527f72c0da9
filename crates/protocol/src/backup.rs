//! The requests that make, list and read backups.

use kubestead_spec::backup::BackupFile;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackupCall {
    Create {
        reason: String,
        upload: bool,
    },
    /// Makes one out of this member's files, for which it needs no quorum.
    Salvage,
    List,
    /// A piece comes in the body, and an empty one at the end.
    Read {
        name: String,
        offset: u64,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Made {
    pub file: BackupFile,
    /// etcd's.
    pub revision: u64,
    /// Why the bucket has no copy, if it should have.
    pub unsent: Option<String>,
}
