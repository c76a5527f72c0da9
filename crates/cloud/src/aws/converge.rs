//! Carries out the steps for the machines' shared resources, until the listings show that none is left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use kubestead_spec::ClusterId;

use super::Aws;
use super::fault::{self, Lost};
use super::inventory::Inventory;
use super::query::Query;
use super::steps::Step;
use super::wait::{TO_FINISH, TO_SHOW, Wait};

/// After a lost answer, listings must show no effect for this long before the request is sent again.
const UNANSWERED: Duration = Duration::from_secs(20);
const TRIES: u32 = 4;

/// The error codes that mean that a resource to be deleted is still used by another that is being deleted.
const BUSY: [&str; 4] = ["DependencyViolation", "ResourceInUse", "InvalidGroup.InUse", "IncorrectState"];
/// Parts of the error codes that mean that the listing behind a request was out of date.
const STALE: [&str; 6] = ["Duplicate", "Already", "Conflict", "NotFound", "NotAttached", "InvalidTarget"];

impl Aws {
    /// Lists the resources, runs the planned steps in order as far as possible, and repeats until no step is left. Most
    /// of these requests take no client token, so one that has succeeded is never sent again, however long the listings
    /// take to show its effect.
    pub(super) async fn converge(
        &self,
        id: ClusterId,
        plan: impl Fn(&Inventory) -> Result<Vec<Step>>,
    ) -> Result<std::sync::Arc<Inventory>> {
        let mut done = BTreeSet::new();
        let mut unanswered = BTreeMap::<Query, (Wait, u32)>::new();
        let mut wait = Wait::start();
        loop {
            let found = self.inventory(id).await?;
            let steps = plan(&found)?;
            let Some(first) = steps.iter().flat_map(|step| &step.edits).next() else { return Ok(self.remember(found)) };
            let before = done.len();
            let mut limit = TO_FINISH;
            let mut reason = format!("AWS to finish with the {}", first.what);
            for query in steps.iter().flat_map(|step| &step.queries) {
                if done.contains(query) {
                    continue;
                }
                if unanswered.get(query).is_some_and(|(since, _)| !since.is_past(UNANSWERED)) {
                    break;
                }
                let Err(error) = self.client.send(query, false).await else {
                    done.insert(query.clone());
                    continue;
                };
                let code = fault::code(&error);
                let tries = unanswered.get(query).map_or(1, |(_, tries)| tries + 1);
                if error.is::<Lost>() && tries < TRIES {
                    unanswered.insert(query.clone(), (Wait::start(), tries));
                    wait = Wait::start();
                } else if STALE.iter().any(|part| code.contains(part)) {
                    limit = TO_SHOW;
                } else if !BUSY.contains(&code) {
                    return Err(error);
                }
                reason = format!("this to pass: {error}");
                break;
            }
            if done.len() > before {
                wait = Wait::start();
            } else {
                wait.pause(limit, reason).await?;
            }
        }
    }
}
