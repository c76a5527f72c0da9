//! The steps for add-ons. Each step is tried once in a run, so that an add-on which fails, or which a controller keeps
//! changing, does not block the run.

use std::collections::BTreeMap;

use kubestead_spec::Name;

use super::draft::Draft;
use crate::addons::{self, Addon, AddonComparison, Leftover, Source};
use crate::{Action, Change, Disruption, Operation, Orders, Setting, Step};

/// The reason why some of an add-on's leftovers are not deleted.
#[derive(Clone, Copy)]
enum Hold<'a> {
    /// Deleting the leftovers may delete data, and the user has not named that data with `--delete`.
    Data,
    /// The named add-on is kept because of its data, and needs these leftovers.
    For(&'a Name),
}

/// The objects that have left one add-on, and whether they may be deleted.
struct Departure<'a> {
    name: &'a Name,
    comparison: &'a AddonComparison,
    /// Whether the add-on itself is still in the file.
    is_listed: bool,
    hold: Option<Hold<'a>>,
}

impl Departure<'_> {
    fn is_whole(&self) -> bool {
        self.comparison.is_whole(self.is_listed)
    }

    fn goes(&self, leftover: &Leftover, orders: &Orders) -> bool {
        match self.hold {
            None => true,
            Some(_) if leftover.guarded => orders.may_delete(&leftover.title),
            Some(Hold::For(_)) if leftover.kind_and_namespace().is_some_and(|(kind, _)| kind == "Secret") => false,
            Some(_) => !self.is_whole() && !self.comparison.companions.contains(&leftover.title),
        }
    }

    /// Returns whether a Secret is leaving `other` in a namespace in which this add-on keeps data. Secrets are often an
    /// add-on of their own.
    fn may_be_opened_by(&self, other: &Self) -> bool {
        let data = self.comparison.leftovers.iter().filter(|leftover| leftover.guarded);
        let namespaces: Vec<&str> = data.filter_map(|leftover| Some(leftover.kind_and_namespace()?.1)).collect();
        let mut objects = other.comparison.leftovers.iter().filter_map(Leftover::kind_and_namespace);
        objects.any(|(kind, namespace)| kind == "Secret" && namespaces.contains(&namespace))
    }

    /// Returns whether deleting the leftovers of `other` would harm this add-on.
    fn needs(&self, other: &Self) -> bool {
        let still_runs = self.is_whole() && self.comparison.leftovers.iter().any(|leftover| !leftover.guarded);
        other.comparison.encloses.contains(self.name)
            || self.may_be_opened_by(other)
            || (still_runs && !other.is_listed && self.comparison.depends_on.contains(other.name))
    }

    /// Returns a note that says which leftovers stay, why they stay, and how they can be deleted.
    fn explain(&self, staying: &[&Leftover]) -> Option<String> {
        let (name, hold) = (self.name, self.hold.filter(|_| !staying.is_empty())?);
        let subject = match (self.is_listed, self.is_whole()) {
            (false, _) => format!("The add-on {name} has left the file, and stays whole"),
            (true, true) => format!("The former release of the add-on {name} stays whole"),
            (true, false) => {
                format!(
                    "The add-on {name} no longer has {}, which stays",
                    addons::some_of(staying.iter().map(|own| &own.title))
                )
            }
        };
        Some(match hold {
            Hold::For(other) => {
                format!("{subject}, since the add-on {other} stays and needs it. It goes after that one.")
            }
            Hold::Data if self.is_whole() => {
                format!(
                    "{subject}, since it has {}. To delete it with its data, pass --delete {}.",
                    self.comparison.stakes(),
                    addons::title(name)
                )
            }
            Hold::Data => format!(
                "{subject}, since data may go with that. To delete all that has left it, pass --delete {}.",
                addons::title(name)
            ),
        })
    }
}

