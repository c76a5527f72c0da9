//! Tells this folder's cluster from another with the same name.

use crate::{Desired, Observed, Refusal};

/// Refuses to go on unless whatever exists under this cluster's name provably belongs to this cluster.
pub fn ownership(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let name = desired.cluster.name();
    let enrolled = observed.reports().filter_map(|(_, report)| Some(report.enrolment.as_ref()?.cluster));
    let mut owners = observed.owner.into_iter().chain(enrolled);
    let Some(secrets) = &desired.secrets else {
        let cure = "get the file back from git, or run `kubestead secrets recover`; new keys would not open it";
        return match (
            owners.next(),
            observed.machines.iter().find_map(|(node, machine)| Some((node, machine.why_unreachable()?))),
        ) {
            (Some(id), _) => Err(Refusal::new(
                format!("the cluster {name} exists, with ID {id}, but secrets.sops.yaml does not"),
                cure,
            )),
            (None, Some((node, why_unreachable))) => {
                let cause = format!(
                    "secrets.sops.yaml does not exist, and {node} may belong to a cluster already: {why_unreachable}"
                );
                Err(Refusal::new(
                    cause,
                    "bring the machine back; no key is generated until every machine is seen to be blank",
                ))
            }
            (None, None) => Ok(()),
        };
    };
    if secrets.cluster_name != *name {
        let cause = format!("the secrets file beside this one belongs to the cluster {}", secrets.cluster_name);
        let cure = "a cluster cannot be renamed: put the name back, or give the new cluster a folder of its own";
        return Err(Refusal::new(cause, cure).at("metadata.name"));
    }
    match owners.find(|owner| *owner != secrets.cluster_id) {
        Some(other) => Err(Refusal::new(
            format!(
                "the name {name} is taken by another cluster: its ID is {other}, and the secrets file's is {}",
                secrets.cluster_id
            ),
            "use that cluster's secrets.sops.yaml, or choose another name in a new folder",
        )),
        None => crate::keys::lag(desired, observed).map(drop),
    }
}
