//! Each host's name, addresses and login.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use kubestead_spec::{Diagnostic, Name, Problem};
use serde_json::{Value, json};

use super::reader::{Reader, flag};
use crate::ansible::Host;
use crate::draft::{Draft, few, mend, unique};

const KEY_FILE: &str = "ansible_ssh_private_key_file";

/// Returns the text if it is safe as an argument of ssh: it has only letters, digits, `._-` and the characters in
/// `also`, and does not start with a dash.
fn word(text: &str, also: &str) -> Option<String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c));
    (is_plain && !text.starts_with('-')).then(|| text.into())
}

fn address(text: &str) -> Option<String> {
    text.parse::<IpAddr>().ok().map(|_| text.into()).or_else(|| word(text, ""))
}

/// Returns a unique node name for each host. A valid name is kept, and a domain name is cut to its first label.
fn names(hosts: &[&Host], draft: &mut Draft) -> Vec<String> {
    let is_valid = |name: &String| name.parse::<Name>().is_ok_and(|name| name.is_label());
    let mut taken = hosts.iter().map(|host| host.name.clone()).filter(is_valid).collect();
    let mut changes = Vec::new();
    let name = |Host { name, .. }: &&Host| {
        if is_valid(name) {
            return name.clone();
        }
        let short = if name.parse::<IpAddr>().is_ok() { name } else { name.split('.').next().unwrap_or_default() };
        let new = unique(&mend(short, "node"), &mut taken);
        changes.push(format!("{name} is {new}"));
        new
    };
    let names = hosts.iter().map(name).collect();
    if !changes.is_empty() {
        draft.note("inventory_hostname", format!("a node's name is one DNS label, so {}", few(changes)));
    }
    names
}

/// Returns the entries for the cluster file's `hosts:`. SSH settings that all hosts share go to the provider instead.
pub fn entries(hosts: &[&Host], reader: &mut Reader, draft: &mut Draft) -> Result<Vec<Value>, Problem> {
    let mut logins = BTreeSet::new();
    let mut privates = BTreeSet::new();
    let mut entries = Vec::new();
    for (host, name) in hosts.iter().zip(names(hosts, draft)) {
        let address =
            reader.parsed(host, &["ansible_host", "ansible_ssh_host"], "a host", address).unwrap_or(host.name.clone());
        let user =
            reader.parsed(host, &["ansible_user", "ansible_ssh_user"], "a plain user name", |text| word(text, "@"));
        let port = reader.parsed(host, &["ansible_port", "ansible_ssh_port"], "a port", |text| {
            text.parse::<std::num::NonZeroU16>().ok()
        });
        let is_path =
            |text: &str| (!text.contains(char::is_control) && !text.contains("PRIVATE KEY")).then(|| text.to_owned());
        let key = reader.parsed(host, &["ansible_private_key_file", KEY_FILE], "a path", is_path);
        let mut private = reader.parsed(host, &["ip"], "an IPv4 address", |text| text.parse::<Ipv4Addr>().ok());
        if private.take_if(|private| !privates.insert(*private)).is_some() {
            reader.note(host, "ip", "left out, since an earlier host has the same");
        }
        let own = private.map_or(address.clone(), |private| private.to_string());
        if reader.get(host, "access_ip").is_some_and(|access| access != own) {
            reader.note(host, "access_ip", "left out: nodes reach each other at their own addresses");
        }
        if reader.get(host, "ansible_become").is_some_and(|wanted| flag(&wanted) == Some(false)) {
            reader.note(host, "ansible_become", "a user other than root always uses sudo");
        }
        if !logins.insert((address.clone(), port.map_or(22, u16::from))) {
            let cause = format!("{} has the address and port of an earlier host", host.name);
            return Err(Diagnostic::new(cause, "give each host its own ansible_host").at(host.span.clone()));
        }
        entries.push(json!({"name": name, "address": address, "privateAddress": private, "user": user, "port": port, "keyFile": key}));
    }
    let mut ssh = json!({});
    for field in ["user", "port", "keyFile"] {
        let first = entries.first().map(|entry| entry[field].clone()).unwrap_or_default();
        let is_shared = entries.iter().all(|entry| entry[field] == first);
        if is_shared || field == "keyFile" {
            for entry in &mut entries {
                entry[field] = Value::Null;
            }
        }
        if is_shared && !first.is_null() {
            ssh[field] = first;
        } else if !is_shared && field == "keyFile" {
            draft.note(
                KEY_FILE,
                "left out, since hosts differ in it: use ssh-agent, or IdentityFile in your OpenSSH configuration",
            );
        }
    }
    if ssh.get("keyFile").and_then(Value::as_str).is_some_and(|path| !path.starts_with(['/', '~'])) {
        draft.note(KEY_FILE, "this path is now relative to the cluster file");
    }
    draft.spec["provider"] = json!({"ssh": ssh});
    for entry in entries.iter_mut().filter_map(Value::as_object_mut) {
        entry.retain(|_, value| !value.is_null());
    }
    Ok(entries)
}
