//! The YAML form of an inventory.

use kubestead_spec::yaml::{Kind, Node};
use kubestead_spec::{Diagnostic, Problem};

use super::Inventory;

/// Returns each entry of a YAML mapping as the key's text, the key's node and the value. Null counts as an empty
/// mapping.
pub fn entries<'a>(node: &'a Node, what: &str) -> Result<Vec<(&'a str, &'a Node, &'a Node)>, Problem> {
    if !node.is_null() && !matches!(node.kind, Kind::Map(_)) {
        let cure = "write each as `name:`, with no dash before it";
        return Err(Diagnostic::new(format!("this is not a block of {what}"), cure).at(node.span.clone()));
    }
    Ok(node.entries().iter().map(|(key, value)| (key.text().unwrap_or_default(), key, value)).collect())
}

pub fn read(root: &Node, inventory: &mut Inventory) -> Result<(), Problem> {
    entries(root, "groups")?.into_iter().try_for_each(|(name, _, body)| group(name, body, inventory))
}

fn group(name: &str, body: &Node, inventory: &mut Inventory) -> Result<(), Problem> {
    inventory.group(name);
    for (section, key, content) in entries(body, "`hosts`, `children` and `vars`")? {
        // Under `hosts` and `children`, a single name may stand in place of a mapping.
        let lone = if content.is_null() || section == "vars" { None } else { content.text() };
        let members = || lone.map_or_else(|| entries(content, section), |_| Ok(Vec::new()));
        match (section, lone) {
            ("hosts", Some(host)) => inventory.add_hosts(name, host, &content.span, &[])?,
            ("children", Some(child)) => inventory.add_child(name, child, &content.span)?,
            ("vars", _) => {
                for (key, _, value) in members()? {
                    inventory.set(name, key, value.clone());
                }
            }
            ("hosts", _) => {
                for (pattern, key, own) in members()? {
                    let own: Vec<_> =
                        entries(own, "variables")?.into_iter().map(|(key, _, value)| (key, value.clone())).collect();
                    inventory.add_hosts(name, pattern, &key.span, &own)?;
                }
            }
            ("children", _) => {
                for (child, key, body) in members()? {
                    inventory.add_child(name, child, &key.span)?;
                    group(child, body, inventory)?;
                }
            }
            _ => {
                let cure = "move it under one of them, or remove it";
                return Err(
                    Diagnostic::new("a group has only `hosts`, `children` and `vars`", cure).at(key.span.clone())
                );
            }
        }
    }
    Ok(())
}
