//! Edits a zone in Hetzner DNS. Values are added and removed individually, so other people's values are never
//! rewritten.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use async_trait::async_trait;
use kubestead_spec::BadInput;
use kubestead_spec::cloud_state::{Record, RecordValue};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Tries, code};
use crate::url::encode;
use crate::{Zone, txt};

/// The largest number of record values in one request.
const MAX_VALUES: usize = 50;

pub struct HetznerZone {
    pub client: std::sync::Arc<Client>,
    pub name: String,
}

#[derive(Deserialize)]
struct Set {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    records: Vec<Value>,
}

impl Set {
    /// Returns the set's values, each with the exact text that Hetzner stores for it.
    fn values(&self) -> impl Iterator<Item = (RecordValue, &str)> {
        self.records.iter().filter_map(|record| record["value"].as_str()).map(|text| {
            let value = match self.kind.as_str() {
                "A" => text.parse().ok().map(RecordValue::A),
                "CNAME" => text.strip_suffix('.').map(|name| RecordValue::Cname(name.to_ascii_lowercase())),
                "TXT" => Some(RecordValue::Txt(txt::unquote(text))),
                _ => None,
            };
            (value.unwrap_or(RecordValue::Other(self.kind.clone())), text)
        })
    }
}

fn written(value: &RecordValue) -> Result<(&'static str, String)> {
    Ok(match value {
        RecordValue::A(address) => ("A", address.to_string()),
        RecordValue::Cname(name) => ("CNAME", format!("{name}.")),
        RecordValue::Txt(text) => ("TXT", txt::quote(text)),
        other => bail!("Hetzner DNS has no record such as {other:?}"),
    })
}

impl HetznerZone {
    async fn edit_set(&self, (name, kind): (&str, &str), values: &[&RecordValue], ttl: Option<u32>) -> Result<()> {
        let path = format!("zones/{}/rrsets/{}/{kind}", self.name, encode(name));
        let mut tries = Tries::new();
        loop {
            let set = self.client.one::<Set>(&path, "rrset").await?;
            let present: Vec<_> = set.iter().flat_map(Set::values).collect();
            let texts: Vec<String> = match ttl {
                Some(_) => values
                    .iter()
                    .filter(|value| present.iter().all(|(found, _)| found != **value))
                    .map(|value| Ok(written(value)?.1))
                    .collect::<Result<_>>()?,
                None => present
                    .iter()
                    .filter(|(found, _)| values.contains(&found))
                    .map(|(_, text)| (*text).into())
                    .collect(),
            };
            if texts.is_empty() {
                return Ok(());
            }
            let mut body = json!({"records": texts.iter().map(|text| json!({"value": text})).collect::<Vec<_>>()});
            if set.is_none()
                && let Some(ttl) = ttl
            {
                body["ttl"] = ttl.into();
            }
            if tries
                .judge(
                    self.client.act(&path, if ttl.is_some() { "add_records" } else { "remove_records" }, &body).await,
                )
                .await?
                .is_some()
            {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl Zone for HetznerZone {
    async fn records(&self) -> Result<BTreeSet<Record>> {
        let sets: Vec<Set> = match self.client.list(&format!("zones/{}/rrsets", self.name), None).await {
            Err(error) if code(&error) == "not_found" => {
                bail!(BadInput::new(
                    format!("the project has no DNS zone {}", self.name),
                    "make it in Hetzner's console; a subdomain belongs in dns.names"
                ))
            }
            sets => sets?,
        };
        Ok(sets
            .iter()
            .flat_map(|set| set.values().map(|(value, _)| Record { name: set.name.clone(), value }))
            .collect())
    }

    /// Adds new addresses before it removes old ones, so that a name always has an address. Other values are removed
    /// first, because a name can have only one CNAME or one SPF record, and no other record beside a CNAME.
    async fn edit(&self, remove: &BTreeSet<Record>, add: &BTreeSet<Record>, ttl: u32) -> Result<()> {
        let mut sets = BTreeMap::<_, Vec<&RecordValue>>::new();
        for (record, adds) in remove.iter().map(|record| (record, false)).chain(add.iter().map(|record| (record, true)))
        {
            let kind = written(&record.value)?.0;
            let follows =
                kind == "A" && add.iter().any(|new| new.name == record.name && matches!(new.value, RecordValue::A(_)));
            sets.entry((if adds { 1 } else { 2 * u8::from(follows) }, record.name.as_str(), kind))
                .or_default()
                .push(&record.value);
        }
        for ((turn, name, kind), values) in sets {
            for some in values.chunks(MAX_VALUES) {
                self.edit_set((name, kind), some, (turn == 1).then_some(ttl)).await?;
            }
        }
        Ok(())
    }
}
