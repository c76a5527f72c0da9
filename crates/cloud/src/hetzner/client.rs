//! The client for all requests to Hetzner's API. It handles pagination, the rate limit and errors.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_spec::{BadInput, Secret};
use kubestead_spec::{Diagnostic, Locked};
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Method, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

use super::watched::Actions;
use crate::Environment;

const ENDPOINT: &str = "https://api.hetzner.cloud/v1";
const PARALLEL: usize = 16;
/// How long to wait for a locked resource, which stays locked while another action runs, and for the rate limit.
pub(super) const WAIT_TIMEOUT: Duration = Duration::from_secs(600);
/// The number of attempts after an error that is not known to be temporary, such as a lost response.
const TRIES: u32 = 7;

/// An answer that is not a success, or an action that has failed.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnostic().map_or_else(|| self.cause(), |diagnostic| diagnostic.to_string()))]
pub(crate) struct Refused {
    pub code: String,
    pub message: String,
}

/// A request that got no usable response. It may or may not have taken effect.
#[derive(Debug, thiserror::Error)]
#[error("no answer from Hetzner: {0}")]
struct Lost(String);

impl Refused {
    fn cause(&self) -> String {
        format!("Hetzner answers {}: {}", self.code, self.message)
    }

    /// Returns None for a code that we know no cure for.
    pub fn diagnostic(&self) -> Option<Diagnostic> {
        let cure = match self.code.as_str() {
            "resource_limit_exceeded" => "ask for a higher limit in Hetzner's console, or use fewer",
            "resource_unavailable" | "placement_error" | "no_space_left_in_location" => {
                "it is sold out; run this again later, or choose another type"
            }
            "protected" => "Kubestead lifts no protection; do that in Hetzner's console if you mean it",
            "uniqueness_error" => "something that is not this cluster's has that name; rename it",
            "token_readonly" => "put a token that may write into HCLOUD_TOKEN",
            "maintenance" => "run this again later",
            "deprecated_api_endpoint" => "use a newer release of kubestead",
            _ => return None,
        };
        Some(Diagnostic::new(self.cause(), cure))
    }
}

pub(super) fn code(error: &anyhow::Error) -> &str {
    error.downcast_ref::<Refused>().map_or("", |refused| &refused.code)
}

/// Decides whether an operation is retried, starting from a fresh read of the state. Requests have no idempotency key
/// by which Hetzner could recognise a repetition.
pub(super) struct Tries {
    started: Instant,
    /// The number of attempts that have failed.
    pub count: u32,
    unanswered: u32,
}

impl Tries {
    pub fn new() -> Self {
        Self { started: Instant::now(), count: 0, unanswered: 0 }
    }

    /// Returns the value of a successful attempt. If the error may be temporary, it pauses and returns `None`, and the
    /// caller should try again.
    pub async fn judge<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(error) = outcome else { return outcome.map(Some) };
        let is_unanswered = error.is::<Lost>() || ["uniqueness_error", "resource_in_use"].contains(&code(&error));
        self.unanswered += u32::from(is_unanswered);
        let is_busy = ["locked", "conflict", "rate_limit_exceeded"].contains(&code(&error));
        if !(is_busy && self.started.elapsed() < WAIT_TIMEOUT || is_unanswered && self.unanswered < TRIES) {
            return Err(error);
        }
        tracing::debug!("trying again: {error:#}");
        sleep((Duration::from_millis(100) * 2u32.pow(self.count.min(6))).min(Duration::from_secs(5))).await;
        self.count += 1;
        Ok(None)
    }
}

/// Tracks the project's rate limit, which other programs use up too. While few requests remain, all tasks together send
/// at the rate at which the limit refills.
struct Budget {
    pace: Option<Duration>,
    next: Instant,
}

impl Budget {
    fn note(&mut self, headers: &HeaderMap) {
        let number = |name| headers.get(name)?.to_str().ok()?.parse::<i64>().ok();
        let Some(((limit, left), full_at)) =
            number("ratelimit-limit").zip(number("ratelimit-remaining")).zip(number("ratelimit-reset"))
        else {
            return;
        };
        let each = (full_at - jiff::Timestamp::now().as_second()) as f64 / (limit - left).max(1) as f64;
        self.pace = (left < PARALLEL as i64).then(|| Duration::from_secs_f64(each.clamp(0.01, 2.0)));
    }

    fn take(&mut self) -> Instant {
        let turn = self.pace.map_or(Instant::now(), |_| self.next.max(Instant::now()));
        self.next = turn + self.pace.unwrap_or_default();
        turn
    }
}

pub struct Client {
    http: reqwest::Client,
    base: String,
    token: Secret,
    budget: Mutex<Budget>,
    turns: Semaphore,
    pub(super) actions: Actions,
}

