//! The requests that make, list, read and copy backups.

use kubestead_spec::backup::{BackupFile, BucketSpec};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackupCall {
    Create {
        reason: String,
        /// Whether copies go to the bucket and to workers.
        upload: bool,
        /// The age recipients to encrypt for, in the place of those in the node's generation.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        recipients: Option<Vec<String>>,
    },
    /// Makes one out of this member's files, for which it needs no quorum.
    Salvage,
    List,
    /// A piece comes in the body, and an empty one at the end.
    Read {
        name: String,
        offset: u64,
    },
    /// Gives the node a copy of another node's backup. The body is a piece, and the file appears with the last piece.
    Put {
        file: BackupFile,
        /// A random number, which keeps two senders of one name apart.
        transfer: u64,
        offset: u64,
    },
    /// Has a worker remove its copy, since two others hold the newest.
    Discard(BackupFile),
    /// Has the node try whether it can keep backups in a bucket. The body of the answer says why not, or is empty.
    TryBucket(Box<BucketSpec>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Made {
    pub file: BackupFile,
    /// etcd's.
    pub revision: u64,
    /// Why the bucket has no copy, if it should have.
    pub unsent: Option<String>,
}
