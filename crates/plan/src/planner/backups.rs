//! The steps that take backups.

use kubestead_spec::Name;

use super::draft::Draft;
use crate::{Action, Detail, Step};

impl Draft<'_> {
    /// On the first member that stays and can take one.
    pub fn back_up_once(&mut self, reason: &str, leaving: &[Name]) {
        let can = |name: &&Name| {
            self.is_voting(name)
                && !leaving.contains(name)
                && self.observed.spec(name).is_some_and(|spec| spec.backup.is_some())
        };
        let detail = Detail::Backup { reason: reason.into(), upload: true };
        let done = self.plan.steps().any(|step| step.detail == detail);
        let step = self
            .voters
            .iter()
            .find(can)
            .filter(|_| !done)
            .map(|name| Step::new(Action::BackUp, name, format!("as {reason}")).with(detail));
        if step.is_none() && !done {
            self.plan.notes.push(format!(
                "warning: no backup is taken as {reason}, since no node that stays can take one; `kubestead backup create --to FILE` keeps one here"
            ));
        }
        self.plan.stage(step);
    }
}
