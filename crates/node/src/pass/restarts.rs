//! Restarts that a unit's fingerprint does not call for, and that must happen all the same.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kubestead_render::Unit;
use kubestead_spec::layout;
use kubestead_spec::node::Component;
use kubestead_sys::files::{self, Stamp};

use super::{Expected, Findings};
use crate::Root;
use crate::systemd::UnitState;

fn note(root: &Root, component: Component) -> PathBuf {
    root.at(layout::RUN).join(format!("restart-{component}"))
}

/// Records that a component must restart. The record is a file, so the restart happens even if the agent dies first.
pub(crate) fn owe(root: &Root, component: Component, reason: &str) -> Result<()> {
    files::write(&note(root, component), reason, files::PUBLIC)
}

pub(super) fn owed(root: &Root, component: Component) -> Option<String> {
    std::fs::read_to_string(note(root, component)).ok()
}

pub(super) fn settle(root: &Root, component: Component) -> Result<()> {
    files::remove(&note(root, component))
}

/// Tracks which processes may have read damaged files. A process that started before the damage needs no restart.
#[derive(Default)]
pub(super) struct Witness(BTreeMap<Component, (Option<u32>, Vec<Stamp>)>);

impl Witness {
    /// Returns whether the unit may have read a damaged file, and so must restart. Call this once the files have been
    /// repaired. A unit that has failed because of them then need not wait for systemd's next try.
    pub fn suspects(
        &mut self,
        root: &Root,
        component: Component,
        unit: &Unit,
        state: &UnitState,
        findings: &Findings,
    ) -> bool {
        let stamps: Vec<Stamp> = unit.reads_once.iter().map(|path| files::stamp(&root.at(path))).collect();
        let mended = || unit.reads_once.iter().any(|path| findings.written.contains(Path::new(path)));
        let suspect = match self.0.get(&component) {
            Some((known, before)) => (*known != state.pid || state.resting) && *before != stamps,
            None => findings.expected == Expected::Disk && mended(),
        };
        self.0.insert(component, (state.pid, stamps));
        suspect && (state.pid.is_some() || state.resting)
    }
}
