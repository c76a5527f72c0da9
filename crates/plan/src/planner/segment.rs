//! A run of consecutive stages, which is what a rule returns.

use kubestead_spec::Name;

use crate::{Plan, Step};

#[derive(Debug, Default)]
#[must_use]
pub struct Segment {
    entries: Vec<Entry>,
    notes: Vec<String>,
}

#[derive(Debug)]
pub enum Entry {
    Stage(Vec<Step>),
    Decision(Decision),
}

/// A choice that the rest of the plan must respect, although no step carries it out.
#[derive(Debug)]
pub enum Decision {
    /// The node counts as removed, although it has no machine of ours to delete and no entry to revoke.
    GiveUp(Name),
    /// The node must serve before any other node is disrupted.
    AwaitBeforeDisruption(Name),
}

impl Segment {
    /// Returns a segment in which these steps run together.
    pub fn of(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut segment = Self::default();
        segment.stage(steps);
        segment
    }

    /// Appends a stage, unless there are no steps for it.
    pub fn stage(&mut self, steps: impl IntoIterator<Item = Step>) {
        let steps: Vec<Step> = steps.into_iter().collect();
        if !steps.is_empty() {
            self.entries.push(Entry::Stage(steps));
        }
    }

    pub fn decide(&mut self, decision: Decision) {
        self.entries.push(Entry::Decision(decision));
    }

    pub fn note(&mut self, note: impl ToString) {
        self.notes.push(note.to_string());
    }

    pub fn append(&mut self, later: Self) {
        self.entries.extend(later.entries);
        self.notes.extend(later.notes);
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn stages(&self) -> impl Iterator<Item = &Vec<Step>> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Stage(steps) => Some(steps),
            Entry::Decision(_) => None,
        })
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages().flatten()
    }

    pub fn has_steps(&self) -> bool {
        self.stages().next().is_some()
    }

    pub fn into_plan(self) -> Plan {
        let stages = self.entries.into_iter().filter_map(|entry| match entry {
            Entry::Stage(steps) => Some(steps),
            Entry::Decision(_) => None,
        });
        Plan { stages: stages.collect(), notes: self.notes, ..Plan::default() }
    }

    /// Returns a plan of these stages, after which the run observes and plans again.
    pub fn into_first_round(self) -> Plan {
        let plan = self.into_plan();
        Plan { certain: Some(plan.stages.len()), ..plan }
    }

    /// Returns a plan that runs these stages, and then those of `rest`.
    pub fn before(self, rest: Plan) -> Plan {
        let Plan { mut stages, notes, .. } = self.into_plan();
        let certain = rest.certain.map(|count| stages.len() + count);
        stages.extend(rest.stages);
        Plan { stages, certain, notes: [rest.notes, notes].concat(), ..rest }
    }
}
