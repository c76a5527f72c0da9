//! Converts Route 53 record sets to record values, and builds the changes that edit one DNS name.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use kubestead_spec::cloud_state::RecordValue;

use super::xml::Element;
use crate::txt::{quote, unquote};

const VALUES: &str = "ResourceRecords/ResourceRecord";

/// Returns a DNS name in lower case, without escapes or a trailing dot.
pub fn plain(name: &str) -> String {
    unquote(name).trim_end_matches('.').to_lowercase()
}

fn is_simple(set: &Element) -> bool {
    set.get("SetIdentifier").is_empty() && set.get("TrafficPolicyInstanceId").is_empty()
}

fn value(kind: &str, text: &str) -> RecordValue {
    match (kind, text.parse()) {
        ("A", Ok(address)) => RecordValue::A(address),
        ("CNAME", _) => RecordValue::Cname(plain(text)),
        ("TXT", _) => RecordValue::Txt(unquote(text)),
        _ => RecordValue::Other(kind.into()),
    }
}

pub fn values(set: &Element) -> Vec<RecordValue> {
    match (set.get("Type"), set.all("AliasTarget").first()) {
        ("A", Some(alias)) if is_simple(set) => {
            vec![RecordValue::Alias(plain(alias.get("DNSName")), alias.get("HostedZoneId").into())]
        }
        (kind, None) if is_simple(set) => set.all(VALUES).iter().map(|entry| value(kind, entry.get("Value"))).collect(),
        (kind, _) => vec![RecordValue::Other(kind.into())],
    }
}

/// Returns a value's record type, and the XML element that represents the value in a record set.
fn written(value: &RecordValue) -> Result<(&'static str, Element)> {
    let entry = |text: String| Element::branch("ResourceRecord", [Element::leaf("Value", text)]);
    Ok(match value {
        RecordValue::A(address) => ("A", entry(address.to_string())),
        RecordValue::Cname(name) => ("CNAME", entry(format!("{name}."))),
        RecordValue::Txt(text) => ("TXT", entry(quote(text))),
        RecordValue::Alias(name, zone) => {
            let fields =
                [("HostedZoneId", &**zone), ("DNSName", &format!("{name}.")), ("EvaluateTargetHealth", "false")];
            ("A", Element::branch("AliasTarget", fields.map(|(field, text)| Element::leaf(field, text))))
        }
        RecordValue::Other(kind) => bail!("Kubestead does not write records such as {kind}"),
    })
}

/// Returns the changes that remove and add values at one name. Each record set that changes is deleted exactly as it
/// was read, and created again. Route 53 refuses both changes if the set has changed since it was read.
pub fn changes(
    name: &str,
    sets: &[&Element],
    remove: &[&RecordValue],
    add: &[&RecordValue],
    ttl: u32,
) -> Result<Vec<Element>> {
    let change = |action: &str, set: Element| Element::branch("Change", [Element::leaf("Action", action), set]);
    let kinds = remove.iter().chain(add).map(|value| Ok(written(value)?.0)).collect::<Result<BTreeSet<_>>>()?;
    let mut deletions = Vec::new();
    let mut creations = Vec::new();
    for kind in kinds {
        let old = sets.iter().copied().find(|set| set.get("Type") == kind && is_simple(set));
        let had = old.map(values).unwrap_or_default();
        let entries = old.into_iter().flat_map(|set| [set.all(VALUES), set.all("AliasTarget")].concat());
        let kept = entries.zip(&had).filter(|(_, value)| !remove.contains(value) || add.contains(value));
        let mut entries: Vec<Element> = kept.map(|(entry, _)| entry.clone()).collect();
        let unchanged = entries.len();
        for value in add.iter().filter(|value| !had.contains(value)) {
            entries.extend(Some(written(value)?).filter(|(own, _)| *own == kind).map(|(_, entry)| entry));
        }
        if unchanged == had.len() && unchanged == entries.len() {
            continue;
        }
        let is_alias = entries.iter().any(|entry| entry.name == "AliasTarget");
        ensure!(
            entries.len() < 2 || !(is_alias || kind == "CNAME"),
            "{name} has another {kind} record, and cannot have both"
        );
        deletions.extend(old.map(|set| change("DELETE", set.clone())));
        if entries.is_empty() {
            continue;
        }
        let had = |field| old.into_iter().flat_map(move |set| set.all(field)).cloned();
        let mut fields =
            vec![had("Name").next().unwrap_or(Element::leaf("Name", format!("{name}."))), Element::leaf("Type", kind)];
        if is_alias {
            fields.extend(entries);
        } else {
            fields.extend([
                had("TTL").next().unwrap_or(Element::leaf("TTL", ttl)),
                Element::branch("ResourceRecords", entries),
            ]);
        }
        creations.push(change(
            "CREATE",
            Element::branch("ResourceRecordSet", fields.into_iter().chain(had("HealthCheckId"))),
        ));
    }
    Ok([deletions, creations].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_its_escapes_its_capitals_and_its_last_dot() {
        assert_eq!(plain("\\052.Example.com."), "*.example.com");
    }
}
