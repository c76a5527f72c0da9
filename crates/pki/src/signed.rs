//! Signed documents, which a node accepts only from its own cluster.

use kubestead_spec::node::Generation;
use kubestead_spec::pool::Template;
use kubestead_spec::roster::{Founding, Roster};
use kubestead_spec::{ClusterId, PublicKey, Secret};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Key, Result, key};

const FORMAT: u32 = 1;

pub trait Signable: Serialize + DeserializeOwned {
    /// The name of this kind of document. It is signed along with the content, so that one kind never passes for
    /// another.
    const KIND: &'static str;
}

impl Signable for Generation {
    const KIND: &'static str = "generation";
}

impl Signable for Template {
    const KIND: &'static str = "template";
}

impl Signable for Roster {
    const KIND: &'static str = "roster";
}

impl Signable for kubestead_spec::roster::Introduction {
    const KIND: &'static str = "introduction";
}

impl Signable for Founding {
    const KIND: &'static str = "founding record";
}

/// A document with its signature. The payload is kept exactly as it was signed, so an older agent preserves fields that
/// only a newer agent can read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed {
    format: u32,
    cluster: ClusterId,
    payload: Secret,
    signature: String,
}

fn message(kind: &str, format: u32, cluster: ClusterId, payload: &Secret) -> Vec<u8> {
    format!("kubestead\n{kind}\n{format}\n{cluster}\n{}", payload.expose()).into_bytes()
}

impl Signed {
    pub fn new<T: Signable>(content: &T, cluster: ClusterId, key: &Key) -> Result<Self> {
        let payload = Secret::new(serde_json::to_string(content).expect("signed documents have text keys"));
        let signature = key.sign(&message(T::KIND, FORMAT, cluster, &payload))?;
        Ok(Self { format: FORMAT, cluster, payload, signature })
    }

    pub fn open<T: Signable>(&self, cluster: ClusterId, trusted: &[PublicKey]) -> Result<T> {
        if self.cluster != cluster {
            return Err(Error::OtherCluster(T::KIND, self.cluster));
        }
        let message = message(T::KIND, self.format, self.cluster, &self.payload);
        if !trusted.iter().any(|key| key::verify(key, &message, &self.signature)) {
            return Err(Error::Signature(T::KIND));
        }
        kubestead_spec::check_format("it", self.format, FORMAT)
            .map_err(|invalid| Error::Payload(T::KIND, invalid.cause))?;
        // serde's own message could quote a secret.
        serde_json::from_str(self.payload.expose())
            .map_err(|error| Error::Payload(T::KIND, format!("unexpected content at byte {}", error.column())))
    }
}
