//! Labels and taints, by Kubernetes' rules.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Diagnostic;
use crate::types::{as_text, is_dns_name};

pub type Labels = BTreeMap<LabelKey, LabelValue>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LabelKey(pub(super) String);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LabelValue(pub(super) String);

as_text!(LabelKey, { "type": "string" });
// An editor reads an unquoted value as a number, a boolean or null; we keep it as typed.
as_text!(LabelValue, { "type": ["string", "number", "boolean", "null"], "maxLength": 63 });

const RULE: &str = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at both ends";

fn is_word(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

impl FromStr for LabelKey {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if text.split_once('/').map_or(is_word(text), |(prefix, name)| is_dns_name(prefix) && is_word(name)) {
            return Ok(Self(text.to_owned()));
        }
        let cure = format!("use {RULE}, optionally after a prefix such as `example.com/`");
        Err(Diagnostic::new(format!("{text:?} is not a valid key for a label or taint"), cure))
    }
}

impl FromStr for LabelValue {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if text.is_empty() || is_word(text) {
            return Ok(Self(text.to_owned()));
        }
        Err(Diagnostic::new(format!("{text:?} is not a valid value for a label or taint"), format!("use {RULE}")))
    }
}

impl fmt::Display for LabelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for LabelValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Keeps pods off a node unless they tolerate it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: LabelKey,
    #[serde(default)]
    pub value: LabelValue,
    pub effect: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}
