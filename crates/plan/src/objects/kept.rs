//! The built-in objects that control-plane agents restore between runs.
//!
//! An agent does not work out what these objects should be, since it may be of another release than the last run, and
//! knows less. The run records them in the ConfigMap `applied`, which every release writes whole and before any other
//! object. So after a killed run the agents go on with what that run began, and after a run of a release that keeps no
//! such record they restore nothing. Only the objects that name the members follow the agent's roster, which a node
//! leaves before it loses its rights.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use kubestead_k8s::{AnyObject, ConfigMap, edit, read};
use kubestead_pki::Secrets;
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::pool::CONFIG_PREFIX;
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{Cidr, Digest, Name, PublicKey};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{APPLIED, Write, apply, members, path};
use crate::{Api, Desired};

const RECORD: &str = "objects.json";
/// The key of the record's seal. Agents write the objects with full rights, so whoever may only edit ConfigMaps must
/// not be able to choose them.
const SEAL: &str = "objects.json.seal";
/// The bindings that admit people and new machines. Deleting one shuts those out, and only a run undoes that.
const ADMITTING: [&str; 2] = ["kubestead:admins", "kubestead:pool-tokens"];

/// A hash of the objects that this release makes for one fixed roster. Releases with the same hash write the members'
/// objects alike.
static MEMBER_FORM: LazyLock<Digest> = LazyLock::new(|| {
    let range = Cidr::around([10, 0, 0, 0], 16);
    let member = Member::new(None, Ipv4Addr::LOCALHOST, range, PublicKey(String::new()));
    let names: Vec<Name> = ["former", "present"].into_iter().filter_map(|name| name.parse().ok()).collect();
    let mut roster = Roster::new(0, range, range, names.iter().map(|name| (name.clone(), member.clone())).collect());
    if let Some(former) = names.first() {
        roster.revoke(former, Timestamp::UNIX_EPOCH, Duration::ZERO);
    }
    Digest::of(json!(of_members(&roster)).to_string().as_bytes())
});

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// The `MEMBER_FORM` of the release that has published the objects.
    member_form: Digest,
    objects: Vec<Value>,
}

fn path_of(object: &Value) -> Option<String> {
    path(object["kind"].as_str()?, object)
}

/// Returns whether agents restore an object. They leave out the records in our namespace, which no pod depends on, and
/// whatever admits people or new machines.
fn is_kept(object: &Value) -> bool {
    let AnyObject { kind, metadata, .. } = read(object);
    let is_record_or_pools = kind == "ConfigMap" || metadata.name.starts_with(CONFIG_PREFIX);
    !(ADMITTING.contains(&metadata.name.as_str()) || (metadata.namespace == NAMESPACE && is_record_or_pools))
}

fn of_members(roster: &Roster) -> Vec<Value> {
    members::objects(roster).into_iter().filter(is_kept).collect()
}

/// Takes all the objects that a run publishes, and adds the record to the ConfigMap `applied` among them.
pub(super) fn with_record(mut objects: Vec<Value>, desired: &Desired, roster: &Roster) -> Vec<Value> {
    let Some(secrets) = &desired.secrets else { return objects };
    let follows_roster: BTreeSet<Option<String>> = members::objects(roster).iter().map(path_of).collect();
    let kept = objects.iter().filter(|object| is_kept(object) && !follows_roster.contains(&path_of(object)));
    let text = json!(Record { member_form: *MEMBER_FORM, objects: kept.cloned().collect() }).to_string();
    if let Some(applied) = objects.iter_mut().find(|object| path_of(object).as_deref() == Some(APPLIED.0)) {
        edit::set_data(applied, SEAL, secrets.seal_objects(&text));
        edit::set_data(applied, RECORD, text);
    }
    objects
}

/// Returns a write for each object that an agent with these secrets and this roster may restore, whatever the API holds
/// now. There are none during an adoption, nor while a rotation has given the record another signing key.
pub fn writes(applied: &ConfigMap, secrets: &Secrets, roster: &Roster) -> Vec<Write> {
    if secrets.adopted.as_ref().is_some_and(|adopted| !adopted.finished) {
        return Vec::new();
    }
    let sealed = applied.text(RECORD).filter(|text| applied.text(SEAL) == Some(secrets.seal_objects(text).as_str()));
    let Some(mut record) = sealed.and_then(|text| serde_json::from_str::<Record>(text).ok()) else { return Vec::new() };
    if record.member_form == *MEMBER_FORM {
        record.objects.extend(of_members(roster));
    }
    record.objects.into_iter().filter_map(|object| apply(object, &Api::default())).collect()
}

/// Gives a write the number of replicas that its object has now, unless that is none. Agents would otherwise fight
/// whoever scales CoreDNS.
pub fn follow_scale(write: &mut Write, found: &Value) {
    let now = found.pointer("/spec/replicas").filter(|replicas| **replicas != 0);
    if let Some((ours, now)) = write.body.pointer_mut("/spec/replicas").zip(now) {
        *ours = now.clone();
    }
}
