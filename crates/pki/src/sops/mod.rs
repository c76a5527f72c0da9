//! The SOPS file format, for age recipients.

mod keyring;
mod value;

pub use age::DecryptError;
use aws_lc_rs::digest;
use jiff::Timestamp;
pub use keyring::{Keyring, encryptor, is_native};
use kubestead_spec::yaml::{self, Kind, Node};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use value::{DataKey, Plain};

/// The release of sops whose format this module writes.
const VERSION: &str = "3.10.2";
/// The metadata fields in which sops keeps the data key for holders other than age recipients.
const OTHER_HOLDERS: [&str; 6] = ["kms", "gcp_kms", "hckms", "azure_kv", "hc_vault", "pgp"];
const UNENCRYPTED_SUFFIX: &str = "_unencrypted";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a SOPS file: {0}")]
    NotSops(String),
    #[error("it has no age recipient, or is split across key groups")]
    NoAgeRecipient,
    #[error("none of your age keys opens it; it is encrypted for {}", .0.join(", "))]
    NoKey(Vec<String>),
    #[error("the value at `{0}` is damaged, or was moved or edited without sops")]
    Value(String),
    #[error("its checksum does not match: it was edited or merged without sops")]
    Mac,
    #[error("it holds something other than age keys, one to a line")]
    KeyFile,
    #[error("cannot encrypt for the age recipient {0:?}")]
    Recipient(String),
    #[error("one age file cannot be for both post-quantum and other recipients")]
    Mixed,
    #[error("it is also encrypted for {0}, which only sops can give a new data key")]
    Foreign(String),
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Serialize, Deserialize)]
struct Metadata {
    #[serde(default)]
    age: Vec<Wrapped>,
    lastmodified: String,
    mac: String,
    #[serde(default, skip_serializing)]
    mac_only_encrypted: bool,
    #[serde(default)]
    unencrypted_suffix: String,
    version: String,
    #[serde(flatten, skip_deserializing)]
    others: Map<String, Value>,
}

/// The data key, encrypted for one recipient.
#[derive(Serialize, Deserialize)]
struct Wrapped {
    recipient: String,
    enc: String,
}

/// One pass that encrypts or decrypts a document's values. It follows the document's order, on which the checksum
/// depends.
struct Walk<'a> {
    key: &'a DataKey,
    mac: digest::Context,
    mac_only_encrypted: bool,
}

impl<'a> Walk<'a> {
    fn new(key: &'a DataKey, mac_only_encrypted: bool) -> Self {
        let mut mac = digest::Context::new(&digest::SHA512);
        if mac_only_encrypted {
            mac.update(digest::digest(&digest::SHA256, b"sops").as_ref());
        }
        Self { key, mac, mac_only_encrypted }
    }

    fn checksum(self) -> String {
        hex::encode_upper(self.mac.finish())
    }

    fn seal(&mut self, value: &Value, path: &str) -> Value {
        match (value, Plain::of(value)) {
            (Value::Object(map), _) => self.seal_map(map, path).into(),
            (Value::Array(items), _) => items.iter().map(|item| self.seal(item, path)).collect(),
            (_, Some(plain)) if !plain.text.is_empty() => {
                self.mac.update(plain.text.as_bytes());
                let exempt = path.split(':').any(|key| key.ends_with(UNENCRYPTED_SUFFIX));
                if exempt { value.clone() } else { self.key.seal(&plain, path).into() }
            }
            _ => value.clone(),
        }
    }

    fn seal_map(&mut self, map: &Map<String, Value>, path: &str) -> Map<String, Value> {
        map.iter().map(|(key, value)| (key.clone(), self.seal(value, &format!("{path}{key}:")))).collect()
    }

    fn open(&mut self, node: &Node, path: &str) -> Result<Value> {
        let damaged = || Error::Value(path.trim_end_matches(':').replace(':', "."));
        match &node.kind {
            Kind::Map(entries) => {
                let mut map = Map::new();
                for (key, value) in entries.iter().filter(|(key, _)| !path.is_empty() || key.text() != Some("sops")) {
                    let key = key.text().unwrap_or_default();
                    map.insert(key.to_owned(), self.open(value, &format!("{path}{key}:"))?);
                }
                Ok(map.into())
            }
            Kind::List(items) => {
                let values = items.iter().filter(|item| !item.text().is_some_and(value::is_comment));
                values.map(|item| self.open(item, path)).collect()
            }
            Kind::Scalar { text, .. } if value::is_sealed(text) => {
                let plain = self.key.open(text, path).ok_or_else(damaged)?;
                self.mac.update(plain.text.as_bytes());
                plain.into_value().ok_or_else(damaged)
            }
            Kind::Scalar { .. } => {
                let value: Value = yaml::typed(node).map_err(|_| damaged())?;
                if let Some(plain) = Plain::of(&value)
                    && !self.mac_only_encrypted
                {
                    self.mac.update(plain.text.as_bytes());
                }
                Ok(value)
            }
        }
    }
}

/// Encrypts the content under a new data key, and returns the SOPS file in YAML.
pub fn encrypt(content: &Map<String, Value>, recipients: &[String], now: Timestamp) -> Result<String> {
    seal(content, &DataKey(crate::random()), recipients, Vec::new(), Map::new(), now)
}

