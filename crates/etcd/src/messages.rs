//! The gateway's requests and their answers, with only the fields that we use.
//!
//! The gateway leaves out every field that is zero, false or empty, so such fields have defaults.

use std::net::Ipv4Addr;

use kubestead_protocol::EtcdMember;
use kubestead_spec::Endpoint;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::scalars::{bytes, number};

/// A request, which is posted to its path as JSON.
pub(crate) trait Request: Serialize {
    const PATH: &str;
    type Answer: DeserializeOwned;
}

/// The part of every answer that says who has answered.
#[derive(Debug, Deserialize)]
struct Header {
    #[serde(with = "number")]
    cluster_id: u64,
    #[serde(with = "number")]
    member_id: u64,
    #[serde(with = "number", default)]
    revision: u64,
}

#[derive(Serialize)]
pub(crate) struct GetStatus {}

impl Request for GetStatus {
    const PATH: &str = "/v3/maintenance/status";
    type Answer = Status;
}

/// What one member says of itself.
#[derive(Debug, Deserialize)]
pub struct Status {
    header: Header,
    /// The ID of the leader, or zero if the member knows none.
    #[serde(with = "number", default)]
    pub leader: u64,
    /// The size of the database file, in bytes.
    #[serde(rename = "dbSize", with = "number", default)]
    pub size: u64,
    /// The bytes of the database file that are not free pages.
    #[serde(rename = "dbSizeInUse", with = "number", default)]
    pub used: u64,
    #[serde(default)]
    errors: Vec<String>,
}

impl Status {
    pub fn cluster_id(&self) -> u64 {
        self.header.cluster_id
    }

    pub fn member_id(&self) -> u64 {
        self.header.member_id
    }

    pub fn revision(&self) -> u64 {
        self.header.revision
    }

