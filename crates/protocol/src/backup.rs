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
    /// Makes a backup from the files of this node's etcd member. This needs no quorum.
    Salvage,
    List,
    /// Reads a backup from `offset`. The body of the answer is one piece, and is empty at the end of the file.
    Read {
        name: String,
        offset: u64,
    },
    /// Gives the node a copy of another node's backup. The body is a piece, and the file appears with the last piece.
    Put {
        file: BackupFile,
        /// A random number that tells apart two senders of a file with the same name.
        transfer: u64,
        offset: u64,
    },
    /// Tells a worker to remove its copy, because two other workers hold the newest backup.
    Discard(BackupFile),
    /// Tells the node to test whether it can keep backups in a bucket. The body of the answer is the reason for a
    /// failure, and is empty on success.
    TryBucket(Box<BucketSpec>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Made {
    pub file: BackupFile,
    /// The etcd revision of the backup.
    pub revision: u64,
    /// Why the backup was not uploaded to the bucket, if it should have been.
    pub unsent: Option<String>,
}
