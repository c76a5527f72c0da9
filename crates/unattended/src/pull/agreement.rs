//! Deciding whether the control-plane hosts agree on their files, and which of them then runs the plan. This module
//! does no I/O.
//!
//! No version of the files counts as newer than another, and only a version that all hosts have is applied. So a host
//! with stale files blocks changes, but never reverts one.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::{Digest, Name, PublicKey};

/// What a host has reported, after proving that it holds the secrets.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Answer {
    pub inputs: Option<Digest>,
    pub identity: PublicKey,
    pub has_served: bool,
    /// Whether the roster lists this identity, and a generation has been healthy on the host.
    pub is_proven: bool,
    pub has_etcd_data: bool,
}

pub(super) type Answers = BTreeMap<Name, Result<Answer, String>>;

/// Returns the host that runs the plan, or the reason why none does. `listed` is the control plane in the cluster file,
/// and `members` is the control plane in the newest roster.
pub(super) fn driver(
    inputs: Digest,
    listed: &[Name],
    members: &BTreeSet<Name>,
    answers: &Answers,
) -> Result<Name, String> {
    let dissent = |name: &Name| match answers.get(name) {
        Some(Ok(answer)) if answer.inputs == Some(inputs) => None,
        Some(Ok(Answer { inputs: None, .. })) => {
            Some(format!("{name} cannot read its files, or remembers a cluster that is lost"))
        }
        Some(Ok(_)) => Some(format!("{name} has other files or binaries")),
        Some(Err(reason)) => Some(format!("{name} does not answer {reason}")),
        None => Some(format!("{name} has no known address")),
    };
    let dissents: Vec<String> = listed.iter().filter_map(dissent).collect();
    if !dissents.is_empty() {
        return Err(format!(
            "nothing is changed until every control-plane host has the same files: {}",
            dissents.join("; ")
        ));
    }
    // Most of the roster's control plane must agree too. Otherwise a host with an old file, from when the control plane
    // was smaller, would agree with itself.
    let dissents: Vec<String> = members.iter().filter_map(dissent).collect();
    if !members.is_empty() && dissents.len() * 2 >= members.len() {
        return Err(format!(
            "nothing is changed until most of the present control plane has these files: {}",
            dissents.join("; ")
        ));
    }
    let is_proven =
        |name: &Name| answers.get(name).is_some_and(|answer| answer.as_ref().is_ok_and(|answer| answer.is_proven));
    listed.iter().min_by_key(|name| (!is_proven(name), *name)).cloned().ok_or("the file lists no control plane".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls `driver` for the hosts a, b and c. `hosts` has a letter for each: `n` has the new files, `o` has the old
    /// ones, `x` is off, and `N` has the new files and is blank.
    fn decide(listed: &str, members: &str, hosts: &str) -> Result<String, String> {
        let names =
            |letters: &str| letters.chars().map(|letter| letter.to_string().parse().unwrap()).collect::<Vec<Name>>();
        let answer = |state: char| {
            let inputs = Some(Digest::of(&[state.to_ascii_lowercase() as u8]));
            let served = state.is_lowercase();
            let answer = Answer {
                inputs,
                identity: PublicKey(String::new()),
                has_served: served,
                is_proven: served,
                has_etcd_data: served,
            };
            if state == 'x' { Err("at all".into()) } else { Ok(answer) }
        };
        let answers = names("abc").into_iter().zip(hosts.chars().map(answer)).collect();
        driver(Digest::of(b"n"), &names(listed), &names(members).into_iter().collect(), &answers)
            .map(|name| name.to_string())
    }

    #[test]
    fn only_files_that_every_listed_host_has_are_followed() {
        assert_eq!(decide("cba", "", "NNN").unwrap(), "a");
        assert!(decide("abc", "", "NNx").unwrap_err().ends_with("c does not answer at all"));
        assert!(decide("abc", "abc", "nno").unwrap_err().ends_with("c has other files or binaries"));
        assert_eq!(decide("abc", "abc", "nnn").unwrap(), "a");
    }

    #[test]
    fn a_host_that_has_lost_its_disk_does_not_run_the_plan() {
        assert_eq!(decide("abc", "abc", "Nnn").unwrap(), "b");
    }

    #[test]
    fn a_smaller_control_plane_needs_most_of_the_present_one() {
        assert!(decide("a", "abc", "noo").unwrap_err().contains("most of the present"));
        assert!(decide("a", "ab", "no").is_err());
        assert_eq!(decide("a", "abc", "nnx").unwrap(), "a");
    }
}
