//! The identity keys by which other agents know this agent. There is one for each trusted signing key, so that a
//! rotation of the signing key takes every identity through the same phases.

use std::sync::Arc;

use anyhow::Result;
use kubestead_pki::Key;
use kubestead_spec::tunnel::TunnelKey;
use kubestead_spec::{PublicKey, Secret};
use kubestead_sys::files::Record;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    key: Secret,
    /// The signing key that this identity goes with, or `None` until a generation has named one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signer: Option<PublicKey>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Stored {
    #[serde(flatten)]
    shown: Entry,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other: Option<Entry>,
}

impl Record for Stored {
    const FORMAT: u32 = 1;
}

pub(crate) struct Identities {
    pub(super) stored: Stored,
    shown: Arc<Key>,
    other: Option<Arc<Key>>,
}

fn generate(signer: Option<&PublicKey>) -> Result<Entry> {
    Ok(Entry { key: Key::generate()?.pem().clone(), signer: signer.cloned() })
}

impl Identities {
    /// Parses the stored identities, or generates the first one if there is no record.
    pub(super) fn open(stored: Option<Stored>) -> Result<Self> {
        let stored = stored.map_or_else(|| generate(None).map(|shown| Stored { shown, other: None }), Ok)?;
        let other = stored.other.as_ref().map(|other| Key::parse(&other.key)).transpose()?.map(Arc::new);
        Ok(Self { shown: Key::parse(&stored.shown.key)?.into(), other, stored })
    }

    pub fn shown(&self) -> Arc<Key> {
        self.shown.clone()
    }

    pub fn other(&self) -> Option<PublicKey> {
        self.other.as_ref().map(|key| key.public())
    }

    /// Returns the identity from which this WireGuard key is derived, or else the identity that the agent shows.
    pub fn with_tunnel_key(&self, key: TunnelKey) -> Arc<Key> {
        self.other.clone().filter(|other| other.tunnel_key() == key).unwrap_or_else(|| self.shown())
    }

    /// Returns the identities for these signing keys, or `None` if nothing changes. A new identity is never shown at
    /// once, because no peer knows it yet.
    pub(super) fn under(&self, signers: &[PublicKey]) -> Result<Option<Self>> {
        let Stored { shown, other } = &self.stored;
        let stored_entry = |signer: &PublicKey| {
            other.iter().chain([shown]).find(|entry| entry.signer.as_ref() == Some(signer)).cloned()
        };
        let Some(first) = signers.first() else { return Ok(None) };
        let shown = stored_entry(first).unwrap_or(Entry { key: shown.key.clone(), signer: Some(first.clone()) });
        let other = signers.get(1).map(|signer| match stored_entry(signer).filter(|entry| entry.key != shown.key) {
            Some(entry) => Ok(entry),
            None => generate(Some(signer)),
        });
        let stored = Stored { shown, other: other.transpose()? };
        (stored != self.stored).then(|| Self::open(Some(stored))).transpose()
    }
}