/// Holds back every add-on that a held add-on needs, directly or through other add-ons.
fn spread_holds(departures: &mut [Departure<'_>]) {
    loop {
        let mut needed = BTreeMap::new();
        for held in departures.iter().filter(|departure| departure.hold.is_some()) {
            let free = departures.iter().filter(|other| other.hold.is_none() && held.needs(other));
            needed.extend(free.map(|other| (other.name, held.name)));
        }
        if needed.is_empty() {
            return;
        }
        for departure in departures.iter_mut() {
            departure.hold = departure.hold.or(needed.get(departure.name).map(|other| Hold::For(other)));
        }
    }
}

/// Returns the step for an add-on that has been compared with the cluster, if it needs one.
fn compared(addon: &Addon, comparison: &AddonComparison) -> Option<Step> {
    let operation = Operation::ApplyAddon { addon: addon.name.clone(), lost_claims: comparison.lost_claims.clone() };
    let step = Step::new(operation, comparison.work.clone()?);
    let lost = comparison.lost_claims.iter().map(|claim| deletion(claim));
    let step = step.changing(lost.chain(comparison.changes.iter().cloned()).collect());
    Some(if !comparison.lost_claims.is_empty() {
        step.disrupting(Disruption::Destroy)
    } else if comparison.deletes {
        step.disrupting(Disruption::Delete)
    } else {
        step
    })
}

fn deletion(title: &str) -> Change {
    Change::live(Setting::object(title), Some("present".into()), None)
}

impl Draft<'_> {
    fn is_due(&self, action: Action, name: &Name) -> bool {
        let orders = &self.desired.orders;
        !orders.leave_addons && !orders.tried.contains(&(action, name.clone()))
    }

    fn apply_addon(&self, addon: &Addon) -> Option<Step> {
        let (observed, is_chart) = (self.observed, matches!(addon.source, Source::Chart(..)));
        let uncompared = |reason: String, may_delete: bool| {
            let disruption = if may_delete { Disruption::Delete } else { Disruption::None };
            Step::new(Operation::ApplyAddon { addon: addon.name.clone(), lost_claims: Vec::new() }, reason)
                .disrupting(disruption)
        };
        // Helm itself deletes what has left a chart.
        let step = match (observed.addons.get(&addon.name), &observed.api) {
            (Some(comparison), _) => compared(addon, comparison)?,
            (None, _) if !observed.has_served() => uncompared("it is not installed".into(), false),
            (None, Err(reason)) => uncompared(format!("it cannot be compared now: {reason}"), is_chart),
            (None, Ok(_)) => uncompared("it cannot be compared now".into(), is_chart),
        };
        self.is_due(Action::ApplyAddon, &addon.name).then_some(step)
    }

    /// Plans the add-on for the pod network. This must come before any step that waits for a node to be Ready.
    pub fn install_network(&mut self) {
        let (observed, declared) = (self.observed, addons::declared(&self.desired.cluster, self.observed));
        let Some(addon) = declared.iter().find(|addon| addon.is_network) else { return };
        let step = self.apply_addon(addon);
        let is_installed = crate::serving::has_pod_network(observed);
        // An installed network is not changed while a node is unreachable, since that node may have the smallest MTU.
        match observed
            .machines
            .iter()
            .find(|(name, machine)| machine.why_unreachable().is_some() && !observed.is_joined(name))
        {
            Some((name, _)) if is_installed && step.is_some() => {
                self.plan.notes.push(format!("The add-on {} is left as it is until {name} answers.", addon.name));
            }
            _ => self.plan.stage(step),
        }
    }

    fn prune_addon(&mut self, departure: &Departure<'_>) -> Option<Step> {
        let Departure { name, comparison, is_listed, hold } = *departure;
        let (going, staying): (Vec<&Leftover>, Vec<&Leftover>) =
            comparison.leftovers.iter().partition(|leftover| departure.goes(leftover, &self.desired.orders));
        let deletions = going.iter().map(|leftover| leftover.title.clone()).collect();
        let (operation, reason) = if is_listed {
            (Operation::PruneAddon { addon: name.clone(), deletions }, "some of what it brought has left it")
        } else {
            (Operation::RemoveAddon { addon: name.clone(), deletions }, "it is no longer in the file")
        };
        let has_work = comparison.is_leaving || !going.is_empty() || !comparison.forgotten.is_empty();
        let is_due = has_work && self.is_due(Action::from(&operation), name);
        let explanation = departure.explain(&staying);
        if let Some(explanation) = explanation.as_ref().filter(|_| is_due && !is_listed && going.is_empty()) {
            // This step only notes in the add-on's record that it has left the file. The explanation becomes the step's
            // reason, so that the add-on appears only once in the plan.
            return Some(Step::new(operation, explanation));
        }
        if explanation.is_none() {
            let note = |title| format!("{title} has left the add-on {name}, and stays while the file needs it.");
            self.plan.notes.extend(comparison.held.iter().map(note));
        }
        self.plan.notes.extend(explanation);

        let takes_risks = hold.is_none() && !going.is_empty() && comparison.is_at_risk(is_listed);
        let disruption = if takes_risks || going.iter().any(|leftover| leftover.guarded) {
            Disruption::Destroy
        } else if going.is_empty() {
            Disruption::None
        } else {
            Disruption::Delete
        };
        let reason =
            if takes_risks { format!("{reason}; it has {}", comparison.risks.join(", and ")) } else { reason.into() };
        let forgotten = comparison
            .forgotten
            .iter()
            .map(|(title, why)| Change::live(Setting::object(title), Some("recorded".into()), Some(why.clone())));
        let step = Step::new(operation, reason)
            .changing(going.iter().map(|leftover| deletion(&leftover.title)).chain(forgotten).collect())
            .disrupting(disruption);
        is_due.then_some(step)
    }

    /// Plans the steps that apply add-ons, and then those that prune or remove them. An add-on is removed before the
    /// add-ons that it depends on.
    pub fn keep_addons(&mut self) {
        let (observed, declared) = (self.observed, addons::declared(&self.desired.cluster, self.observed));
        // Another add-on may be taking over the objects that a chart deletes. So a chart that deletes anything is
        // applied in a second stage, together with the add-ons that depend on it.
        let (mut steps, mut late) = ([Vec::new(), Vec::new()], Vec::new());
        for addon in declared.iter().filter(|addon| !addon.is_network) {
            let step = self.apply_addon(addon);
            let is_late = step.as_ref().is_some_and(|step| step.disruption >= Disruption::Delete)
                || addon.depends_on.iter().any(|name| late.contains(&name));
            late.extend(is_late.then_some(&addon.name));
            steps[usize::from(is_late)].extend(step);
        }
        steps.into_iter().for_each(|stage| self.plan.stage(stage));
        let recorded =
            addons::in_order(observed.addons.iter().collect(), |(name, comparison)| (name, &comparison.depends_on));
        let mut departures = Vec::new();
        for (name, comparison) in recorded.into_iter().rev() {
            let is_listed = declared.iter().any(|addon| addon.name == *name);
            let hold = comparison.awaits_consent(name, is_listed, &self.desired.orders).then_some(Hold::Data);
            departures.push(Departure { name, comparison, is_listed, hold });
        }
        spread_holds(&mut departures);
        for departure in &departures {
            let step = self.prune_addon(departure);
            self.plan.stage(step);
        }
    }
}
