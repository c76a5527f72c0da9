//! The requests that make, list, read and copy backups.

use base64::prelude::{BASE64_STANDARD, Engine};
use kubestead_spec::backup::{BackupFile, BucketSpec};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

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
    /// Gives the node a copy of another node's backup. The file appears with the last piece.
    Put {
        file: BackupFile,
        /// A random number, which keeps two senders of one name apart.
        transfer: u64,
        offset: u64,
        piece: Piece,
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

/// Bytes of a backup, which travel in base64.
#[derive(Debug, Clone)]
pub struct Piece(pub Vec<u8>);

impl From<Vec<u8>> for Piece {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Serialize for Piece {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Piece {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}
