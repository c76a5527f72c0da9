//! Uses client tokens to create an instance or a volume only once, however often it is requested.

use std::time::Duration;

use anyhow::{Result, bail};
use kubestead_spec::Digest;

use super::Aws;
use super::fault;
use super::query::Query;
use super::wait::{TO_FINISH, TO_SHOW, Wait};
use super::xml::Element;

const MOST_TOKENS: usize = 1000;

impl Aws {
    /// Creates a resource and returns its ID. Every run derives the same sequence of client tokens from `seed`, and
    /// takes the first that was not spent on a resource that has since been deleted. If an earlier run has used that
    /// token, AWS refuses the request or responds as it did then. `find` returns the ID of the resource that the
    /// earlier run created.
    pub(super) async fn make_once<Found: Future<Output = Result<Option<String>>>>(
        &self,
        query: Query,
        seed: &str,
        spent: &[&str],
        id_if_alive: fn(&Element) -> Option<String>,
        find: impl Fn() -> Found,
    ) -> Result<String> {
        let mut wait_timeout = TO_SHOW;
        for n in 0..MOST_TOKENS {
            let token = Digest::of(format!("{seed} {n}").as_bytes()).to_string();
            if spent.contains(&token.as_str()) {
                continue;
            }
            match self.client.change(&query.clone().with("ClientToken", token)).await.map(|made| id_if_alive(&made)) {
                Ok(Some(id)) => return Ok(id),
                Ok(None) => continue,
                Err(error) if fault::code(&error) == "IdempotentInstanceTerminated" => continue,
                Err(error) if fault::code(&error) == "IdempotentParameterMismatch" => {}
                Err(error) => return Err(error),
            }
            // The resource created with this token is either too new to be listed, or was deleted too long ago.
            let wait = Wait::start();
            while !wait.is_past(wait_timeout) {
                match find().await? {
                    Some(id) => return Ok(id),
                    None => wait.pause(TO_FINISH, "what an earlier run has made to be listed").await?,
                }
            }
            wait_timeout = Duration::from_secs(10);
        }
        bail!("AWS takes none of {MOST_TOKENS} tokens for {}", query.action)
    }
}