impl Client {
    pub fn new(environment: &Environment) -> Result<Self> {
        let given = |name: &str| environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let Some(token) = given("HCLOUD_TOKEN").filter(|token| token.chars().all(|c| c.is_ascii_graphic())) else {
            bail!(BadInput::new(
                "HCLOUD_TOKEN holds no token",
                "make one that may read and write, under Security in the project's console"
            ));
        };
        let base = given("HCLOUD_ENDPOINT").unwrap_or(ENDPOINT).trim_end_matches('/');
        let url = Url::parse(base).ok().filter(|url| url.username().is_empty() && url.query().is_none());
        let is_local = url.as_ref().and_then(Url::host_str).is_some_and(|host| {
            host == "localhost" || host.parse::<std::net::Ipv4Addr>().is_ok_and(|address| address.is_loopback())
        });
        if !url.is_some_and(|url| url.scheme() == "https" || (url.scheme() == "http" && is_local)) {
            bail!(BadInput::new(
                "HCLOUD_ENDPOINT is no URL that a token can safely go to",
                format!("write it as {ENDPOINT}; plain HTTP is for loopback only")
            ));
        }
        let http = reqwest::Client::builder()
            .user_agent(concat!("kubestead/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never());
        let http = if is_local { http.no_proxy() } else { http }
            .connect_timeout(Duration::from_secs(15))
            .timeout(Duration::from_secs(60));
        Ok(Self {
            http: http.build().context("cannot set up HTTPS; is the package ca-certificates installed?")?,
            base: base.into(),
            token: Secret::new(token),
            budget: Budget { pace: None, next: Instant::now() }.into(),
            turns: Semaphore::new(PARALLEL),
            actions: Actions::default(),
        })
    }

    async fn send(&self, method: &Method, path: &str, body: &Value) -> Result<Value> {
        let budget = || self.budget.locked();
        let _turn = self.turns.acquire().await?;
        let turn = budget().take();
        sleep_until(turn).await;
        let mut request =
            self.http.request(method.clone(), format!("{}/{path}", self.base)).bearer_auth(self.token.expose());
        if !body.is_null() {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        }
        let lost = |error: reqwest::Error| Lost(anyhow!(error).root_cause().to_string());
        let response = request.send().await.map_err(lost)?;
        let status = response.status();
        tracing::debug!("{method} {path}: {status}");
        budget().note(response.headers());
        let bytes = response.bytes().await.map_err(lost)?;
        let answer = serde_json::from_slice::<Value>(&bytes);
        if status.is_success() {
            return if bytes.is_empty() {
                Ok(Value::Null)
            } else {
                Ok(answer.map_err(|_| Lost("its reply is not JSON".into()))?)
            };
        }
        let error = answer.unwrap_or_default()["error"].take();
        let fields = error["details"]["fields"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|field| format!("; {}: {}", field["name"], field["messages"]));
        let message = error["message"].as_str().unwrap_or(status.as_str()).to_owned() + &fields.collect::<String>();
        match error["code"].as_str().unwrap_or(if status == 429 { "rate_limit_exceeded" } else { "" }) {
            "unauthorized" => bail!(BadInput::new(
                "Hetzner does not know the token in HCLOUD_TOKEN",
                "make another in the project's console"
            )),
            code if code != "maintenance" && status.is_server_error() => bail!(Lost(format!("{status} {code}"))),
            "" => bail!(Diagnostic::new(
                format!("{} answers {status}, and not as Hetzner's API does", self.base),
                "check HCLOUD_ENDPOINT and your proxy"
            )),
            code => bail!(Refused { code: code.into(), message }),
        }
    }

    pub(super) async fn get(&self, path: &str) -> Result<Value> {
        let mut tries = Tries::new();
        loop {
            if let Some(answer) = tries.judge(self.send(&Method::GET, path, &Value::Null).await).await? {
                return Ok(answer);
            }
        }
    }

    /// Reads one resource, or returns `None` if it does not exist. `key` is the field of the response that holds it.
    pub(super) async fn one<T: DeserializeOwned>(&self, path: &str, key: &str) -> Result<Option<T>> {
        match self.get(path).await {
            Err(error) if code(&error) == "not_found" => Ok(None),
            answer => read(answer?[key].take(), key).map(Some),
        }
    }

    /// Returns the resources from every page of a listing.
    pub(super) async fn list<T: DeserializeOwned>(&self, path: &str, filter: Option<(&str, &str)>) -> Result<Vec<T>> {
        let key = path.rsplit('/').next().unwrap_or(path);
        let mut page = 1;
        let mut all = Vec::new();
        let filter = filter.map(|(name, value)| format!("&{name}={}", crate::url::encode(value))).unwrap_or_default();
        loop {
            let mut answer = self
                .get(&format!("{path}?page={page}&per_page={}{filter}", if key == "rrsets" { 100 } else { 50 }))
                .await?;
            all.extend(read::<Vec<T>>(answer[key].take(), key)?);
            match answer["meta"]["pagination"]["next_page"].as_u64() {
                Some(next) if next > page => page = next,
                Some(_) => bail!("Hetzner's pages of {key} go in a circle"),
                None => return Ok(all),
            }
        }
    }

    /// Sends a change and waits for all the actions that it starts. The request is sent again only if the rate limit
    /// refused it.
    pub(super) async fn change(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let mut tries = Tries::new();
        let answer = loop {
            match self.send(&method, path, body).await {
                Err(error) if code(&error) == "rate_limit_exceeded" => drop(tries.judge::<()>(Err(error)).await?),
                Err(error) if code(&error) == "not_found" && method == Method::DELETE => return Ok(Value::Null),
                answer => break answer?,
            }
        };
        self.await_actions(&answer).await.map(|()| answer)
    }

    /// Runs an action on a resource and waits for it. `resource` is the resource's path in the API.
    pub(super) async fn act(&self, resource: &str, action: &str, body: &Value) -> Result<()> {
        self.change(Method::POST, &format!("{resource}/actions/{action}"), body).await.map(drop)
    }
}

pub(super) fn read<T: DeserializeOwned>(value: Value, what: &str) -> Result<T> {
    serde_json::from_value(value).with_context(|| format!("cannot read Hetzner's {what}"))
}
