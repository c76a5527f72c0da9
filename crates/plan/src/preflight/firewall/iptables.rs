//! Reads the output of `iptables -S`.

use std::collections::BTreeMap;

use super::rules::{Action, Chain, Condition, Field, Hook, Program, Rule, Table, words};

/// The modules that match nothing by themselves, and whose common options the model knows.
const PLAIN_MODULES: [&str; 6] = ["tcp", "udp", "multiport", "state", "conntrack", "comment"];

fn action(target: &str) -> Action {
    match target {
        // A program that takes the packet from a queue may accept it.
        "ACCEPT" | "NFQUEUE" | "QUEUE" => Action::Accept,
        "DROP" | "REJECT" => Action::Drop,
        "RETURN" => Action::Return,
        chain => Action::Jump(chain.into()),
    }
}

/// Parses the options of a rule. Returns `None` for a rule that has no target.
fn rule(text: &str, options: &[&str]) -> Option<Rule> {
    let mut conditions = Vec::new();
    let mut options = options.iter().copied();
    let action = loop {
        let mut option = options.next()?;
        let is_negated = option == "!";
        if is_negated {
            option = options.next()?;
        }
        let field = match option {
            "-j" => break action(options.next()?),
            "-g" => break Action::Goto(options.next()?.into()),
            "-s" => Field::Source,
            "-d" => Field::Destination,
            "-p" => Field::Protocol,
            "-i" | "-o" => Field::Link,
            "--dport" | "--dports" => Field::Port,
            "--state" | "--ctstate" => Field::State,
            "-m" | "--comment" => {
                let value = options.next()?;
                if option == "-m" && !PLAIN_MODULES.contains(&value) {
                    conditions.push(Condition::unknown());
                }
                continue;
            }
            _ => {
                conditions.push(Condition::unknown());
                continue;
            }
        };
        conditions.push(Condition::new(field, options.next()?, is_negated));
    };
    Some(Rule { text: text.into(), conditions, action })
}

pub(super) fn parse(lines: &[String]) -> Table {
    let mut chains = BTreeMap::<String, Chain>::new();
    for line in lines {
        let words = words(line);
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let [command, name, rest @ ..] = words.as_slice() else { continue };
        let chain = chains.entry((*name).to_owned()).or_default();
        chain.hook = match *name {
            "INPUT" => Some(Hook::Input),
            "FORWARD" => Some(Hook::Forward),
            _ => None,
        };
        match (*command, rest) {
            ("-P", ["DROP"]) => chain.dropping_policy = Some(line.clone()),
            ("-A", options) => chain.rules.extend(rule(line, options)),
            _ => {}
        }
    }
    Table { program: Program::Iptables, name: "filter".into(), chains }
}
