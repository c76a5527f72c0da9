//! Labels, their selectors, and the forms of names.

use serde_json::Value;

use super::project::{Outcome, invalid, valid};

/// Returns whether a word is at most `longest` long and alphanumeric. The characters in `inner` are also allowed,
/// except at the ends.
pub fn is_word(word: &str, longest: usize, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    word.len() <= longest
        && word.starts_with(plain)
        && word.ends_with(plain)
        && word.chars().all(|c| plain(c) || inner.contains(c))
}

pub fn is_hostname(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|part| is_word(part, 63, "-"))
}

fn is_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_hostname) && is_word(name, 63, "-_.")
}

fn is_value(value: &str) -> bool {
    value.is_empty() || is_word(value, 63, "-_.")
}

pub fn check(labels: &Value) -> Outcome<()> {
    labels.as_object().ok_or_else(|| invalid("the labels are not an object"))?.iter().try_for_each(|(key, value)| {
        let fits = is_key(key) && !key.starts_with("hetzner.cloud/") && value.as_str().is_some_and(is_value);
        valid(fits, &format!("the label {key}={value} is not allowed"))
    })
}

struct Term<'a> {
    key: &'a str,
    /// The values that match, or `None` if any value does.
    values: Option<Vec<&'a str>>,
    negated: bool,
}

pub struct Selector<'a>(Vec<Term<'a>>);

fn term(words: &str) -> Option<Term<'_>> {
    let words = words.trim();
    let (key, values, negated) = if let Some((head, list)) = words.split_once('(') {
        let (key, operator) = head.trim().split_once(' ')?;
        let negated = ["in", "notin"].iter().position(|known| *known == operator.trim())? == 1;
        (key, Some(list.strip_suffix(')')?.split(',').map(str::trim).collect()), negated)
    } else if let Some((key, value)) = ["!=", "==", "="].iter().find_map(|operator| words.split_once(operator)) {
        (key.trim(), Some(vec![value.trim()]), words.contains("!="))
    } else {
        (words.strip_prefix('!').unwrap_or(words), None, words.starts_with('!'))
    };
    (is_key(key) && values.iter().flatten().all(|value| is_value(value))).then_some(Term { key, values, negated })
}

impl<'a> Selector<'a> {
    pub fn parse(selector: &'a str) -> Outcome<Self> {
        let mut in_list = false;
        let terms = selector.split(|c| {
            in_list = c == '(' || (in_list && c != ')');
            c == ',' && !in_list
        });
        let terms: Option<_> = terms.map(term).collect();
        terms.map(Self).ok_or_else(|| invalid(format!("the label selector {selector:?} is malformed")))
    }

    pub fn matches(&self, resource: &Value) -> bool {
        self.0.iter().all(|Term { key, values, negated }| {
            let value = resource["labels"][key].as_str();
            value.is_some_and(|value| values.as_ref().is_none_or(|values| values.contains(&value))) != *negated
        })
    }
}

/// Returns whether an entry covers a server. The entry is a load balancer's target or part of a firewall's
/// `applied_to`.
pub fn covers(entry: &Value, server: &Value) -> bool {
    match entry["label_selector"]["selector"].as_str() {
        Some(selector) => Selector::parse(selector).is_ok_and(|selector| selector.matches(server)),
        None => entry["server"]["id"] == server["id"],
    }
}

pub fn is_same_entry(one: &Value, other: &Value) -> bool {
    ["server", "label_selector"].iter().all(|key| one[key] == other[key])
}

/// Returns a load balancer's target or an entry of a firewall's `applied_to`, with only the fields of its type.
pub fn entry(given: &Value) -> Outcome {
    let kind = given["type"].as_str().unwrap_or_default();
    match kind {
        "server" => valid(given["server"]["id"].is_u64(), "the server is missing")?,
        "label_selector" => drop(Selector::parse(given[kind]["selector"].as_str().unwrap_or_default())?),
        _ => return Err(invalid("the type is neither server nor label_selector")),
    }
    Ok(serde_json::json!({"type": kind, kind: given[kind]}))
}
