//! S3-compatible storage.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::backup::{BackupFile, BucketSpec};
use reqwest::{Method, Response, Url};
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};
use rusty_s3::{Credentials, S3Action, UrlStyle};

/// The size of one part of an upload. An upload holds one part in memory. S3 accepts up to 10,000 parts of at least 5
/// MiB each.
const PART: u64 = 6 << 20;
const VALID: Duration = Duration::from_secs(3600);
const TRIES: u32 = 3;
const TRIAL: Duration = Duration::from_secs(45);
/// The time limit of `probe`, which is short so that a bucket that hangs is noticed soon.
const PROBE: Duration = Duration::from_secs(8);
/// The key of the upload that `try_out` begins. No backup has this key.
const TRIAL_KEY: &str = "trial";

pub struct Bucket {
    client: reqwest::Client,
    bucket: rusty_s3::Bucket,
    login: Credentials,
    folder: String,
    title: String,
}

/// Reduces an error to its root cause, without the URL. A signed URL is a credential, so it must stay out of errors.
fn plainly(error: reqwest::Error) -> anyhow::Error {
    anyhow!("{}", anyhow!(error.without_url()).root_cause())
}

fn code(answer: &str) -> Option<&str> {
    Some(answer.split_once("<Code>")?.1.split_once('<')?.0)
}

