//! Reads the output of `nft list table`. Its JSON would be easier to parse, but has no text by which to show a rule.

use std::collections::BTreeMap;

use super::rules::{Action, Chain, Condition, Field, Hook, Program, Rule, Table, words};

fn verdict(words: &[&str]) -> Option<Action> {
    match words {
        ["accept", ..] => Some(Action::Accept),
        ["drop" | "reject", ..] => Some(Action::Drop),
        ["return", ..] => Some(Action::Return),
        ["jump", chain, ..] if !chain.starts_with('{') => Some(Action::Jump((*chain).to_owned())),
        ["goto", chain, ..] if !chain.starts_with('{') => Some(Action::Goto((*chain).to_owned())),
        _ => None,
    }
}

/// Returns the action of a rule whose remaining words the model does not understand.
fn possible_verdict(words: &[&str]) -> Option<Action> {
    // Each of these decides in a way that the text does not show, and so may accept.
    let may_accept = words.iter().any(|word| ["vmap", "queue", "xt", "{"].contains(word));
    if may_accept { Some(Action::Accept) } else { (0..words.len()).find_map(|start| verdict(&words[start..])) }
}

/// Parses one line of a chain. A verdict map gives one rule for each of its entries.
fn rules(text: &str) -> Vec<Rule> {
    let words = words(text);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let rule = |conditions: Vec<Condition>, action: Action| Rule { text: text.into(), conditions, action };
    let mut conditions = Vec::new();
    let mut rest = words.as_slice();
    loop {
        if let Some(action) = verdict(rest) {
            return vec![rule(conditions, action)];
        }
        let (field, operands) = match rest {
            // These are about packets that the model has none of.
            ["ip6" | "icmp" | "icmpv6" | "igmp" | "sctp", _, operand, ..] if *operand != "." => return Vec::new(),
            ["counter", "packets", _, "bytes", _, tail @ ..]
            | ["counter" | "log", tail @ ..]
            | ["prefix" | "level", _, tail @ ..] => {
                rest = tail;
                continue;
            }
            [protocol @ ("tcp" | "udp"), "dport", tail @ ..] => {
                conditions.push(Condition::new(Field::Protocol, protocol, false));
                (Field::Port, tail)
            }
            ["th", "dport", tail @ ..] => (Field::Port, tail),
            ["ip", "saddr", tail @ ..] => (Field::Source, tail),
            ["ip", "daddr", tail @ ..] => (Field::Destination, tail),
            ["ip", "protocol", tail @ ..] | ["meta", "l4proto", tail @ ..] => (Field::Protocol, tail),
            ["meta", "nfproto" | "protocol", tail @ ..] => (Field::Family, tail),
            ["ct", "state", tail @ ..] => (Field::State, tail),
            ["iif" | "iifname" | "oif" | "oifname", tail @ ..] => (Field::Link, tail),
            _ => break,
        };
        let is_value = |word: &str| word.starts_with(|first: char| first.is_alphanumeric() || "{@".contains(first));
        match operands {
            ["vmap", map, ..] if map.starts_with('{') => {
                let entry = |entry: &str| {
                    let (key, decided) = entry.split_once(" : ")?;
                    let action = verdict(&decided.split_whitespace().collect::<Vec<_>>())?;
                    let mut conditions = conditions.clone();
                    conditions.push(Condition::new(field, key, false));
                    Some(rule(conditions, action))
                };
                return map.trim_matches(['{', '}']).split(',').filter_map(entry).collect();
            }
            ["!=", value, tail @ ..] if is_value(value) => {
                conditions.push(Condition::new(field, value, true));
                rest = tail;
            }
            [value, tail @ ..] if *value != "vmap" && is_value(value) => {
                conditions.push(Condition::new(field, value, false));
                rest = tail;
            }
            _ => break,
        }
    }
    conditions.push(Condition::unknown());
    possible_verdict(rest).map(|action| rule(conditions, action)).into_iter().collect()
}

fn add_line(chain: &mut Chain, line: &str) {
    match line.split_whitespace().collect::<Vec<_>>().as_slice() {
        ["type", _, "hook", hook, ..] => {
            chain.hook = match *hook {
                "input" => Some(Hook::Input),
                "forward" => Some(Hook::Forward),
                _ => None,
            };
            chain.dropping_policy = line.contains("policy drop;").then(|| "policy drop".to_owned());
        }
        _ => chain.rules.extend(rules(line)),
    }
}

/// Parses lines that have no indentation.
pub(super) fn parse(lines: &[String]) -> Vec<Table> {
    let mut tables: Vec<Table> = Vec::new();
    let mut is_dormant = false;
    let mut chain: Option<&str> = None;
    let mut depth = 0usize;
    for line in lines {
        // A comment may follow the brace that opens a table.
        let code = line.split(" # ").next().unwrap_or(line);
        match (depth, code.split_whitespace().collect::<Vec<_>>().as_slice()) {
            (0, ["table", family, name, ..]) => {
                let name = format!("{family} {name}");
                tables.push(Table { program: Program::Nftables, name, chains: BTreeMap::new() });
                is_dormant = false;
            }
            (1, ["flags", ..]) => is_dormant = line.contains("dormant"),
            (1, ["chain", name, ..]) if !is_dormant => chain = Some(*name),
            (1, _) => chain = None,
            (2, _) => {
                if let Some((table, name)) = tables.last_mut().zip(chain) {
                    add_line(table.chains.entry(name.to_owned()).or_default(), line);
                }
            }
            _ => {}
        }
        if code.ends_with('{') {
            depth += 1;
        } else if code == "}" {
            depth = depth.saturating_sub(1);
        }
    }
    tables
}
