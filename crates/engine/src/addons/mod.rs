//! Add-ons in a run: reading their files, comparing them with the cluster, and running their steps.

mod compare;
mod files;
mod steps;
mod tools;

use anyhow::{Result, bail};
use kubestead_spec::Diagnostic;

pub(crate) use self::compare::observe_each_addon;
pub(crate) use self::files::AddonFiles;
use self::files::FileCache;
pub(crate) use self::steps::AddonSteps;
use self::steps::Outcomes;
pub use self::tools::addon_api;
use crate::run::Run;

/// What a run remembers of the add-ons from one plan to the next.
#[derive(Default)]
pub(crate) struct Addons {
    cache: FileCache,
    outcomes: Outcomes,
}

impl Addons {
    pub fn files<'a>(&'a self, run: &'a Run) -> AddonFiles<'a> {
        AddonFiles { run, cache: &self.cache }
    }

    pub fn steps<'a>(&'a self, run: &'a Run) -> AddonSteps<'a> {
        AddonSteps { run, files: self.files(run), outcomes: &self.outcomes }
    }

    /// Fails if any add-on has failed in this run. It is called once all other steps are done.
    pub fn require_success(&self) -> Result<()> {
        let outcomes = self.outcomes.borrow();
        let faults: Vec<String> = outcomes
            .iter()
            .filter_map(|(name, fault)| Some(format!("the add-on {name}: {}", fault.as_ref()?)))
            .collect();
        if faults.is_empty() {
            return Ok(());
        }
        let cure =
            "all else is as the file says, and the cluster serves. Fix the cause, then run `kubestead apply` again";
        bail!(Diagnostic::new(faults.join("\n"), cure))
    }
}
