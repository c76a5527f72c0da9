//! Finds secrets in places where they must not be.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::Cluster;

/// A list of secrets to search for. Each entry has a secret's name and a text that only this secret contains.
#[derive(Default)]
pub struct Canaries(Vec<(String, String)>);

impl Canaries {
    /// Adds a secret to search for, both as it is and in base64 at each of the three possible alignments.
    pub fn add(&mut self, name: &str, secret: &str) {
        let shifted = (0..3)
            .map(|skip| &secret.as_bytes()[skip..])
            .map(|rest| BASE64_STANDARD.encode(&rest[..rest.len() / 3 * 3]));
        self.0.extend(shifted.chain([secret.into()]).map(|text| (name.into(), text)));
    }

    fn add_keys(&mut self, path: &str, value: &Value) {
        match value {
            Value::Object(map) => map.iter().for_each(|(key, value)| self.add_keys(&format!("{path}.{key}"), value)),
            Value::Array(items) => items.iter().for_each(|item| self.add_keys(path, item)),
            // The second line of base64 begins inside the key's private number.
            Value::String(text) if text.contains("PRIVATE KEY") => self.add(path, &text.lines().nth(2).unwrap()[..24]),
            Value::String(text) if path.ends_with(".secret") => self.add(path, text),
            _ => {}
        }
    }

    /// Adds the cluster's age key, and every key that its secrets file has now.
    pub fn add_keys_of(&mut self, cluster: &Cluster) {
        if cluster.path("secrets.sops.yaml").exists() {
            let known = self.0.len();
            let age = fs::read_to_string(&cluster.environment["SOPS_AGE_KEY_FILE"]).unwrap();
            self.add_keys("secrets", &cluster.secrets().to_value());
            assert!(self.0.len() - known >= 4 * 6, "a cluster has six keys");
            self.add("the age key", age.lines().find(|line| line.starts_with("AGE-SECRET-KEY")).unwrap());
        }
    }

    /// Returns the names of the secrets that occur in `text`.
    pub fn found_in(&self, text: &str) -> Vec<&str> {
        let mut found: Vec<&str> =
            self.0.iter().filter(|(_, secret)| text.contains(secret)).map(|(name, _)| name.as_str()).collect();
        found.dedup();
        found
    }
}