    /// Returns the alarms of the whole cluster. etcd words them as errors here, but its request for a list of alarms
    /// needs a quorum, and the status does not.
    pub fn alarms(&self) -> Vec<Alarm> {
        self.errors.iter().filter_map(|error| Alarm::from_status_error(error)).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    /// The member that has raised the alarm.
    #[serde(rename = "memberID", with = "number", default)]
    pub member_id: u64,
    #[serde(rename = "alarm")]
    pub kind: AlarmKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum AlarmKind {
    /// The member's database has reached its quota, and the cluster accepts no writes.
    NoSpace,
    /// The member's data differs from that of its peers.
    Corrupt,
    /// An alarm that a later etcd has added.
    #[serde(untagged)]
    Other(String),
}

impl Alarm {
    /// Reads an error such as `memberID:7 alarm:NOSPACE`.
    fn from_status_error(error: &str) -> Option<Self> {
        let (member_id, kind) = error.strip_prefix("memberID:")?.split_once("alarm:")?;
        Some(Self { member_id: member_id.trim().parse().ok()?, kind: serde_json::from_value(kind.trim().into()).ok()? })
    }
}

#[derive(Serialize)]
#[serde(tag = "action", rename_all = "UPPERCASE")]
pub(crate) enum AlarmAction {
    Get,
    Deactivate(Alarm),
}

impl Request for AlarmAction {
    const PATH: &str = "/v3/maintenance/alarm";
    type Answer = Alarms;
}

#[derive(Deserialize)]
pub(crate) struct Alarms {
    #[serde(default)]
    pub alarms: Vec<Alarm>,
}

#[derive(Serialize)]
pub(crate) struct ListMembers {
    /// Without this, a member answers from its own memory, even when it is cut off from the others.
    pub linearizable: bool,
}

impl Request for ListMembers {
    const PATH: &str = "/v3/cluster/member/list";
    type Answer = Members;
}

#[derive(Debug, Deserialize)]
pub struct Members {
    header: Header,
    pub members: Vec<Member>,
}

impl Members {
    /// Returns the ID of the member that has answered.
    pub fn own_id(&self) -> u64 {
        self.header.member_id
    }
}

#[derive(Debug, Deserialize)]
pub struct Member {
    #[serde(rename = "ID", with = "number")]
    pub id: u64,
    /// The name is empty until the member has started, and so is the list of its client URLs.
    #[serde(default)]
    pub name: String,
    #[serde(rename = "peerURLs", default)]
    peer_urls: Vec<String>,
    #[serde(rename = "clientURLs", default)]
    pub(crate) client_urls: Vec<String>,
    #[serde(rename = "isLearner", default)]
    pub is_learner: bool,
}

impl Member {
    /// Returns where the member's peers connect to it.
    pub fn peer_endpoint(&self) -> Option<Endpoint> {
        Endpoint::of_url(self.peer_urls.first()?)
    }

    pub fn peer_address(&self) -> Option<Ipv4Addr> {
        self.peer_endpoint()?.host.parse().ok()
    }
}

impl From<&Member> for EtcdMember {
    fn from(member: &Member) -> Self {
        Self { id: member.id, name: member.name.clone(), address: member.peer_address(), learner: member.is_learner }
    }
}

#[derive(Serialize)]
pub(crate) struct AddMember {
    #[serde(rename = "peerURLs")]
    pub peer_urls: [String; 1],
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

impl Request for AddMember {
    const PATH: &str = "/v3/cluster/member/add";
    type Answer = IgnoredAny;
}

#[derive(Serialize)]
pub(crate) struct UpdateMember {
    #[serde(rename = "ID", with = "number")]
    pub id: u64,
    #[serde(rename = "peerURLs")]
    pub peer_urls: [String; 1],
}

impl Request for UpdateMember {
    const PATH: &str = "/v3/cluster/member/update";
    type Answer = IgnoredAny;
}

#[derive(Serialize)]
pub(crate) struct PromoteMember {
    #[serde(rename = "ID", with = "number")]
    pub id: u64,
}

impl Request for PromoteMember {
    const PATH: &str = "/v3/cluster/member/promote";
    type Answer = IgnoredAny;
}

#[derive(Serialize)]
pub(crate) struct RemoveMember {
    #[serde(rename = "ID", with = "number")]
    pub id: u64,
}

impl Request for RemoveMember {
    const PATH: &str = "/v3/cluster/member/remove";
    type Answer = IgnoredAny;
}

#[derive(Serialize)]
pub(crate) struct MoveLeader {
    #[serde(rename = "targetID", with = "number")]
    pub target_id: u64,
}

impl Request for MoveLeader {
    const PATH: &str = "/v3/maintenance/transfer-leadership";
    type Answer = IgnoredAny;
}

/// Reads the keys from `key` up to but without `range_end`, or the one key if `range_end` is empty. The read is
/// linearizable.
#[derive(Default, Serialize)]
pub(crate) struct Range {
    #[serde(with = "bytes")]
    pub key: Vec<u8>,
    #[serde(with = "bytes")]
    pub range_end: Vec<u8>,
    /// Zero means no limit.
    #[serde(with = "number")]
    pub limit: u64,
    pub count_only: bool,
}

impl Request for Range {
    const PATH: &str = "/v3/kv/range";
    type Answer = Page;
}

/// A part of a range of keys.
#[derive(Deserialize)]
pub struct Page {
    #[serde(rename = "kvs", default)]
    pub entries: Vec<Entry>,
    /// Whether the range has keys after these.
    #[serde(default)]
    pub more: bool,
    #[serde(with = "number", default)]
    pub(crate) count: u64,
}

/// A key with its value. It does not implement `Debug`, because the value may be a Secret.
#[derive(Deserialize)]
pub struct Entry {
    #[serde(with = "bytes")]
    pub key: Vec<u8>,
    #[serde(with = "bytes", default)]
    pub value: Vec<u8>,
}

#[derive(Serialize)]
pub(crate) struct Compact {
    #[serde(with = "number")]
    pub revision: u64,
    /// Whether to answer only once the old revisions have left the database.
    pub physical: bool,
}

impl Request for Compact {
    const PATH: &str = "/v3/kv/compaction";
    type Answer = IgnoredAny;
}

#[derive(Serialize)]
pub(crate) struct Defragment {}

impl Request for Defragment {
    const PATH: &str = "/v3/maintenance/defragment";
    type Answer = IgnoredAny;
}

/// The answer is a stream, with one piece on each line.
#[derive(Serialize)]
pub(crate) struct GetSnapshot {}

impl Request for GetSnapshot {
    const PATH: &str = "/v3/maintenance/snapshot";
    type Answer = SnapshotPiece;
}

#[derive(Deserialize)]
pub(crate) struct SnapshotPiece {
    #[serde(with = "bytes", default)]
    pub blob: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ids_keep_all_of_their_64_bits() {
        let id = u64::MAX - 1;
        assert_eq!(json!(RemoveMember { id }), json!({"ID": "18446744073709551614"}));
        let member: Member = serde_json::from_value(json!({"ID": "18446744073709551614"})).unwrap();
        assert_eq!(EtcdMember::from(&member), EtcdMember { id, name: String::new(), address: None, learner: false });
    }

    #[test]
    fn alarms_are_picked_out_of_the_errors_of_a_status() {
        let errors =
            ["etcdserver: no leader", "memberID:7 alarm:NOSPACE ", "memberID:8  alarm:CORRUPT", "memberID:9 alarm:NEW"];
        let answer = json!({"header": {"cluster_id": "1", "member_id": "7"}, "errors": errors});
        let status: Status = serde_json::from_value(answer).unwrap();
        let found: Vec<_> = status.alarms().into_iter().map(|alarm| (alarm.member_id, alarm.kind)).collect();
        assert_eq!(found, [(7, AlarmKind::NoSpace), (8, AlarmKind::Corrupt), (9, AlarmKind::Other("NEW".into()))]);
    }
}
