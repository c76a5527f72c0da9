use std::fmt;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use crate::{Diagnostic, Text, yaml};

/// The value of a flag, or the values of a flag that is given several times. There is always at least one.
///
/// One value is stored as text, and several as a list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FlagValue(Vec<String>);

impl FlagValue {
    /// Returns None for an empty list.
    pub fn from_values(values: Vec<String>) -> Option<Self> {
        if values.is_empty() { None } else { Some(Self(values)) }
    }

    pub fn values(&self) -> &[String] {
        &self.0
    }

    pub fn first(&self) -> &str {
        &self.0[0]
    }

    /// Returns the last value, which is the one that a program uses if it takes only one.
    pub fn last(&self) -> &str {
        &self.0[self.0.len() - 1]
    }

    pub fn is_list(&self) -> bool {
        self.0.len() > 1
    }

    /// Joins the values with commas, which means the same to a flag that takes comma-separated items.
    pub fn joined(&self) -> String {
        self.0.join(",")
    }

    pub fn push(&mut self, value: String) {
        self.0.push(value);
    }
}

impl From<String> for FlagValue {
    fn from(value: String) -> Self {
        Self(vec![value])
    }
}

impl From<&str> for FlagValue {
    fn from(value: &str) -> Self {
        value.to_owned().into()
    }
}

impl Serialize for FlagValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.values() {
            [only] => only.serialize(serializer),
            several => several.serialize(serializer),
        }
    }
}

struct FlagVisitor;

impl<'de> Visitor<'de> for FlagVisitor {
    type Value = FlagValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, or a list of texts")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<FlagValue, D::Error> {
        deserializer.deserialize_any(self)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<FlagValue, E> {
        let text: Text = text.parse().map_err(E::custom)?;
        Ok(text.to_string().into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<FlagValue, A::Error> {
        let mut values = Vec::new();
        while let Some(text) = items.next_element::<Text>()? {
            values.push(text.to_string());
        }
        let empty = Diagnostic::new("this flag has an empty list of values", "give it a value, or remove the flag");
        FlagValue::from_values(values).ok_or_else(|| de::Error::custom(empty))
    }
}

impl<'de> Deserialize<'de> for FlagValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(yaml::TEXT_OR_LIST, FlagVisitor)
    }
}

impl schemars::JsonSchema for FlagValue {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "FlagValue".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "type": ["string", "number", "boolean", "array"],
            "items": {"type": ["string", "number", "boolean"]},
            "minItems": 1,
        })
    }
}
