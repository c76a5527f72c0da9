//! Conditions, and the part of a status that most kinds have in common.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: ConditionStatus,
    pub reason: String,
    pub message: Option<String>,
    pub observed_generation: u64,
    pub last_transition_time: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
    #[default]
    #[serde(other)]
    Other,
}

impl Condition {
    /// Returns the condition of one type, such as `Ready`.
    pub fn find<'a>(conditions: &'a [Self], kind: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    /// Returns the message, which may be empty.
    pub fn message(&self) -> &str {
        self.message.as_deref().unwrap_or_default()
    }
}

/// The status fields that most kinds have by convention, custom ones included.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CommonStatus {
    /// The generation that the controller has acted on. Some custom kinds keep text here, which reads as `None`.
    #[serde(deserialize_with = "if_number")]
    pub observed_generation: Option<u64>,
    pub conditions: Vec<Condition>,
}

fn if_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    Value::deserialize(deserializer).map(|value| value.as_u64())
}
