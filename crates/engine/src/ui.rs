//! The interface through which the engine reports to its driver and asks for consent.

use std::time::Duration;

use anyhow::Result;
use kubestead_plan::{Plan, Step};

#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    Notice(&'a str),
    Warning(&'a str),
    Started(&'a Step),
    Finished(&'a Step, Duration),
    Failed(&'a Step),
    /// `target` is a node or the cluster.
    Waiting {
        target: &'a str,
        reason: &'a str,
    },
    /// No steps are left, and the run waits for the cluster to serve.
    Converged,
    Serving(&'a str),
}

pub trait Ui: Send + Sync {
    fn event(&self, event: Event<'_>);

    /// Shows a plan that is about to run. An error stops the run. It may block.
    ///
    /// `covered` is true for the harmless rest of a plan that has been agreed to.
    fn consent(&self, plan: &Plan, covered: bool) -> Result<()>;

    /// Called before each stage, with the stages that are left. An error stops the run. `may_stop` is false while that
    /// would leave a node cordoned, or a machine or a member half replaced. It may block.
    fn proceed(&self, _rest: &[Vec<Step>], _may_stop: bool) -> Result<()> {
        Ok(())
    }
}
