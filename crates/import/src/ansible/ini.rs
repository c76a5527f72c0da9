//! The INI form of an inventory.

use std::collections::BTreeSet;
use std::ops::Range;

use kubestead_spec::yaml::{self, Kind, Node};
use kubestead_spec::{Diagnostic, Problem};

use super::Inventory;
use crate::source::scalar;

pub fn read(text: &str, inventory: &mut Inventory) -> Result<(), Problem> {
    let mut group = "ungrouped";
    let mut section = "hosts";
    let mut end = 0;
    let mut declared = BTreeSet::from(["all", "ungrouped"]);
    let mut used = Vec::new();
    for line in text.split_inclusive('\n') {
        let span = end..end + line.len();
        let line = line.trim();
        end = span.end;
        let wrong = |cause: &str, cure: &str| Diagnostic::new(cause, cure).at(span.clone());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let bare = line.split('#').next().unwrap_or_default().trim_end();
        let is_name = |name: &str| !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || ":]=".contains(c));
        if let Some(title) = bare.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            (group, section) = title.split_once(':').unwrap_or((title, "hosts"));
            if !is_name(group) || !["hosts", "vars", "children"].contains(&section) {
                return Err(wrong(
                    "this is not a section",
                    "write [group], [group:vars] or [group:children], with no spaces",
                ));
            } else if section == "vars" {
                used.push((group, span));
            } else {
                declared.insert(group);
            }
            inventory.group(group);
        } else if section == "vars" {
            let (key, own) =
                line.split_once('=').ok_or_else(|| wrong("this is not a variable", "write it as key=value"))?;
            inventory.set(group, key.trim(), value(own.trim(), &span));
        } else if section == "children" {
            if !is_name(bare) {
                return Err(wrong("this is not the name of a group", "write one on each line"));
            }
            inventory.add_child(group, bare, &span)?;
            used.push((bare, span));
        } else {
            let words = words(line).ok_or_else(|| wrong("a quote on this line is not closed", "close it"))?;
            let Some((pattern, rest)) = words.split_first() else { continue };
            let own = rest.iter().map(|word| word.split_once('=').map(|(key, own)| (key, value(own, &span))));
            let cure = "write key=value with no spaces, or put the value in quotes; a comment starts with #";
            let own = own
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| wrong("a word after the host is not a variable", cure))?;
            inventory.add_hosts(group, pattern, &span, &own)?;
        }
    }
    match used.into_iter().find(|(name, _)| !declared.contains(name)) {
        Some((_, span)) => {
            Err(Diagnostic::new("this group has no section of hosts or children", "correct its name, or add one")
                .at(span))
        }
        None => Ok(()),
    }
}

/// Splits a line into words as Python's `shlex` does. Unlike in a shell, a `#` within a word also starts a comment.
/// Returns `None` if a quote is not closed or the line ends in a backslash.
fn words(line: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        let kept = match (quote, c) {
            (None, '#') => break,
            (None, ' ' | '\t') => {
                words.extend(word.take());
                continue;
            }
            (None, '"' | '\'') => quote.replace(c),
            (Some(open), _) if open == c => quote.take().and(None),
            (None, '\\') => Some(chars.next()?),
            (Some('"'), '\\') => chars.next_if(|next| matches!(next, '"' | '\\')).or(Some(c)),
            _ => Some(c),
        };
        word.get_or_insert_default().extend(kept);
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

/// Parses a variable's value if it is a Python literal, which the YAML parser reads in the same way. Any other value is
/// kept as text.
fn value(text: &str, span: &Range<usize>) -> Node {
    let is_whole = |node: &Node| node.text().is_some() || text.starts_with(['[', '{']);
    match yaml::parse(text).ok().filter(|node| is_whole(node) && is_literal(node)) {
        Some(node) if node.plain() == Some("None") => scalar("null", true, span.clone()),
        Some(node) => node,
        None => scalar(text, false, span.clone()),
    }
}

fn is_literal(node: &Node) -> bool {
    match &node.kind {
        Kind::Scalar { text, plain } => {
            !plain || ["True", "False", "None"].contains(&&**text) || text.parse::<f64>().is_ok()
        }
        Kind::List(items) => items.iter().all(is_literal),
        Kind::Map(entries) => entries.iter().all(|(key, value)| is_literal(key) && is_literal(value)),
    }
}
