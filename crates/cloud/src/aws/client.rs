//! Sends signed requests to an AWS service, with retries and pagination.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use kubestead_spec::BadInput;
use reqwest::{Method, Url};
use tokio::sync::Semaphore;

use super::credentials::{self, variable};
use super::fault::{self, Lost, Refusal};
use super::query::{Api, Query, encode};
use super::wait::{TO_SHOW, Wait};
use super::xml::Element;
use crate::Environment;

const AT_ONCE: usize = 8;
/// How often a throttled request is retried. With the pauses between them, the retries take about two minutes.
const THROTTLED_TRIES: u32 = 16;
const LOST_TRIES: u32 = 6;

pub struct Service {
    http: reqwest::Client,
    url: Url,
    name: &'static str,
    region: String,
    keys: Credentials,
    slots: Semaphore,
}

pub struct Request<'a> {
    pub action: &'static str,
    pub method: Method,
    /// The path and the query string, without a leading slash.
    pub path: &'a str,
    pub body: &'a str,
    /// Whether the request can safely be sent again when its response is lost.
    pub is_repeatable: bool,
}

pub fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

impl Service {
    /// Makes a client for one service. `id` is the suffix of the service's `AWS_ENDPOINT_URL_` variable.
    pub fn new(name: &'static str, id: &str, host: &str, region: &str, environment: &Environment) -> Result<Self> {
        let given = [format!("AWS_ENDPOINT_URL_{id}"), "AWS_ENDPOINT_URL".into()]
            .into_iter()
            .find_map(|name| Some((variable(environment, &name)?.to_owned(), name)));
        let (url, source) = given.unwrap_or((format!("https://{host}"), "the region".into()));
        let url = Url::parse(&format!("{}/", url.trim_end_matches('/'))).ok();
        let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none()) else {
            bail!(BadInput::new(
                format!("{source} gives no endpoint"),
                format!("an endpoint looks like https://{host}")
            ));
        };
        let mut http = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(60))
            .redirect(reqwest::redirect::Policy::none());
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        let keys = credentials::find(environment)?;
        let http = http.build().context("cannot set up HTTPS; install ca-certificates")?;
        Ok(Self { http, url, name, region: region.into(), keys, slots: Semaphore::new(AT_ONCE) })
    }

    fn signed(&self, request: &Request) -> Result<reqwest::RequestBuilder> {
        let url = self.url.join(request.path)?;
        let identity = self.keys.clone().into();
        let kind = if request.body.starts_with('<') { "application/xml" } else { "application/x-www-form-urlencoded" };
        let headers = [("content-type", kind)];
        let body = SignableBody::Bytes(request.body.as_bytes());
        let parameters = SigningParams::builder().identity(&identity).region(&self.region).name(self.name);
        let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
        let signable = SignableRequest::new(request.method.as_str(), url.as_str(), headers.into_iter(), body)?;
        let (signature, _) = sign(signable, &parameters)?.into_parts();
        let start = self.http.request(request.method.clone(), url).body(request.body.to_owned());
        Ok(signature.headers().chain(headers).fold(start, |built, (name, value)| built.header(name, value)))
    }

    /// Removes the credentials and the user data from an error message of AWS.
    fn scrub(&self, message: &str, request: &Request) -> String {
        if request.body.contains("&UserData=") && message.to_lowercase().replace(' ', "").contains("userdata") {
            return "it does not accept the user data".into();
        }
        let secrets = [self.keys.access_key_id(), self.keys.secret_access_key()];
        secrets
            .into_iter()
            .chain(self.keys.session_token())
            .fold(message.into(), |text, key| text.replace(key, "<key>"))
    }

    async fn attempt(&self, request: &Request<'_>) -> Result<Element> {
        let action = request.action;
        let _slot = self.slots.acquire().await?;
        let lost = |reason: String| Lost { action, reason };
        let broken = |error: reqwest::Error| lost(format!("{:#}", anyhow::Error::from(error)));
        let answer = self.signed(request)?.send().await.map_err(broken)?;
        let status = answer.status();
        let text = answer.text().await.map_err(broken)?;
        let document = Element::parse(&text);
        if status.is_success() {
            // The root element must match the action, because any other document would be read as an empty list.
            let document = document.ok().filter(|root| root.name.starts_with(action));
            return Ok(document.ok_or_else(|| lost(format!("{} sent something else", self.url)))?);
        }
        let document = document.unwrap_or_default();
        let code = match (document.search("Code"), status.as_u16()) {
            (Some(code), _) => code.into(),
            (None, 429) => "Throttling".into(),
            (None, _) if document.name == "InvalidChangeBatch" => document.name.clone(),
            (None, _) => format!("HTTP {status}"),
        };
        let refusal =
            Refusal { action, code, message: self.scrub(document.search("Message").unwrap_or("no reason"), request) };
        let is_final = refusal.is_capacity();
        let reason = refusal.code.clone();
        match refusal.into_error() {
            error if status.is_server_error() && !is_final && !fault::is_throttled(&error) => Err(lost(reason).into()),
            error => Err(error),
        }
    }

    pub async fn send(&self, request: Request<'_>) -> Result<Element> {
        let mut throttled = 0;
        let mut lost = 0;
        loop {
            match self.attempt(&request).await {
                Err(error) if fault::is_throttled(&error) && throttled < THROTTLED_TRIES => throttled += 1,
                Err(error) if error.is::<Lost>() && request.is_repeatable && lost < LOST_TRIES => lost += 1,
                outcome => return outcome,
            }
            let longest = (50u64 << (throttled + lost)).min(20_000);
            tracing::debug!("sending {} again", request.action);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(longest / 2..=longest))).await;
        }
    }
}

