//! Short error messages, with secrets redacted, for objects that cannot be applied.

use std::fmt;

use anyhow::Result;
use kubestead_kubeapi::{Refused, refusal};
use serde_json::Value;

use crate::effect::LosesClaims;
use crate::{Effect, Id, Object};

const LISTED: usize = 5;
/// The length above which a message loses its middle. The API quotes the whole value that it refuses, and gives the
/// reason at the end.
const MAX_REASON: usize = 600;

/// The error for an edit that the API refuses, although it would accept the edited object as a new one.
#[derive(Debug)]
pub(crate) struct Immutable {
    id: Id,
    fields: Vec<String>,
}

impl Immutable {
    pub fn new(id: &Id, error: &anyhow::Error) -> Self {
        let mut fields = Vec::new();
        for cause in error.downcast_ref::<Refused>().into_iter().flat_map(|refused| &refused.causes) {
            // The reason follows the refused value. For a pod, the message continues with a diff from its second line.
            let first_line = cause.message.lines().next().unwrap_or_default();
            let reason = first_line.rsplit(": ").next().unwrap_or_default();
            fields.push(format!("{} ({reason})", cause.field));
        }
        fields.dedup();
        Self { id: id.clone(), fields }
    }
}

impl fmt::Display for Immutable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Id { kind, namespace, name, .. } = &self.id;
        write!(f, "this cannot change while the object exists: {}. Undo that edit, or ", self.fields.join(", "))?;
        if self.id.holds_data(&Value::Null) {
            return f.write_str("add an object of another name and move the data to it");
        }
        write!(f, "run `kubectl delete {} {name}", kind.to_lowercase())?;
        if !namespace.is_empty() {
            write!(f, " -n {namespace}")?;
        }
        // With `--cascade=orphan` the pods keep running, and the claims stay whatever the retention policy says.
        if self.id.is_stateful_set() {
            f.write_str(" --cascade=orphan")?;
        }
        f.write_str("` and apply again")
    }
}

impl std::error::Error for Immutable {}

/// Why some objects could not be applied or compared.
#[derive(Debug)]
pub struct Faults {
    lines: Vec<String>,
    /// Whether all the faults may be transient, as when a webhook or another add-on's kind is not there yet.
    pub may_pass: bool,
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines[..self.lines.len().min(LISTED)].join("; "))?;
        if self.lines.len() > LISTED {
            write!(f, "; and {} more", self.lines.len() - LISTED)?;
        }
        Ok(())
    }
}

impl std::error::Error for Faults {}

/// Leaves out the middle of a long message.
pub(crate) fn shorten(message: &str) -> String {
    if message.len() <= MAX_REASON {
        return message.into();
    }
    let head = &message[..message.floor_char_boundary(MAX_REASON / 2)];
    let tail = &message[message.floor_char_boundary(message.len() - MAX_REASON / 2)..];
    format!("{head} ... {tail}")
}

fn describe(object: &Object, error: &anyhow::Error) -> String {
    let reason = error.root_cause().to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let cure = if refusal(error) == Some(409) { " (it was there before; `adopt: true` takes it over)" } else { "" };
    // Secrets are redacted before the message is shortened, since half of a secret would not be recognised.
    format!("{}: {}{cure}", object.id, shorten(&object.scrub(&reason)))
}

fn is_lasting(error: &anyhow::Error) -> bool {
    error.is::<Immutable>()
        || error.is::<LosesClaims>()
        || matches!(refusal(error), Some(400 | 409 | 422))
        // The API answers an unknown field with status 500. Only this text distinguishes that from an internal error.
        || error.root_cause().to_string().contains("failed to create typed patch")
}

/// Returns the combined effect of the objects that succeeded, and the faults of the rest.
pub(crate) fn gather<'a>(outcomes: impl IntoIterator<Item = (&'a Object, Result<Effect>)>) -> (Effect, Option<Faults>) {
    let mut effect = Effect::default();
    let mut faults = Faults { lines: Vec::new(), may_pass: true };
    for (object, outcome) in outcomes {
        match outcome {
            Ok(own) => effect.add(own),
            Err(error) => {
                faults.lines.push(describe(object, &error));
                faults.may_pass &= !is_lasting(&error);
            }
        }
    }
    (effect, Some(faults).filter(|faults| !faults.lines.is_empty()))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::testing::{claim, deployment, stateful_set};

    fn fault(object: &Object, error: anyhow::Error) -> Faults {
        gather([(object, Err(error))]).1.unwrap()
    }

    #[test]
    fn the_cure_for_an_immutable_field_loses_no_data() {
        for (object, cure) in [
            (deployment("web", "a"), "run `kubectl delete deployment web -n shop` and apply again"),
            (stateful_set("db"), "run `kubectl delete statefulset db -n shop --cascade=orphan` and apply again"),
            (claim("stock", "a"), "add an object of another name and move the data to it"),
        ] {
            let fault = fault(&object, Immutable { id: object.id.clone(), fields: vec!["spec".into()] }.into());
            assert!(fault.to_string().ends_with(cure) && !fault.may_pass, "{fault}");
        }
    }

    #[test]
    fn a_long_refusal_keeps_its_field_and_its_reason() {
        let said = anyhow!("spec.template: Invalid value: {}: it is wrong", "é".repeat(3000));
        let line = fault(&deployment("web", "a"), said).to_string();
        assert!(line.len() < 700 && line.contains("spec.template") && line.ends_with("it is wrong"), "{line}");
    }
}
