//! Expands an inventory's host patterns, which may have ranges such as `node[01:03]`, and a port.

use std::net::Ipv6Addr;

use kubestead_spec::Diagnostic;
use kubestead_spec::cluster::MAX_NODES;

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const MAX_LENGTH: usize = 300;

pub fn too_many() -> Diagnostic {
    Diagnostic::new(format!("there are more hosts than the limit of {MAX_NODES}"), "check the ranges")
}

pub fn expand(pattern: &str) -> Result<(Vec<String>, Option<&str>), Diagnostic> {
    let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    let (host, port) = match pattern.rsplit_once(':') {
        Some((host, port)) if !is_ipv6(pattern) && port.parse::<u32>().is_ok() => (host, Some(port)),
        _ => (pattern, None),
    };
    if let Some(address) = Some(host.trim_matches(['[', ']'])).filter(|address| is_ipv6(address)) {
        return Ok((vec![address.into()], port));
    }
    // Text that is no host name is refused, because the import's notes name hosts, and a variable that was put in the
    // wrong section may hold a password.
    let not_a_host = || {
        Diagnostic::new(
            "this is not the name of a host",
            "write it as node1, node1:2222 or node[1:3]; a group's variables go under `vars`",
        )
    };
    if host.is_empty() || host.len() > MAX_LENGTH {
        return Err(not_a_host());
    }
    let mut names = vec![String::new()];
    let mut rest = host;
    while let Some((head, (bounds, tail))) =
        rest.split_once('[').and_then(|(head, rest)| Some((head, rest.split_once(']')?)))
    {
        let cure = "write it as [1:3], [01:10], [a:f] or [1:9:2], from low to high";
        let items = range(bounds).ok_or_else(|| Diagnostic::new("this is not a range of hosts", cure))?;
        if names.len() * items.len() > MAX_NODES {
            return Err(too_many());
        }
        names = names.iter().flat_map(|name| items.iter().map(move |item| format!("{name}{head}{item}"))).collect();
        rest = tail;
    }
    for name in &mut names {
        name.push_str(rest);
    }
    let is_plain = |name: &String| name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    if names.iter().all(is_plain) { Ok((names, port)) } else { Err(not_a_host()) }
}

fn range(bounds: &str) -> Option<Vec<String>> {
    let (first, last, step) = match bounds.split(':').collect::<Vec<_>>()[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.parse().ok().filter(|step| *step > 0)?),
        _ => return None,
    };
    let letter = |bound: &str| if bound.len() == 1 { LETTERS.find(bound) } else { None };
    let items: Vec<_> = if let (Some(first), Some(last)) = (letter(first), letter(last)) {
        LETTERS.get(first..=last)?.chars().step_by(step).map(String::from).collect()
    } else {
        let width = if first.len() > 1 && first.starts_with('0') { first.len() } else { 0 };
        let numbers = if first.is_empty() { 0 } else { first.parse().ok()? }..=last.parse::<u64>().ok()?;
        if width != 0 && width != last.len() {
            return None;
        }
        numbers.step_by(step).take(MAX_NODES + 1).map(|number| format!("{number:0width$}")).collect()
    };
    if items.is_empty() { None } else { Some(items) }
}
