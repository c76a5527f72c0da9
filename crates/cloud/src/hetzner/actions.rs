//! Waits for Hetzner's actions. One task at a time polls, and it asks for the actions of all tasks at once.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::client::{Client, Refused, WAIT_TIMEOUT};

const BATCH: usize = 25;

/// Returns the pause before the next poll. It grows with the wait, since an action that has taken long is likely to
/// take longer. When many actions run, they are polled no faster than the rate limit refills.
fn pause(running: &[(u64, Instant)]) -> Duration {
    let youngest = running.iter().map(|(_, since)| since.elapsed()).min().unwrap_or_default();
    let least = if running.len() > 5 {
        Duration::from_secs(running.len().div_ceil(BATCH) as u64)
    } else {
        Duration::from_millis(100)
    };
    (youngest / 2).min(Duration::from_secs(5)).max(least)
}

impl Client {
    async fn poll(&self) -> Result<()> {
        sleep(pause(&self.actions.running())).await;
        for batch in self.actions.running().chunks(BATCH) {
            let ids: Vec<String> = batch.iter().map(|(id, _)| format!("id={id}")).collect();
            let answer = self.get(&format!("actions?{}", ids.join("&"))).await?;
            let mut watched = self.actions.watched();
            for action in answer["actions"].as_array().into_iter().flatten() {
                if let Some(id) = action["id"].as_u64()
                    && let Some((_, seen)) = watched.get_mut(&id)
                {
                    *seen = action.clone();
                }
            }
        }
        Ok(())
    }

    /// Waits for all the actions that a response names.
    pub(super) async fn await_actions(&self, answer: &Value) -> Result<()> {
        let lists = ["actions", "next_actions"].into_iter().flat_map(|key| answer[key].as_array()).flatten();
        let own: BTreeMap<u64, &Value> =
            lists.chain([&answer["action"]]).filter_map(|action| Some((action["id"].as_u64()?, action))).collect();
        let started = Instant::now();
        self.actions.watched().extend(own.iter().map(|(id, action)| (*id, (started, Value::clone(action)))));
        let with = |status: &str| {
            own.keys().find_map(|id| {
                Some(self.actions.watched().get(id)?.1.clone()).filter(|action| action["status"] == status)
            })
        };
        let outcome = async {
            loop {
                if let Some(failed) = with("error") {
                    let [code, message] =
                        ["code", "message"].map(|key| failed["error"][key].as_str().unwrap_or("an error").to_owned());
                    bail!(Refused {
                        code,
                        message: format!("{} has failed: {message}", failed["command"].as_str().unwrap_or_default())
                    });
                }
                let Some(running) = with("running") else { return Ok(()) };
                ensure!(
                    started.elapsed() < WAIT_TIMEOUT,
                    "Hetzner has not finished {} in {} s",
                    running["command"],
                    WAIT_TIMEOUT.as_secs()
                );
                match self.actions.turn.try_lock() {
                    Ok(_turn) => self.poll().await?,
                    Err(_) => sleep(Duration::from_millis(20)).await,
                }
            }
        }
        .await;
        self.actions.watched().retain(|id, _| !own.contains_key(id));
        outcome
    }
}
