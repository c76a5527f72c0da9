//! An object together with all of its JSON.

use std::ops::Deref;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{Readable, read};

/// A `T` together with the JSON that it was read from, which also has the fields that `T` leaves out.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Whole<T> {
    typed: T,
    json: Value,
}

impl<T: Readable> Whole<T> {
    pub fn new(json: Value) -> Self {
        Self { typed: read(&json), json }
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    /// Changes the JSON, and reads the typed fields from it again.
    pub fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        change(&mut self.json);
        self.typed = read(&self.json);
    }
}

impl<T> Deref for Whole<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

impl<'de, T: Readable> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::new)
    }
}
