//! The user's age keys.
#![expect(deprecated, reason = "new keys are X25519, which every release of sops reads")]

use std::io::{BufRead, Read, Write};

use age::armor::{ArmoredReader, ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
use age::stream::StreamReader;
use age::{pq, x25519};
use kubestead_spec::{Secret, yaml};

use super::value::DataKey;
use super::{Error, Result};

#[derive(Default)]
pub struct Keyring(Vec<(String, Box<dyn age::Identity + Send + Sync>)>);

impl Keyring {
    /// Generates an age key, and returns the text of its key file as `age-keygen` would write it.
    pub fn generate() -> Secret {
        let identity = x25519::Identity::generate();
        Secret::new(format!("# public key: {}\n{}\n", identity.to_public(), identity.to_string().expose_secret()))
    }

    /// Adds the keys of a key file, and skips keys that belong to age plugins.
    pub fn add(&mut self, file: &[u8]) -> Result<()> {
        let text = yaml::decode(file).map_err(|_| Error::KeyFile)?;
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match (line.parse(), line.parse()) {
                (Ok::<x25519::Identity, _>(classic), _) => {
                    self.0.push((classic.to_public().to_string(), Box::new(classic)))
                }
                (_, Ok::<pq::Identity, _>(hybrid)) => self.0.push((hybrid.to_public().to_string(), Box::new(hybrid))),
                _ if line.starts_with("AGE-PLUGIN-") => {}
                _ => return Err(Error::KeyFile),
            }
        }
        Ok(())
    }

    /// Returns the public half of the first key, or `None` if the keyring is empty.
    pub fn recipient(&self) -> Option<String> {
        self.0.first().map(|(recipient, _)| recipient.clone())
    }

    pub fn holds(&self, recipient: &str) -> bool {
        self.0.iter().any(|(own, _)| own == recipient)
    }

    /// Returns a reader that decrypts an age file. Reading fails only when it reaches damage or a truncation, so the
    /// file is known to be intact only once it has been read to its end.
    pub fn open<R: BufRead>(&self, file: R) -> std::result::Result<StreamReader<R>, age::DecryptError> {
        age::Decryptor::new_buffered(file)?.decrypt(self.0.iter().map(|(_, key)| key.as_ref() as &dyn age::Identity))
    }

    pub(super) fn unwrap(&self, wrapped: &str) -> Option<DataKey> {
        let mut key = Vec::new();
        self.open(ArmoredReader::new(wrapped.as_bytes())).ok()?.read_to_end(&mut key).ok()?;
        Some(DataKey(key.try_into().ok()?))
    }
}

fn parse(recipient: &str) -> Result<Box<dyn age::Recipient>> {
    match (recipient.parse::<x25519::Recipient>(), recipient.parse::<pq::Recipient>()) {
        (Ok(classic), _) => Ok(Box::new(classic)),
        (_, Ok(hybrid)) => Ok(Box::new(hybrid)),
        _ => Err(Error::Recipient(recipient.to_owned())),
    }
}

/// Returns whether we can encrypt for this recipient. We cannot for an SSH key or for the key of an age plugin.
pub fn is_native(recipient: &str) -> bool {
    parse(recipient).is_ok()
}

pub fn encryptor(recipients: &[String]) -> Result<age::Encryptor> {
    let parsed = recipients.iter().map(|recipient| parse(recipient)).collect::<Result<Vec<_>>>()?;
    let encryptor = age::Encryptor::with_recipients(parsed.iter().map(AsRef::as_ref));
    encryptor.map_err(|_| if parsed.is_empty() { Error::NoAgeRecipient } else { Error::Mixed })
}

pub(super) fn wrap(recipient: &str, key: &DataKey) -> Result<String> {
    let encryptor = encryptor(&[recipient.into()])?;
    let wrap = || {
        let mut writer = encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?)?;
        writer.write_all(&key.0)?;
        writer.finish()?.finish()
    };
    wrap().ok().and_then(|text| String::from_utf8(text).ok()).ok_or_else(|| Error::Recipient(recipient.to_owned()))
}
