//! The user's age keys.
#![expect(deprecated, reason = "new keys are X25519, which every release of sops reads")]

use age::secrecy::ExposeSecret;
use age::{pq, x25519};
use kubestead_spec::{Secret, yaml};

use super::value::DataKey;
use super::{Error, Result};

#[derive(Default)]
pub struct Keyring(Vec<Identity>);

enum Identity {
    Classic(x25519::Identity),
    Hybrid(Box<pq::Identity>),
}

impl Keyring {
    /// The text of a new key file, as `age-keygen` writes one.
    pub fn generate() -> Secret {
        let identity = x25519::Identity::generate();
        Secret::new(format!("# public key: {}\n{}\n", identity.to_public(), identity.to_string().expose_secret()))
    }

    /// Adds the keys of a key file, passing over those of plugins.
    pub fn add(&mut self, file: &[u8]) -> Result<()> {
        let text = yaml::decode(file).map_err(|_| Error::KeyFile)?;
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match (line.parse(), line.parse()) {
                (Ok(classic), _) => self.0.push(Identity::Classic(classic)),
                (_, Ok(hybrid)) => self.0.push(Identity::Hybrid(Box::new(hybrid))),
                _ if line.starts_with("AGE-PLUGIN-") => {}
                _ => return Err(Error::KeyFile),
            }
        }
        Ok(())
    }

    /// The public half of the first key.
    pub fn recipient(&self) -> Option<String> {
        self.0.first().map(|identity| match identity {
            Identity::Classic(identity) => identity.to_public().to_string(),
            Identity::Hybrid(identity) => identity.to_public().to_string(),
        })
    }

    pub(super) fn unwrap(&self, wrapped: &str) -> Option<DataKey> {
        let key = self.0.iter().find_map(|identity| match identity {
            Identity::Classic(identity) => age::decrypt(identity, wrapped.as_bytes()).ok(),
            Identity::Hybrid(identity) => age::decrypt(identity.as_ref(), wrapped.as_bytes()).ok(),
        })?;
        Some(DataKey(key.try_into().ok()?))
    }
}

pub(super) fn wrap(recipient: &str, key: &DataKey) -> Result<String> {
    let wrapped = match (recipient.parse::<x25519::Recipient>(), recipient.parse::<pq::Recipient>()) {
        (Ok(classic), _) => age::encrypt_and_armor(&classic, &key.0).ok(),
        (_, Ok(hybrid)) => age::encrypt_and_armor(&hybrid, &key.0).ok(),
        _ => None,
    };
    wrapped.ok_or_else(|| Error::Recipient(recipient.to_owned()))
}
