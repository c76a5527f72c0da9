//! The sizes beyond which the API cannot store an add-on.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;

use anyhow::Result;
use base64::prelude::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use kubestead_k8s::{ConfigMap, Secret, read};
use kubestead_spec::Diagnostic;

use crate::{Id, Object};

/// The API's limit on the content of a Secret or a ConfigMap.
pub(crate) const SECRET_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq)]
pub enum TooLarge {
    /// The objects of an add-on's manifests do not fit in its record.
    Record { bytes: usize },
    /// A release does not fit in the Secret that Helm keeps it in.
    Release { bytes: usize },
    /// A Secret or a ConfigMap holds too much.
    Object { id: Id, bytes: usize },
}

impl TooLarge {
    pub fn explain(&self) -> Diagnostic {
        Diagnostic::new(self.cause(), self.cure())
    }

    fn cause(&self) -> String {
        let (what, bytes, holder) = match self {
            Self::Record { bytes } => ("compressed, its objects take".into(), bytes, "an add-on's record"),
            Self::Release { bytes } => ("compressed, its release takes".into(), bytes, "Helm's Secret for a release"),
            Self::Object { id, bytes } => (format!("{id} has"), bytes, "such an object"),
        };
        format!("{what} {} KiB, and {holder} holds at most {} KiB", bytes.div_ceil(1024), SECRET_BYTES / 1024)
    }

    fn cure(&self) -> &'static str {
        match self {
            Self::Record { .. } => "split its manifests between two add-ons",
            Self::Release { .. } => {
                "list the files that the chart does not need in its .helmignore, or split the chart"
            }
            Self::Object { .. } => "split that object, or put its content in an image or a volume",
        }
    }
}

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause(), self.cure())
    }
}

impl std::error::Error for TooLarge {}

/// Fails with [`TooLarge`] if a release would not fit in its Secret. Helm stores a release's JSON gzipped at the
/// highest level, and then in base64.
pub(crate) fn require_release_fits(json: &[u8]) -> Result<()> {
    if json.len() < SECRET_BYTES / 2 {
        return Ok(());
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(json)?;
    let bytes = encoder.finish()?.len().div_ceil(3) * 4;
    if bytes > SECRET_BYTES {
        return Err(TooLarge::Release { bytes }.into());
    }
    Ok(())
}

fn decoded_bytes(data: &BTreeMap<String, String>) -> usize {
    data.values().filter_map(|text| BASE64_STANDARD.decode(text).ok()).map(|plain| plain.len()).sum()
}

/// Fails with [`TooLarge`] for a Secret or a ConfigMap that the API would refuse for its size.
pub fn require_objects_fit(objects: &[Object]) -> Result<()> {
    for Object { id, body, .. } in objects {
        let bytes = if id.is("", "Secret") {
            decoded_bytes(&read::<Secret>(body).data)
        } else if id.is("", "ConfigMap") {
            let map: ConfigMap = read(body);
            map.data.values().map(String::len).sum::<usize>() + decoded_bytes(&map.binary_data)
        } else {
            continue;
        };
        if bytes > SECRET_BYTES {
            return Err(TooLarge::Object { id: id.clone(), bytes }.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kubestead_spec::Digest;
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn a_release_is_measured_as_helm_stores_it() {
        let noise: Vec<u8> = (0..25_000_u32).flat_map(|at| Digest::of(&at.to_be_bytes()).0).collect();
        require_release_fits(&noise[..780_000]).unwrap();
        require_release_fits(&vec![b' '; 2 * SECRET_BYTES]).unwrap();
        let error = require_release_fits(&noise).unwrap_err().to_string();
        assert!(error.contains("Helm's Secret for a release holds at most 1024 KiB"), "{error}");
    }

    #[test]
    fn a_secret_or_a_config_map_may_hold_exactly_the_limit() {
        for (kind, field) in [("Secret", "stringData"), ("ConfigMap", "data")] {
            let holding = |bytes: usize| {
                let content = json!({"a": "x".repeat(bytes)});
                [object(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "big"}, field: content}))]
            };
            require_objects_fit(&holding(SECRET_BYTES)).unwrap();
            let error = require_objects_fit(&holding(SECRET_BYTES + 1)).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{kind}/shop/big has 1025 KiB")), "{error}");
        }
    }
}