/// Encrypts the content under `key`, and returns the SOPS file in YAML. The entries in `kept` and `others` must already
/// hold this data key, because they are copied as they are.
fn seal(
    content: &Map<String, Value>,
    key: &DataKey,
    recipients: &[String],
    mut kept: Vec<Wrapped>,
    others: Map<String, Value>,
    now: Timestamp,
) -> Result<String> {
    let mut walk = Walk::new(key, false);
    let sealed = walk.seal_map(content, "");
    let lastmodified = now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let wrap = |recipient: &String| match kept.iter().position(|wrapped| wrapped.recipient == *recipient) {
        Some(index) => Ok(kept.swap_remove(index)),
        None => Ok(Wrapped { recipient: recipient.clone(), enc: keyring::wrap(recipient, key)? }),
    };
    let metadata = Metadata {
        age: recipients.iter().map(wrap).collect::<Result<_>>()?,
        mac: key.seal(&Plain::text(walk.checksum()), &lastmodified),
        lastmodified,
        mac_only_encrypted: false,
        unencrypted_suffix: UNENCRYPTED_SUFFIX.into(),
        version: VERSION.into(),
        others,
    };
    if metadata.age.is_empty() {
        return Err(Error::NoAgeRecipient);
    }
    #[derive(Serialize)]
    struct File {
        #[serde(flatten)]
        sealed: Map<String, Value>,
        sops: Metadata,
    }
    // Times are quoted, because sops takes an unquoted time for a YAML timestamp and then cannot read the file.
    let quoted = |line: &str| match line.split_once(": ") {
        Some((key, time))
            if (key.ends_with(" lastmodified") || key.ends_with(" created_at")) && !time.starts_with(['"', '\'']) =>
        {
            format!("{key}: {time:?}\n")
        }
        _ => format!("{line}\n"),
    };
    Ok(yaml::to_string(&File { sealed, sops: metadata }).lines().map(quoted).collect())
}

fn metadata(root: &Node) -> Result<Metadata> {
    let (_, node) = root.entry("sops").ok_or_else(|| Error::NotSops("it has no `sops` key".into()))?;
    let mut metadata: Metadata = yaml::typed(node).map_err(|problem| Error::NotSops(problem.cause))?;
    for (name, (_, list)) in OTHER_HOLDERS.into_iter().filter_map(|name| Some((name, node.entry(name)?))) {
        let holders: Option<Vec<Value>> = yaml::typed(list).map_err(|problem| Error::NotSops(problem.cause))?;
        metadata
            .others
            .extend(holders.filter(|holders| !holders.is_empty()).map(|holders| (name.into(), holders.into())));
    }
    if metadata.age.is_empty() { Err(Error::NoAgeRecipient) } else { Ok(metadata) }
}

impl Metadata {
    fn recipients(&self) -> Vec<String> {
        self.age.iter().map(|wrapped| wrapped.recipient.clone()).collect()
    }

    fn data_key(&self, keyring: &Keyring) -> Result<DataKey> {
        self.age.iter().find_map(|wrapped| keyring.unwrap(&wrapped.enc)).ok_or_else(|| Error::NoKey(self.recipients()))
    }
}

pub fn recipients(root: &Node) -> Result<Vec<String>> {
    Ok(metadata(root)?.recipients())
}

/// Returns a new version of a SOPS file, with other content or recipients. The file gets a new data key, unless it has
/// a holder for whom only sops can encrypt. In that case the old data key is kept, and dropping a recipient is an
/// error.
pub fn rewrite(
    root: &Node,
    keyring: &Keyring,
    content: &Map<String, Value>,
    recipients: &[String],
    now: Timestamp,
) -> Result<String> {
    let old = metadata(root)?;
    let foreign = old.others.keys().chain(recipients.iter().filter(|recipient| !is_native(recipient))).next();
    match foreign {
        None => encrypt(content, recipients, now),
        Some(holder) if old.age.iter().any(|wrapped| !recipients.contains(&wrapped.recipient)) => {
            Err(Error::Foreign(holder.clone()))
        }
        Some(_) => seal(content, &old.data_key(keyring)?, recipients, old.age, old.others, now),
    }
}

/// Decrypts a SOPS file that was written in YAML or JSON. Fails if its checksum does not match.
pub fn decrypt(root: &Node, keyring: &Keyring) -> Result<Value> {
    Ok(decrypt_all(std::slice::from_ref(root), keyring)?.pop().unwrap_or_default())
}

/// Decrypts all the documents of one SOPS file, which share a data key and a checksum.
pub fn decrypt_all(roots: &[Node], keyring: &Keyring) -> Result<Vec<Value>> {
    let Some(first) = roots.first() else { return Ok(Vec::new()) };
    let metadata = metadata(first)?;
    let key = metadata.data_key(keyring)?;
    let mut walk = Walk::new(&key, metadata.mac_only_encrypted);
    let content = roots.iter().map(|root| walk.open(root, "")).collect::<Result<_>>()?;
    let checksum = walk.checksum();
    key.open(&metadata.mac, &metadata.lastmodified).filter(|mac| mac.text == checksum).ok_or(Error::Mac)?;
    Ok(content)
}
