//! ConfigMaps and Secrets.

use std::collections::BTreeMap;

use base64::prelude::*;
use serde::Deserialize;

use crate::ObjectMeta;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigMap {
    pub metadata: ObjectMeta,
    pub data: BTreeMap<String, String>,
    /// These values are in base64.
    pub binary_data: BTreeMap<String, String>,
}

impl ConfigMap {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.data.get(key).map(String::as_str)
    }
}

/// A Secret. It does not implement `Debug`, so that its content cannot reach a log.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Secret {
    pub metadata: ObjectMeta,
    /// These values are in base64.
    pub data: BTreeMap<String, String>,
}

impl Secret {
    /// Returns one decoded value, or `None` if it is absent or is not base64.
    pub fn bytes(&self, key: &str) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.data.get(key)?).ok()
    }
}
