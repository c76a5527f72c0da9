//! Ensures that data is deleted only if the user names it. A protected cluster needs `--unprotect` as well.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use kubestead_spec::Name;
use kubestead_spec::resource::annotation;

use super::Storage;
use crate::{Action, Desired, Disruption, MachineState, Observed, Operation, Refusal, Step, Target};

/// The most volumes and pods that a refusal lists for one node. Any further ones are only counted.
const LISTED: usize = 20;

/// Something that a plan's steps would lose for good.
#[derive(Debug, Clone, PartialEq)]
pub struct Loss {
    /// The name of the loss, in the form that `--delete` takes.
    pub title: String,
    pub contents: Vec<String>,
    /// Whether the loss is data. A load balancer's address is not, so `protected` does not cover it.
    is_data: bool,
}

pub fn is_protected(desired: &Desired, observed: &Observed) -> bool {
    desired.cluster.spec.protected || observed.recorded.as_ref().is_some_and(|recorded| recorded.is_protected())
}

/// Returns the nodes with a disk that these steps take out of the cluster, each with whether the steps erase that disk.
pub fn nodes_at_stake(observed: &Observed, steps: &[&Step]) -> BTreeMap<Name, bool> {
    let mut nodes = BTreeMap::<Name, bool>::new();
    for step in steps {
        let (node, erases) = match &step.operation {
            Operation::DeleteMachine { node, .. } | Operation::WipeHost(node) => (node, true),
            Operation::RemoveNode(node) | Operation::DrainNode { node, is_leaving: true } => (node, false),
            _ => continue,
        };
        if observed.machines.get(node).is_some_and(|machine| !matches!(machine.state, MachineState::Blank)) {
            *nodes.entry(node.clone()).or_default() |= erases;
        }
    }
    nodes
}

fn may_have_had_pods(observed: &Observed, node: &Name) -> bool {
    match (observed.report(node), &observed.roster) {
        (Some(report), _) => report.proven,
        (None, Some(roster)) => roster.members.contains_key(node) || roster.banned().contains(node),
        (None, None) => true,
    }
}

/// Returns what these steps would lose. If the API cannot list the volumes and pods, `storage` holds the reason.
pub fn losses(desired: &Desired, observed: &Observed, steps: &[&Step], storage: &Result<Storage, String>) -> Vec<Loss> {
    let mut losses = Vec::new();
    for (node, erases) in nodes_at_stake(observed, steps) {
        let contents = match storage {
            Ok(storage) => storage.on(&node, observed),
            Err(reason) if erases && may_have_had_pods(observed, &node) => {
                vec![format!("whatever is on its disk, since its volumes cannot be listed: {reason}")]
            }
            Err(_) => Vec::new(),
        };
        if !contents.is_empty() {
            losses.push(Loss { title: format!("Node/{node}"), contents, is_data: true });
        }
    }
    let drops_balancer = desired.cluster.spec.load_balancer.is_none()
        && steps.iter().any(|step| step.action() == Action::UpdateBalancer);
    let address = observed.cloud_state.as_ref().and_then(|cloud_state| cloud_state.balancer.as_ref()?.address.as_ref());
    if drops_balancer && let Some(address) = address {
        losses.push(Loss {
            title: format!("LoadBalancer/{}", desired.cluster.name()),
            contents: vec![format!("the public address {address}, which the cloud does not give back")],
            is_data: false,
        });
    }
    losses
}

fn describe(losses: &[&Loss]) -> String {
    let mut text = String::new();
    for Loss { title, contents, .. } in losses {
        let _ = write!(text, "\n  {title} has");
        for content in contents.iter().take(LISTED) {
            let _ = write!(text, "\n    {content}");
        }
        if contents.len() > LISTED {
            let _ = write!(text, "\n    and {} more", contents.len() - LISTED);
        }
    }
    text
}

/// Returns the instruction for consenting to these losses, which differs for the command line, pull mode and the
/// operator.
fn way_to_name(desired: &Desired, losses: &[&Loss]) -> String {
    let titles: Vec<&str> = losses.iter().map(|loss| loss.title.as_str()).collect();
    match (&desired.orders.last, desired.cluster.is_pulled()) {
        (None, _) => format!("pass --delete {}", titles.join(" --delete ")),
        (Some(_), true) => format!("list {} in provider.pull.delete", titles.join(", ")),
        (Some(_), false) => format!(
            "run `kubectl annotate --overwrite clusters.kubestead.dev {} {}={}`",
            desired.cluster.name(),
            annotation::DELETE,
            titles.join(",")
        ),
    }
}

/// Returns what these steps destroy besides the losses. The user has already named each of these, or it is the very
/// purpose of the command.
fn other_destruction(observed: &Observed, steps: &[&Step]) -> Vec<String> {
    let mut destroyed = Vec::new();
    for step in steps.iter().filter(|step| step.disruption == Disruption::Destroy) {
        match step.target() {
            Target::Addon(addon) => destroyed.push(format!("the data of the add-on {addon}")),
            volume @ Target::Volume(_) => destroyed.push(volume.to_string()),
            _ => {}
        }
    }
    let restores = steps.iter().any(|step| step.action() == Action::StopMember);
    if restores && observed.reports().any(|(_, report)| report.has_etcd_data) {
        destroyed.push("all that etcd has stored since the backup".into());
    }
    destroyed
}

/// Refuses steps that would lose what the user has not named, or any data of a protected cluster.
pub fn require_consent(
    desired: &Desired,
    observed: &Observed,
    steps: &[&Step],
    losses: &[Loss],
) -> Result<(), Refusal> {
    let unnamed: Vec<&Loss> = losses.iter().filter(|loss| !desired.orders.may_delete(&loss.title)).collect();
    let data: Vec<&Loss> = losses.iter().filter(|loss| loss.is_data).collect();
    let others: String = other_destruction(observed, steps).iter().map(|what| format!("\n  {what}")).collect();
    if is_protected(desired, observed) && !desired.orders.unprotect && !(data.is_empty() && others.is_empty()) {
        let name = desired.cluster.name();
        let by = if desired.cluster.spec.protected { "" } else { " by the file that was last applied" };
        let lift = match desired.orders.last {
            None => "pass --unprotect",
            Some(_) => "first apply `protected: false` with no other edit",
        };
        let and_name =
            if unnamed.is_empty() { String::new() } else { format!(", and {}", way_to_name(desired, &unnamed)) };
        return Err(Refusal::new(
            format!("the cluster {name} is protected{by}, and this would destroy data:{}{others}", describe(&data)),
            format!("to keep it, put back what has left the file or been renamed; to let it go, {lift}{and_name}"),
        ));
    }
    if unnamed.is_empty() {
        return Ok(());
    }
    let is_unused = |given: &&String| {
        let is_of_another_kind = given.contains('/') && !given.to_lowercase().starts_with("node/");
        !is_of_another_kind && losses.iter().all(|loss| !loss.title.eq_ignore_ascii_case(given))
    };
    let unused: String =
        desired.orders.delete.iter().filter(is_unused).map(|given| format!("\n{given} names none of these.")).collect();
    Err(Refusal::new(
        format!("this would lose the following for good:{}{unused}", describe(&unnamed)),
        format!(
            "to keep it, put back what has left the file or been renamed, or move the data first; to let it go, {}",
            way_to_name(desired, &unnamed)
        ),
    ))
}