/// A client for EC2 and Elastic Load Balancing in one region.
pub struct Client {
    ec2: Service,
    elb: Service,
}

impl Client {
    pub fn new(region: &str, environment: &Environment) -> Result<Self> {
        let service =
            |name, id| Service::new(name, id, &format!("{name}.{region}.{}", domain(region)), region, environment);
        Ok(Self { ec2: service("ec2", "EC2")?, elb: service("elasticloadbalancing", "ELASTIC_LOAD_BALANCING_V2")? })
    }

    /// Sends a query and returns the content of the response, without the wrapper that Elastic Load Balancing adds.
    pub async fn send(&self, query: &Query, is_repeatable: bool) -> Result<Element> {
        let body = encode(query.fields.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        let request = Request { action: query.action, method: Method::POST, path: "", body: &body, is_repeatable };
        if query.api == Api::Ec2 {
            return self.ec2.send(request).await;
        }
        let parts = self.elb.send(request).await?.children;
        Ok(parts.into_iter().find(|part| part.name.ends_with("Result")).unwrap_or_default())
    }

    /// Sends a change that can safely be repeated. It retries while AWS does not yet know a newly created ID.
    pub async fn change(&self, query: &Query) -> Result<Element> {
        let wait = Wait::start();
        loop {
            match self.send(query, true).await {
                Err(error) if fault::is_unknown_id(&error) || fault::code(&error) == "InvalidTarget" => {
                    wait.pause(TO_SHOW, format!("AWS to know a new ID: {error}")).await?
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns the elements at `path` from every page of the response.
    pub async fn list(&self, query: Query, path: &str) -> Result<Vec<Element>> {
        let (given, asked) = if query.api == Api::Ec2 { ("nextToken", "NextToken") } else { ("NextMarker", "Marker") };
        let mut found = Vec::new();
        let mut next = query.clone();
        loop {
            let page = self.send(&next, true).await?;
            found.extend(page.all(path).into_iter().cloned());
            if page.get(given).is_empty() {
                return Ok(found);
            }
            let last = std::mem::replace(&mut next, query.clone().with(asked, page.get(given)));
            ensure!(last != next, "AWS gives the same page of {} again and again", query.action);
        }
    }
}
