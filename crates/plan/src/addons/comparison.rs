//! What a run has found out about an add-on: how it compares with the cluster, and what it asks of the API.

use std::collections::BTreeSet;
use std::net::IpAddr;

use kubestead_spec::{Diagnostic, Name};

use crate::Change;
use crate::pod_security::AddonPods;

/// The result of comparing an add-on, or the record of a former add-on, with the cluster.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AddonComparison {
    /// The reason why the add-on must be applied, or `None` if it need not be.
    pub work: Option<String>,
    pub changes: Vec<Change>,
    /// Whether applying the add-on deletes an object, or may do so because its changes could not be determined.
    pub deletes: bool,
    /// The PersistentVolumeClaims that applying the add-on deletes by scaling a StatefulSet down.
    pub lost_claims: Vec<String>,
    /// The size limit that the add-on exceeds, if any.
    pub too_large: Option<Diagnostic>,
    /// The add-ons that this one would replace. It would start empty while their data stays behind. An add-on that
    /// moves to another namespace lists itself.
    pub replaces: Vec<Name>,
    /// The objects that have left the add-on, but that something in the cluster file still needs.
    pub held: Vec<String>,
    /// What the add-on has created and the cluster file no longer declares.
    pub leftovers: Vec<Leftover>,
    /// The leftovers that hold no data, but are needed to open the data or to run a finalizer.
    pub companions: BTreeSet<String>,
    /// Other reasons why deleting the leftovers could lose data, such as a delete hook.
    pub risks: Vec<String>,
    /// Whether a Helm release is among the leftovers.
    pub has_former_release: bool,
    /// The other add-ons whose leftovers would be deleted along with this add-on's namespaces and CRDs.
    pub encloses: Vec<Name>,
    /// The entries to drop from the add-on's record, each with the reason why it is not ours to delete.
    pub forgotten: Vec<(String, String)>,
    /// Whether the add-on has left the cluster file, and its record does not say so yet.
    pub is_leaving: bool,
    /// The add-ons that this one depends on, according to its record.
    pub depends_on: Vec<Name>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Leftover {
    /// The leftover's name in the form that `--delete` takes.
    pub title: String,
    /// Whether deleting the leftover would delete data, so that the user must name it with `--delete`.
    pub guarded: bool,
}

impl Leftover {
    /// Returns the kind and the namespace of a namespaced object, or `None` for any other.
    pub(crate) fn kind_and_namespace(&self) -> Option<(&str, &str)> {
        let (kind, rest) = self.title.split_once('/')?;
        Some((kind, rest.split_once('/')?.0))
    }
}

/// What the objects of one add-on ask for that the API may deny.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Demands {
    pub pods: AddonPods,
    /// Each external IP that the add-on would add to a Service, with the title of that Service.
    pub new_external_ips: Vec<(String, IpAddr)>,
}
