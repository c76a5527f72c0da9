//! Decides who may read metrics, by asking the API about the caller's token as the kubelet does.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use kubestead_kubeapi::{JSON, Method};
use kubestead_spec::node::Leaf;
use kubestead_spec::{Digest, Locked, Secret};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::Agent;

/// A token that was allowed is not reviewed again for this long.
const FRESH: Duration = Duration::from_secs(120);
/// While the API does not answer, a token stays allowed for this long after its last review. etcd's metrics matter most
/// when etcd has taken the API down.
const GRACE: Duration = Duration::from_secs(3600);
/// A review must leave time for the scrape, which Prometheus gives 10 s by default.
const REVIEW: Duration = Duration::from_secs(3);
/// The pause after a refusal, which limits the requests that bad tokens can cause at the API.
const PAUSE: Duration = Duration::from_millis(100);
const MAX_TOKENS: usize = 64;

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Allowed,
    Unauthenticated,
    Forbidden,
    /// The API has not answered, and the token has not been allowed lately.
    Unknown,
}

/// A TokenReview or a SubjectAccessReview, as the API returns it.
#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReviewStatus {
    authenticated: bool,
    user: User,
    allowed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

/// Asks the API whether a token's holder may get `/metrics`, which is the right that the API server asks for its own.
/// Every kubelet's certificate may make both reviews, so the agent needs no role for them.
pub(super) async fn review(agent: &Agent, token: &Secret) -> Result<Verdict> {
    let api = agent.api(Leaf::KubeletClient).await?;
    let question =
        json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token.expose()}});
    let answer: Review = serde_json::from_value(api.send(Method::POST, TOKEN_REVIEWS, JSON, &question).await?)?;
    if !answer.status.authenticated {
        return Ok(Verdict::Unauthenticated);
    }
    let user = answer.status.user;
    let question = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": {
        "user": user.username,
        "uid": user.uid,
        "groups": user.groups,
        "extra": user.extra,
        "nonResourceAttributes": {"verb": "get", "path": "/metrics"},
    }});
    let answer: Review = serde_json::from_value(api.send(Method::POST, ACCESS_REVIEWS, JSON, &question).await?)?;
    Ok(if answer.status.allowed { Verdict::Allowed } else { Verdict::Forbidden })
}

/// Remembers the tokens that were allowed. Refused ones are not remembered, so they cannot push the others out, and a
/// new binding works at once.
#[derive(Default)]
pub(super) struct Access {
    /// When each token was last allowed, by the token's hash.
    allowed: Mutex<BTreeMap<Digest, Instant>>,
    /// One review runs at a time, so that scrapes which arrive together share it.
    turn: tokio::sync::Mutex<()>,
}

impl Access {
    fn was_allowed(&self, token: Digest, within: Duration) -> bool {
        self.allowed.locked().get(&token).is_some_and(|at| at.elapsed() < within)
    }

    fn remember(&self, token: Digest) {
        let mut allowed = self.allowed.locked();
        allowed.insert(token, Instant::now());
        if allowed.len() > MAX_TOKENS
            && let Some(oldest) = allowed.iter().min_by_key(|(_, at)| **at).map(|(token, _)| *token)
        {
            allowed.remove(&oldest);
        }
    }

    async fn review_in_turn(&self, token: Digest, review: impl Future<Output = Result<Verdict>>) -> Result<Verdict> {
        let _turn = self.turn.lock().await;
        if self.was_allowed(token, FRESH) {
            return Ok(Verdict::Allowed);
        }
        let verdict = review.await?;
        if verdict == Verdict::Allowed {
            self.remember(token);
        } else {
            self.allowed.locked().remove(&token);
            sleep(PAUSE).await;
        }
        Ok(verdict)
    }

    /// Returns the verdict on a token. `review` is awaited only if the token has not just been allowed.
    pub async fn check(&self, token: &Secret, review: impl Future<Output = Result<Verdict>>) -> Verdict {
        let token = Digest::of(token.expose().as_bytes());
        if self.was_allowed(token, FRESH) {
            return Verdict::Allowed;
        }
        match timeout(REVIEW, self.review_in_turn(token, review)).await {
            Ok(Ok(verdict)) => verdict,
            _ if self.was_allowed(token, GRACE) => Verdict::Allowed,
            _ => Verdict::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::{pending, ready};

    use anyhow::anyhow;
    use futures::future::join_all;

    use super::*;

    async fn check(access: &Access, token: &str, answer: Result<Verdict>) -> Verdict {
        access.check(&Secret::new(token), ready(answer)).await
    }

    fn down() -> Result<Verdict> {
        Err(anyhow!("cannot reach the API"))
    }

    #[tokio::test(start_paused = true)]
    async fn scrapes_that_arrive_together_share_one_review() {
        let access = Access::default();
        let token = Secret::new("a");
        let reviews = Cell::new(0);
        let review = async || {
            reviews.set(reviews.get() + 1);
            sleep(REVIEW / 2).await;
            anyhow::Ok(Verdict::Allowed)
        };
        assert_eq!(join_all((0..8).map(|_| access.check(&token, review()))).await, [Verdict::Allowed; 8]);
        assert_eq!(reviews.get(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_right_holds_at_once_and_a_lost_one_ends_with_the_next_review() {
        let access = Access::default();
        assert_eq!(check(&access, "a", Ok(Verdict::Forbidden)).await, Verdict::Forbidden);
        assert_eq!(check(&access, "a", Ok(Verdict::Allowed)).await, Verdict::Allowed);
        assert_eq!(check(&access, "b", Ok(Verdict::Unauthenticated)).await, Verdict::Unauthenticated);
        assert_eq!(check(&access, "a", Ok(Verdict::Forbidden)).await, Verdict::Allowed);
        sleep(FRESH).await;
        assert_eq!(check(&access, "a", Ok(Verdict::Forbidden)).await, Verdict::Forbidden);
        assert_eq!(check(&access, "a", down()).await, Verdict::Unknown);
    }

    #[tokio::test(start_paused = true)]
    async fn without_the_api_only_a_token_that_was_allowed_lately_gets_in() {
        let access = Access::default();
        check(&access, "a", Ok(Verdict::Allowed)).await;
        sleep(GRACE / 2).await;
        assert_eq!(check(&access, "a", down()).await, Verdict::Allowed);
        assert_eq!(access.check(&Secret::new("a"), pending()).await, Verdict::Allowed);
        assert_eq!(check(&access, "b", down()).await, Verdict::Unknown);
        sleep(GRACE / 2).await;
        assert_eq!(check(&access, "a", down()).await, Verdict::Unknown);
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_token_makes_room() {
        let access = Access::default();
        for token in 0..=MAX_TOKENS {
            check(&access, &token.to_string(), Ok(Verdict::Allowed)).await;
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(check(&access, "0", down()).await, Verdict::Unknown);
        assert_eq!(check(&access, "1", down()).await, Verdict::Allowed);
    }
}
