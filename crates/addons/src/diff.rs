//! Finding what differs between two states of an object, and keeping secret values out of all output.

use std::collections::BTreeMap;

use kubestead_plan::{Change, Setting, Values, changes_between};
use serde_json::Value;

use crate::{Id, Object};

const THE_SERVERS_OWN: [&str; 4] =
    ["status", "metadata.managedFields", "metadata.resourceVersion", "metadata.generation"];
const MAX_SHOWN: usize = 100;
/// The length of the shortest secret that is redacted. Redacting shorter ones would also hide ordinary words.
const MIN_SCRUBBED: usize = 4;

fn flatten(path: &str, value: &Value, out: &mut BTreeMap<String, String>) {
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    match value {
        _ if THE_SERVERS_OWN.contains(&path) => {}
        Value::Object(map) if !map.is_empty() => {
            for (key, value) in map {
                flatten(&below(key), value, out);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                flatten(&below(&index.to_string()), item, out);
            }
        }
        other => {
            out.insert(path.into(), other.to_string());
        }
    }
}

/// Cuts a long value down to an excerpt that starts a little before `from`, where the old and new values first differ.
fn excerpt(text: &str, from: usize) -> String {
    let start = text.floor_char_boundary(if text.len() > MAX_SHOWN { from.saturating_sub(MAX_SHOWN / 4) } else { 0 });
    let end = text.floor_char_boundary(start + MAX_SHOWN);
    format!("{}{}{}", if start > 0 { "..." } else { "" }, &text[start..end], if end < text.len() { "..." } else { "" })
}

pub(crate) fn changes(id: &Id, old: &Value, new: &Value, hidden: bool) -> Vec<Change> {
    let [old, new] = [old, new].map(|state| {
        let mut fields = BTreeMap::new();
        flatten("", state, &mut fields);
        let setting = |field| Setting::Object { title: id.to_string(), field: Some(field) };
        fields.into_iter().map(|(field, value)| (setting(field), value)).collect::<Values>()
    });
    let show = |change: Change| {
        let alike = change
            .old
            .iter()
            .flat_map(|old| old.bytes())
            .zip(change.new.iter().flat_map(|new| new.bytes()))
            .take_while(|(old, new)| old == new)
            .count();
        let value = |value: Option<String>, word: &str| {
            value.map(|text| if hidden { word.into() } else { excerpt(&text, alike) })
        };
        Change::live(change.setting, value(change.old, "a secret"), value(change.new, "a new secret"))
    };
    changes_between(&old, &new).into_iter().map(show).collect()
}

/// Returns every string and number in a value as text, and also each line of each string.
pub(crate) fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) => map.values().flat_map(texts).collect(),
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::String(text) => text.lines().map(|line| line.trim().to_owned()).chain([text.clone()]).collect(),
        Value::Number(number) => vec![number.to_string()],
        _ => Vec::new(),
    }
}

/// Replaces the secrets in an error message with `<secret>`, since the API and Helm quote the values that they refuse.
pub(crate) fn scrub(message: &str, mut secrets: Vec<String>) -> String {
    // A secret may also appear escaped as Go quotes it, or joined into one line.
    let forms = |secret: &String| {
        [
            Value::from(secret.as_str()).to_string().trim_matches('"').to_owned(),
            secret.split_whitespace().collect::<Vec<_>>().join(" "),
        ]
    };
    secrets.extend(secrets.iter().flat_map(forms).collect::<Vec<_>>());
    secrets.retain(|secret| secret.len() >= MIN_SCRUBBED);
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets.iter().fold(message.to_owned(), |message, secret| message.replace(secret, "<secret>"))
}

impl Object {
    pub(crate) fn scrub(&self, message: &str) -> String {
        let content = self
            .body
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| self.hidden && !["apiVersion", "kind", "metadata"].contains(&key.as_str()));
        scrub(message, content.flat_map(|(_, value)| texts(value)).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_found_however_it_is_quoted() {
        let said = r#"invalid value "pa\"ss  word", or pa"ss word, in line two"#;
        assert_eq!(
            super::scrub(said, vec!["pa\"ss  word".into(), "in".into()]),
            r#"invalid value "<secret>", or <secret>, in line two"#
        );
    }
}