impl Bucket {
    pub fn new(spec: &BucketSpec) -> Result<Self> {
        let mut client =
            reqwest::Client::builder().connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(120));
        if spec.trust.is_some() || spec.endpoint.starts_with("http:") {
            let trust = spec.trust.as_deref().unwrap_or_default();
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(trust.as_bytes())?);
        }
        let client = client.redirect(reqwest::redirect::Policy::none()).build();
        let style = if spec.path_style { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = format!("{}/", spec.endpoint.trim_end_matches('/')).parse()?;
        Ok(Self {
            client: client.context("cannot set up HTTPS; install ca-certificates, or set backup.s3.caFile")?,
            bucket: rusty_s3::Bucket::new(endpoint, style, spec.bucket.clone(), spec.region.clone())?,
            login: Credentials::new(&spec.login.username, spec.login.password.expose()),
            folder: spec.folder.clone(),
            title: format!("the bucket {} at {}", spec.bucket, spec.endpoint),
        })
    }

    /// Returns an object's `s3://` URL, to show to the user. `key` is relative to the cluster's folder.
    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{}{key}", self.bucket.name(), self.folder)
    }

    async fn send(&self, method: Method, url: Url, body: Vec<u8>) -> Result<Response> {
        let request = self.client.request(method, url).header("content-length", body.len()).body(body);
        let mut tried = 0;
        loop {
            tried += 1;
            let (cause, may_pass) = match request.try_clone().context("the body is in memory")?.send().await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => {
                    let status = response.status();
                    let answer = response.text().await.unwrap_or_default();
                    (code(&answer).map_or(status.to_string(), Into::into), status.is_server_error() || status == 429)
                }
                Err(error) => (plainly(error).to_string(), true),
            };
            ensure!(may_pass && tried < TRIES, "cannot use {}: {cause}", self.title);
            tokio::time::sleep(Duration::from_millis(500) * tried).await;
        }
    }

    async fn text(&self, method: Method, url: Url, body: String) -> Result<String> {
        let answer = self.send(method, url, body.into()).await?.text().await.map_err(plainly)?;
        // A slow request may fail after its status has been sent.
        code(&answer).map_or(Ok(()), |code| Err(anyhow!("cannot use {}: {code}", self.title))).map(|()| answer)
    }

    /// Lists the backups whose keys begin with `start`, each with its key.
    pub async fn list(&self, start: &str) -> Result<Vec<(String, BackupFile)>> {
        let mut action = self.bucket.list_objects_v2(Some(&self.login));
        let mut found = Vec::new();
        action.with_prefix(format!("{}{start}", self.folder));
        loop {
            let page =
                ListObjectsV2::parse_response(&self.text(Method::GET, action.sign(VALID), String::new()).await?)?;
            found.extend(page.contents.iter().filter_map(|object| {
                let key = object.key.replace("%2F", "/").strip_prefix(&self.folder)?.to_owned();
                Some((key.clone(), BackupFile::parse(key.split_once('/')?.1, object.size.unwrap_or(0))?))
            }));
            match page.next_continuation_token.filter(|token| !token.is_empty()) {
                Some(token) => action.with_continuation_token(token),
                None => return Ok(found),
            }
        }
    }

    /// Checks that the bucket allows listing and uploading, which backups need. The upload is aborted, so it leaves no
    /// object.
    pub async fn try_out(&self) -> Result<()> {
        let trial = async {
            self.list(TRIAL_KEY).await?;
            let key = format!("{}{TRIAL_KEY}", self.folder);
            let begun = self.begin_upload(&key).await?;
            self.abandon_upload(&key, &begun).await;
            Ok(())
        };
        self.within(TRIAL, trial).await
    }

    /// Checks with one small request that the bucket answers and accepts the login. It writes nothing.
    pub async fn probe(&self) -> Result<()> {
        self.within(PROBE, self.list(TRIAL_KEY)).await.map(drop)
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        match tokio::time::timeout(limit, work).await {
            Ok(outcome) => outcome,
            Err(_) => Err(anyhow!("cannot use {}: no answer within {} s", self.title, limit.as_secs())),
        }
    }

    /// Returns the ID of the upload.
    async fn begin_upload(&self, key: &str) -> Result<String> {
        let url = self.bucket.create_multipart_upload(Some(&self.login), key).sign(VALID);
        let answer = self.text(Method::POST, url, String::new()).await?;
        Ok(CreateMultipartUpload::parse_response(&answer)?.upload_id().to_owned())
    }

    /// Aborts a multipart upload. A bucket may forbid this, and the upload then stays unfinished.
    async fn abandon_upload(&self, key: &str, id: &str) {
        let url = self.bucket.abort_multipart_upload(Some(&self.login), key, id).sign(VALID);
        let _ = self.send(Method::DELETE, url, Vec::new()).await;
    }

    /// Uploads a file. The object appears whole or not at all.
    pub async fn put(&self, key: &str, file: &File) -> Result<()> {
        let key = &format!("{}{key}", self.folder);
        let login = Some(&self.login);
        let id = &self.begin_upload(key).await?;
        let mut tags = Vec::new();
        let upload = async {
            for number in 1..=u16::try_from(file.metadata()?.len().div_ceil(PART))? {
                let mut part = Vec::with_capacity(PART as usize);
                file.take(PART).read_to_end(&mut part)?;
                let sent =
                    self.send(Method::PUT, self.bucket.upload_part(login, key, number, id).sign(VALID), part).await?;
                tags.push(sent.headers().get("etag").context("a part has got no ETag")?.to_str()?.to_owned());
            }
            let end = self.bucket.complete_multipart_upload(login, key, id, tags.iter().map(String::as_str));
            self.text(Method::POST, end.sign(VALID), end.body()).await.map(drop)
        };
        let uploaded = upload.await;
        if uploaded.is_err() {
            self.abandon_upload(key, id).await;
        }
        uploaded
    }

    pub async fn get(&self, key: &str, mut to: &File) -> Result<()> {
        let url = self.bucket.get_object(Some(&self.login), &format!("{}{key}", self.folder)).sign(VALID);
        let mut response = self.send(Method::GET, url, Vec::new()).await?;
        while let Some(chunk) = response.chunk().await.map_err(plainly)? {
            to.write_all(&chunk)?;
        }
        Ok(())
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let url = self.bucket.delete_object(Some(&self.login), &format!("{}{key}", self.folder)).sign(VALID);
        self.send(Method::DELETE, url, Vec::new()).await.map(drop)
    }
}
