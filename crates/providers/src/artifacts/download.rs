//! Downloads files over HTTP, verifies their checksums, and retries after errors that may be temporary.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::cluster::Artifacts;
use kubestead_spec::{Diagnostic, Digest};
use kubestead_sys::store;
use tokio::io::{AsyncWrite, AsyncWriteExt};

const TRIES: u32 = 3;
const MAX_TEXT: u64 = 1 << 20;
const MAX_FILE: u64 = 2 << 30;

pub(super) struct Downloader {
    client: reqwest::Client,
    /// The part of each URL before `<host>/<path>`: either `https://` or the mirror's URL.
    prefix: String,
}

/// Returns the hash that a checksum file gives for `file`. The checksum file holds a bare hash or `hash  name` lines,
/// perhaps inside a PGP signature.
fn published(checksums: &str, file: &str) -> Option<Digest> {
    let name = file.rsplit('/').next()?;
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let hash = words.next()?.parse().ok()?;
        words
            .next()
            .is_none_or(|listed| listed.trim_start_matches('*').rsplit('/').next() == Some(name))
            .then_some(hash)
    })
}

fn may_pass(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<reqwest::Error>()
        .is_some_and(|error| error.status().is_none_or(|status| status.is_server_error() || status == 429))
}

impl Downloader {
    pub fn new(from: &Artifacts) -> Result<Self> {
        let client =
            reqwest::Client::builder().connect_timeout(Duration::from_secs(15)).read_timeout(Duration::from_secs(60));
        let client = client.user_agent(concat!("kubestead/", env!("CARGO_PKG_VERSION"))).build();
        let prefix =
            from.mirror.as_ref().map_or("https://".into(), |mirror| format!("{}/", mirror.trim_end_matches('/')));
        Ok(Self { client: client.context("cannot set up HTTPS; is the package ca-certificates installed?")?, prefix })
    }

    async fn get<W: AsyncWrite + Unpin, F: Future<Output = std::io::Result<W>>>(
        &self,
        place: &str,
        limit: u64,
        open: impl Fn() -> F,
    ) -> Result<W> {
        let url = format!("{}{place}", self.prefix);
        let attempt = async || {
            let mut response = self.client.get(&url).send().await?.error_for_status()?;
            let mut sink = open().await?;
            let mut size = 0;
            while let Some(chunk) = response.chunk().await? {
                size += chunk.len() as u64;
                ensure!(size <= limit, "it is larger than {limit} bytes");
                sink.write_all(&chunk).await?;
            }
            sink.flush().await?;
            Ok(sink)
        };
        let mut tried = 0;
        loop {
            tried += 1;
            match attempt().await {
                Ok(sink) => return Ok(sink),
                Err(error) if tried < TRIES && may_pass(&error) => {
                    tokio::time::sleep(Duration::from_millis(500) * tried).await
                }
                Err(error) => {
                    let status = error.downcast_ref::<reqwest::Error>().and_then(reqwest::Error::status);
                    let cause = status.map_or_else(|| error.root_cause().to_string(), |status| status.to_string());
                    let cure = match status {
                        Some(reqwest::StatusCode::NOT_FOUND) => "check that this version has been released",
                        _ => "check the network and HTTPS_PROXY, or set artifacts.mirror or another artifacts.source",
                    };
                    return Err(anyhow!(Diagnostic::new(format!("cannot download {url}: {cause}"), cure)));
                }
            }
        }
    }

    pub async fn text(&self, place: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.get(place, MAX_TEXT, async || Ok(Vec::new())).await?).into_owned())
    }

    pub async fn checked(&self, file: &str, checksums: &str, to: &Path) -> Result<()> {
        let expected = published(&self.text(checksums).await?, file)
            .with_context(|| format!("{checksums} has no checksum for {file}"))?;
        self.get(file, MAX_FILE, || tokio::fs::File::create(to)).await?;
        let path = to.to_owned();
        let found = tokio::task::spawn_blocking(move || store::measure(&path)).await??.sha256;
        ensure!(
            found == expected,
            Diagnostic::new(
                format!("{file} has SHA-256 {found}, and its publisher says {expected}"),
                "try again, and distrust the mirror or proxy if it stays so"
            )
        );
        Ok(())
    }
}
