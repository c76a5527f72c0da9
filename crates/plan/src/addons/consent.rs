//! Decides what the user must name with `--delete` before an add-on's data is deleted, and refuses edits that lack this
//! consent.

use kubestead_spec::{Diagnostic, Name};

use super::{Addon, AddonComparison, declared};
use crate::{Desired, Disruption, Observed, Operation, Orders, Refusal, Step};

/// The most items that a message names. It only counts the rest.
const NAMED: usize = 3;

/// Returns the name that `--delete` takes for an add-on. It covers all of the add-on's leftovers too.
pub fn title(name: &Name) -> String {
    format!("Addon/{name}")
}

/// Joins the first few items of a list for a message, and adds the number of the others.
pub(crate) fn some_of<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    let items: Vec<&str> = items.into_iter().map(String::as_str).collect();
    match items.len() {
        0..=NAMED => items.join(", "),
        all => format!("{} and {} more", items[..NAMED].join(", "), all - NAMED),
    }
}

impl AddonComparison {
    /// Returns whether the leftovers are kept or deleted as one unit, as they are when a whole add-on or a Helm release
    /// has left the file. Single objects that leave an add-on are deleted independently.
    pub(crate) fn is_whole(&self, is_listed: bool) -> bool {
        !is_listed || self.has_former_release
    }

    /// Returns whether data could be lost even by deleting only the leftovers that hold no data.
    pub(crate) fn is_at_risk(&self, is_listed: bool) -> bool {
        let is_exposed =
            if self.is_whole(is_listed) { !self.leftovers.is_empty() } else { !self.companions.is_empty() };
        is_exposed && !self.risks.is_empty()
    }

    /// Returns whether deleting the leftovers could lose data, and the user has named neither the add-on nor each
    /// holder of data.
    pub(crate) fn awaits_consent(&self, name: &Name, is_listed: bool, orders: &Orders) -> bool {
        let has_unnamed = self.leftovers.iter().any(|leftover| leftover.guarded && !orders.may_delete(&leftover.title));
        (has_unnamed || self.is_at_risk(is_listed)) && !orders.may_delete(&title(name))
    }

    /// Summarizes what could be lost by deleting the leftovers.
    pub(crate) fn stakes(&self) -> String {
        let guarded = self.leftovers.iter().filter(|leftover| leftover.guarded);
        some_of(guarded.map(|leftover| &leftover.title).chain(&self.risks))
    }
}

impl Addon {
    pub fn refusal_for_size(&self, excess: &Diagnostic) -> Refusal {
        let cause = format!("the add-on {} is too large: {}", self.name, excess.cause);
        Refusal::new(cause, &excess.cure).at(&self.field)
    }

    fn refusal_for_replacing(&self, former: &Name, comparison: &AddonComparison) -> Refusal {
        let name = &self.name;
        let stakes = comparison.stakes();
        let consent = title(former);
        if name == former {
            return Refusal::new(
                format!(
                    "the add-on {name} would start empty in another namespace, while its data stays behind: {stakes}"
                ),
                format!(
                    "put its namespace back. To copy the data, add a second add-on for the new namespace. To start \
                     empty and delete the data, pass --delete {consent}"
                ),
            );
        }
        Refusal::new(
            format!("the add-on {name} would start empty in the place of {former}, whose data stays behind: {stakes}"),
            format!(
                "name it {former} again, since data does not follow a new name. To copy the data, list both add-ons. \
                 To start empty and delete {former} with its data, pass --delete {consent}"
            ),
        )
    }

    fn refusal_for_scaling(&self, comparison: &AddonComparison) -> Refusal {
        Refusal::new(
            format!("with fewer replicas, the add-on {} would lose {}", self.name, some_of(&comparison.lost_claims)),
            format!(
                "put the number back, or set the StatefulSet's `whenScaled` to Retain. To delete that data, pass --delete {}",
                title(&self.name)
            ),
        )
    }
}

/// Refuses an add-on that cannot be stored, or that would lose or abandon data which the user has not named.
pub fn check(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let orders = &desired.orders;
    if orders.leave_addons {
        return Ok(());
    }
    let addons = declared(&desired.cluster, observed);
    for addon in &addons {
        let Some(comparison) = observed.addons.get(&addon.name) else { continue };
        if let Some(excess) = &comparison.too_large {
            return Err(addon.refusal_for_size(excess));
        }
        if !orders.may_delete(&title(&addon.name))
            && comparison.lost_claims.iter().any(|claim| !orders.may_delete(claim))
        {
            return Err(addon.refusal_for_scaling(comparison));
        }
        for (former, theirs) in observed.addons.iter().filter(|(other, _)| comparison.replaces.contains(other)) {
            if theirs.awaits_consent(former, addons.iter().any(|other| other.name == *former), orders) {
                return Err(addon.refusal_for_replacing(former, theirs));
            }
        }
    }
    Ok(())
}

/// Returns the names by which `--delete` refers to the things that a step deletes.
fn consents_used(step: &Step) -> Vec<String> {
    match &step.operation {
        Operation::DeleteMachine { node, .. } | Operation::WipeHost(node) | Operation::RemoveNode(node) => {
            vec![format!("Node/{node}")]
        }
        Operation::DeleteVolume(_) => vec![step.target().to_string()],
        Operation::UpdateBalancer { cluster } => vec![format!("LoadBalancer/{cluster}")],
        Operation::ApplyAddon { lost_claims, .. } if lost_claims.is_empty() => Vec::new(),
        Operation::ApplyAddon { addon, lost_claims: titles }
        | Operation::PruneAddon { addon, deletions: titles }
        | Operation::RemoveAddon { addon, deletions: titles }
            if step.disruption >= Disruption::Delete =>
        {
            titles.iter().cloned().chain([title(addon)]).collect()
        }
        _ => Vec::new(),
    }
}

/// Returns the names that the user has passed to `--delete`, but that no step in `done` has deleted.
pub fn unused_consent<'a>(desired: &'a Desired, done: &[Step]) -> Vec<&'a String> {
    let used: Vec<String> = done.iter().flat_map(consents_used).collect();
    desired.orders.delete.iter().filter(|given| !used.iter().any(|title| title.eq_ignore_ascii_case(given))).collect()
}
