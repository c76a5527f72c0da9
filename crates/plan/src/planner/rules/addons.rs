//! The steps for add-ons. Each step is tried once in a run, so that an add-on which fails, or which a controller keeps
//! changing, does not block the run.

use std::collections::BTreeMap;

use kubestead_spec::Name;

use crate::addons::{self, Addon, AddonComparison, Leftover, Source};
use crate::planner::omission::Omission;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Action, Change, Disruption, Observed, Operation, Orders, Refusal, Setting, Step, serving};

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
        let name = self.name;
        if staying.is_empty() {
            return None;
        }
        let hold = self.hold?;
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

fn is_due(orders: &Orders, action: Action, name: &Name) -> bool {
    !orders.leave_addons && !orders.tried.contains(&(action, name.clone()))
}

/// Returns the step that applies an add-on, unless the add-on is seen to need none or has been tried.
fn apply(orders: &Orders, observed: &Observed, addon: &Addon) -> Option<Step> {
    if !is_due(orders, Action::ApplyAddon, &addon.name) {
        return None;
    }
    if let Some(comparison) = observed.addons.get(&addon.name) {
        return compared(addon, comparison);
    }
    let operation = Operation::ApplyAddon { addon: addon.name.clone(), lost_claims: Vec::new() };
    if !observed.has_served() {
        return Some(Step::new(operation, "it is not installed"));
    }
    let step = match &observed.api {
        Ok(_) => Step::new(operation, "it cannot be compared now"),
        Err(reason) => Step::new(operation, format!("it cannot be compared now: {reason}")),
    };
    // Helm itself deletes what has left a chart.
    Some(if matches!(addon.source, Source::Chart(..)) { step.disrupting(Disruption::Delete) } else { step })
}

/// Plans the add-on for the pod network. This must come before any step that waits for a node to be Ready.
pub fn install_network(wanted: &Wanted<'_>, observed: &Observed) -> Segment {
    let mut segment = Segment::default();
    let declared = addons::declared(wanted.cluster, observed);
    let Some(addon) = declared.iter().find(|addon| addon.is_network) else { return segment };
    let Some(step) = apply(wanted.orders, observed, addon) else { return segment };
    // An installed network is not changed while a node is unreachable, since that node may have the smallest MTU.
    let mut machines = observed.machines.iter();
    match machines.find(|(name, machine)| machine.why_unreachable().is_some() && !observed.is_joined(name)) {
        Some((name, _)) if serving::has_pod_network(observed) => {
            segment.note(Omission::NetworkChange { addon: addon.name.clone(), silent_node: name.clone() });
        }
        _ => segment.stage([step]),
    }
    segment
}

/// Plans the deletion of what has left one add-on, with notes on what stays.
fn prune(orders: &Orders, departure: &Departure<'_>) -> Segment {
    let Departure { name, comparison, is_listed, hold } = *departure;
    let (going, staying): (Vec<&Leftover>, Vec<&Leftover>) =
        comparison.leftovers.iter().partition(|leftover| departure.goes(leftover, orders));
    let deletions = going.iter().map(|leftover| leftover.title.clone()).collect();
    let (operation, reason) = if is_listed {
        (Operation::PruneAddon { addon: name.clone(), deletions }, "some of what it brought has left it")
    } else {
        (Operation::RemoveAddon { addon: name.clone(), deletions }, "it is no longer in the file")
    };
    let has_work = comparison.is_leaving || !going.is_empty() || !comparison.forgotten.is_empty();
    let is_due = has_work && is_due(orders, Action::from(&operation), name);

    let mut segment = Segment::default();
    match departure.explain(&staying) {
        // This step only notes in the add-on's record that it has left the file. The explanation becomes the step's
        // reason, so that the add-on appears only once in the plan.
        Some(explanation) if is_due && !is_listed && going.is_empty() => {
            return Segment::of([Step::new(operation, explanation)]);
        }
        Some(explanation) => segment.note(explanation),
        None => {
            for title in &comparison.held {
                segment.note(format!("{title} has left the add-on {name}, and stays while the file needs it."));
            }
        }
    }
    if !is_due {
        return segment;
    }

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
    let mut changes: Vec<Change> = going.iter().map(|leftover| deletion(&leftover.title)).collect();
    for (title, why) in &comparison.forgotten {
        changes.push(Change::live(Setting::object(title), Some("recorded".into()), Some(why.clone())));
    }
    segment.stage([Step::new(operation, reason).changing(changes).disrupting(disruption)]);
    segment
}

/// Applies the add-ons other than the pod network. Another add-on may be taking over the objects that a chart deletes,
/// so a chart that deletes anything is applied in a second stage, together with the add-ons that depend on it.
fn apply_all(orders: &Orders, observed: &Observed, declared: &[Addon]) -> Segment {
    let mut early_steps = Vec::new();
    let mut late_steps = Vec::new();
    let mut late_addons = Vec::new();
    for addon in declared.iter().filter(|addon| !addon.is_network) {
        let step = apply(orders, observed, addon);
        let deletes = step.as_ref().is_some_and(|step| step.disruption >= Disruption::Delete);
        if deletes || addon.depends_on.iter().any(|name| late_addons.contains(&name)) {
            late_addons.push(&addon.name);
            late_steps.extend(step);
        } else {
            early_steps.extend(step);
        }
    }
    let mut segment = Segment::of(early_steps);
    segment.stage(late_steps);
    segment
}

/// Prunes and removes add-ons. An add-on is removed before the add-ons that it depends on.
fn prune_all(orders: &Orders, observed: &Observed, declared: &[Addon]) -> Segment {
    let recorded =
        addons::in_order(observed.addons.iter().collect(), |(name, comparison)| (name, &comparison.depends_on));
    let mut departures = Vec::new();
    for (name, comparison) in recorded.into_iter().rev() {
        let is_listed = declared.iter().any(|addon| addon.name == *name);
        let hold = comparison.awaits_consent(name, is_listed, orders).then_some(Hold::Data);
        departures.push(Departure { name, comparison, is_listed, hold });
    }
    spread_holds(&mut departures);
    let mut segment = Segment::default();
    for departure in &departures {
        segment.append(prune(orders, departure));
    }
    segment
}

/// Checks the add-ons, and plans the steps that apply them and then those that prune or remove them.
pub fn keep_addons(wanted: &Wanted<'_>, observed: &Observed) -> Result<Segment, Refusal> {
    addons::check(wanted.desired, observed)?;
    let mut segment = Segment::default();
    for note in addons::check_demands(wanted.desired, observed)? {
        segment.note(note);
    }
    let declared = addons::declared(wanted.cluster, observed);
    segment.append(apply_all(wanted.orders, observed, &declared));
    segment.append(prune_all(wanted.orders, observed, &declared));
    Ok(segment)
}
