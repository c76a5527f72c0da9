//! The operations that a fault interrupts, and the cluster that each one starts from.

use serde_json::json;

use super::rig::{LARGE, Rig, SMALL, VERSIONS};

/// An operation that a fault interrupts. The variants are in the order in which a round runs them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Create,
    Flag,
    Replace,
    Rotate,
    Restore,
    ScaleDown,
    ScaleUp,
    Upgrade,
    Destroy,
    Adopt,
}

use Operation::*;

impl Operation {
    pub const ALL: [Self; 10] = [Create, Flag, Replace, Rotate, Restore, ScaleDown, ScaleUp, Upgrade, Destroy, Adopt];

    pub fn name(self) -> &'static str {
        ["create", "flag", "replace", "rotate", "restore", "scale-down", "scale-up", "upgrade", "destroy", "adopt"]
            [self as usize]
    }

    /// Makes the cluster that this operation starts from, without any fault.
    pub(super) fn prepare(self, rig: &mut Rig) {
        match self {
            Create => rig.start_over(),
            Adopt => rig.hand_to_kubeadm(),
            ScaleUp => rig.provide(SMALL),
            Upgrade if rig.is_upgraded => {
                rig.start_over();
                rig.provide(LARGE);
            }
            _ => rig.provide(LARGE),
        }
    }

    /// Edits the cluster file for this operation, and returns the command to run.
    pub(super) fn ask(self, rig: &mut Rig, luck: usize) -> String {
        match self {
            Create | ScaleUp => rig.resize(LARGE),
            ScaleDown => rig.resize(SMALL),
            Flag => rig.cluster.edit(json!({
                "controlPlane": {"apiServer": {"flags": {"event-ttl": format!("{}s", 3600 + luck % 100_000)}}},
                "kubelet": {"config": {"podPidsLimit": 4000 + luck % 100_000}},
            })),
            Upgrade => {
                rig.cluster.edit(json!({"version": VERSIONS[1]}));
                rig.is_upgraded = true;
            }
            Replace => return format!("replace {}", rig.cluster.node(&format!("cp-{}", 1 + luck % 3))),
            Rotate => return "rotate all --now".into(),
            Restore => {
                rig.cluster.run(&["backup", "create", "--yes", "--to", "saved"]).ok();
                return "restore saved".into();
            }
            Destroy | Adopt => return self.name().into(),
        }
        "apply".into()
    }

    /// Returns whether an interrupted run is finished by repeating its own command, and not by `apply`.
    pub(super) fn is_repeated(self) -> bool {
        matches!(self, Rotate | Restore | Destroy | Adopt)
    }
}
