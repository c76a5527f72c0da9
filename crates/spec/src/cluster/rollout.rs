//! How a change reaches running nodes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Diagnostic, Interval};

blocks! {
    /// How a change reaches running nodes.
    #[serde(default)]
    pub struct Rollout {
        pub max_unavailable: Unavailable,
        /// A node whose pods have not left after this long takes pods again, and the run stops.
        pub drain_timeout: Interval,
        /// A node that is not healthy this long after a change returns to its previous configuration.
        pub health_timeout: Interval,
        pub strategy: Strategy,
    }

    /// For this pool, in place of the cluster's.
    #[derive(Default)]
    #[serde(default)]
    pub struct PoolRollout {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_unavailable: Option<Unavailable>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub drain_timeout: Option<Interval>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub health_timeout: Option<Interval>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub strategy: Option<Strategy>,
    }

    /// How workers take a change. The control plane always changes in place.
    #[derive(Copy, Eq)]
    pub enum Strategy {
        InPlace,
        /// On new machines, which serve before the old ones drain.
        Replace,
    }
}

/// How many of a pool's nodes change at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unavailable {
    Nodes(u32),
    Percent(u8),
}

impl Unavailable {
    /// Returns how many nodes of a pool of this size may change at once. A percentage is rounded down, but never to
    /// zero.
    pub fn of(self, size: usize) -> usize {
        match self {
            Self::Nodes(count) => count as usize,
            Self::Percent(share) => (size * usize::from(share) / 100).max(1),
        }
    }
}

impl FromStr for Unavailable {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let parsed = match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| (1..=100).contains(share)).map(Self::Percent),
            None => text.parse().ok().filter(|count| *count > 0).map(Self::Nodes),
        };
        let cure = "write a number from 1, or a share from 1% to 100%";
        parsed.ok_or_else(|| Diagnostic::new(format!("no rollout can take {text:?} nodes at once"), cure))
    }
}

impl Serialize for Unavailable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Nodes(count) => serializer.serialize_u32(*count),
            Self::Percent(share) => serializer.collect_str(&format_args!("{share}%")),
        }
    }
}

impl<'de> Deserialize<'de> for Unavailable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl serde::de::Visitor<'_> for Visitor {
            type Value = Unavailable;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number or a percentage")
            }

            fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Unavailable, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: serde::de::Error>(self, count: u64) -> Result<Unavailable, E> {
                self.visit_str(&count.to_string())
            }

            fn visit_i64<E: serde::de::Error>(self, count: i64) -> Result<Unavailable, E> {
                self.visit_str(&count.to_string())
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

impl schemars::JsonSchema for Unavailable {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Unavailable".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "description": "How many of a pool's nodes change at once: a number, or a percentage that is rounded down.",
            "type": ["integer", "string"], "minimum": 1, "pattern": "^[0-9]+%?$",
        })
    }
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            max_unavailable: Unavailable::Nodes(1),
            drain_timeout: Interval::minutes(5),
            health_timeout: Interval::minutes(2),
            strategy: Strategy::InPlace,
        }
    }
}
