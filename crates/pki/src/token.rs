//! The tokens of service accounts and of pools, and the seal on the published lock.

use aws_lc_rs::hmac;
use base64::prelude::*;
use kubestead_spec::{Name, Secret};
use serde_json::Value;

use crate::Secrets;

/// Returns the ID of the key that a service-account token claims to be signed by, without checking the signature.
/// Returns `None` if the bytes are not such a token.
pub fn token_key_id(token: &[u8]) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').next()?).ok()?;
    Some(serde_json::from_slice::<Value>(&header).ok()?["kid"].as_str()?.into())
}

/// The characters of a pool token. Kubernetes allows 36 different characters in a bootstrap token, and using 32 of them
/// makes each equally likely.
const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";

impl Secrets {
    fn tag(&self, purpose: &str, text: &str) -> hmac::Tag {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.signing_keys[0].expose().as_bytes());
        hmac::sign(&key, format!("kubestead\n{purpose}\n{}\n{text}", self.cluster_id).as_bytes())
    }

    /// Returns an HMAC of the lock, which only a holder of the signing key can compute. Unlike a signature it is the
    /// same each time, so a plan can compare it.
    pub fn seal(&self, lock: &str) -> String {
        BASE64_STANDARD.encode(self.tag("lock", lock))
    }

    /// Returns such an HMAC of the record of the built-in objects.
    pub fn seal_objects(&self, record: &str) -> String {
        BASE64_STANDARD.encode(self.tag("objects", record))
    }

    /// Returns the ID and the secret of a pool's bootstrap token. Both are derived from the signing key, so no running
    /// cluster is needed.
    pub fn pool_token(&self, pool: &Name, serial: u32) -> (String, Secret) {
        let tag = self.tag("pool token", &format!("{pool}\n{serial}"));
        let word: String = tag.as_ref().iter().map(|byte| char::from(ALPHABET[usize::from(byte & 31)])).collect();
        (word[..6].into(), Secret::new(&word[6..22]))
    }
}
