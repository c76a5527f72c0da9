//! Finds out which encryption keys the Secrets in etcd need.

use std::collections::BTreeMap;

use anyhow::Result;
use kubestead_etcd::Client;

const PREFIX: &str = "/registry/secrets/";
/// The number of keys in one page. Even with values of the largest size, a page needs far less memory than a backup
/// does.
const PAGE: u64 = 8;

/// Returns the name of the key in a value that starts with `k8s:enc:PROVIDER:VERSION:NAME:`, and otherwise nothing.
fn key_name(stored: &[u8]) -> String {
    let name = stored.strip_prefix(b"k8s:enc:").and_then(|rest| rest.split(|byte| *byte == b':').nth(2));
    String::from_utf8_lossy(name.unwrap_or_default()).into_owned()
}

/// Counts the Secrets by the name of the encryption key that wrote them. Unencrypted Secrets are counted under the
/// empty name.
pub async fn secrets_by_key(etcd: &Client) -> Result<BTreeMap<String, u64>> {
    let mut counts = BTreeMap::new();
    let mut last_key = None;
    loop {
        let page = etcd.page(PREFIX, last_key.as_deref(), PAGE).await?;
        for entry in page.entries {
            *counts.entry(key_name(&entry.value)).or_default() += 1;
            last_key = Some(entry.key);
        }
        if !page.more {
            return Ok(counts);
        }
    }
}
