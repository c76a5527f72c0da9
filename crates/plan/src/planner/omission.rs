//! What a plan leaves undone, and why.

use std::fmt;

use kubestead_spec::Name;

use crate::{BackupReason, Target};

/// Something that a user may expect of a plan, and that the plan does not do. It is shown as a note.
#[derive(Debug, Clone, PartialEq)]
pub enum Omission {
    /// The file lists a node that has been revoked.
    RevokedNode(Name),
    UnreachableNode {
        node: Name,
        why: String,
    },
    /// A node has left the file, but can be neither drained nor wiped.
    Removal {
        node: Name,
        why: String,
    },
    /// A borrowed host leaves the cluster without being wiped.
    ForgottenHost(Name),
    /// No node that stays can take the backup.
    Backup(BackupReason),
    /// The add-on for the pod network stays unchanged until a node answers.
    NetworkChange {
        addon: Name,
        silent_node: Name,
    },
    /// A node's volume has left the file, and the user has not named it with `--delete`.
    VolumeWithoutConsent(Name),
    /// A volume is to be deleted, but its node may still use it.
    VolumeInUse {
        node: Name,
        why: String,
    },
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RevokedNode(node) => write!(f, "{node} is left out: it has been revoked"),
            Self::UnreachableNode { node, why } => write!(f, "{node} is left out: {why}"),
            Self::Removal { node, why } => {
                write!(f, "{node} has left the file, but {why}. If it is gone for good, pass --forget {node}.")
            }
            Self::ForgottenHost(node) => write!(
                f,
                "{node} is left as it is, with what it holds. If it comes back, run `kubestead agent wipe` there."
            ),
            Self::Backup(reason) => write!(
                f,
                "warning: no backup is taken as {reason}, since no node that stays can take one; \
                 `kubestead backup create --to FILE` keeps one here"
            ),
            Self::NetworkChange { addon, silent_node } => {
                write!(f, "The add-on {addon} is left as it is until {silent_node} answers.")
            }
            Self::VolumeWithoutConsent(node) => {
                let volume = Target::Volume(node);
                write!(
                    f,
                    "{volume} has left the file, and stays with its data, and is paid for. \
                     To delete it, pass --delete {volume}."
                )
            }
            Self::VolumeInUse { node, why } => {
                write!(f, "{} stays, since {node} may still use it: {why}", Target::Volume(node))
            }
        }
    }
}
