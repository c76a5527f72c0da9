//! Runs scenarios in their order, and goes on after a failure.
//!
//! A scenario that fails has not undone its edits and its damage, so its subject is never used again, however healthy it
//! looks. The remaining scenarios get a new subject, on which those that they need run once more.

use std::any::Any;
use std::collections::BTreeSet;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use super::report::{Entry, Outcome, Report};
use super::scenario::Scenario;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AfterFailure {
    GoOn,
    /// The failed subject is kept for inspection, and a second one would compete with it for the machine.
    Stop,
}

/// A part of one subject's life.
#[derive(Clone, Copy)]
enum Part {
    SetUp,
    Scenario(usize),
    TearDown,
}

pub(super) struct Runner<'a, S> {
    scenarios: &'a [Scenario<S>],
    set_up: &'a dyn Fn() -> S,
    after_failure: AfterFailure,
    /// Gets a line for each entry of the report, as soon as it is known.
    progress: &'a mut dyn Write,
    /// The wanted scenarios that have no outcome yet.
    pending: BTreeSet<usize>,
    report: Report,
}

impl<'a, S> Runner<'a, S> {
    pub fn new(
        scenarios: &'a [Scenario<S>],
        set_up: &'a dyn Fn() -> S,
        after_failure: AfterFailure,
        progress: &'a mut dyn Write,
    ) -> Self {
        Self { scenarios, set_up, after_failure, progress, pending: BTreeSet::new(), report: Report::default() }
    }

    /// Runs the scenarios at these positions, and those that they need. Each wanted one gets an entry in the report.
    pub fn run(mut self, wanted: &[usize]) -> Report {
        self.pending = wanted.iter().copied().collect();
        while !self.pending.is_empty() {
            match self.run_on_a_new_subject() {
                Ok(()) | Err(Part::TearDown) => {}
                Err(Part::SetUp) => self.give_up("the set-up failed", |_| true),
                Err(Part::Scenario(failed)) => {
                    let reason = format!("it needs {}", self.scenarios[failed].name);
                    self.give_up(&reason, |scenario| scenario.prerequisites.contains(&failed));
                    if self.after_failure == AfterFailure::Stop {
                        self.give_up("the failed subject is kept", |_| true);
                    }
                }
            }
        }
        self.report
    }

    /// Makes a subject, runs the pending scenarios and their prerequisites on it, and removes it. The first panic ends
    /// that, and the part that panicked is returned.
    fn run_on_a_new_subject(&mut self) -> Result<(), Part> {
        let mut to_run = self.pending.clone();
        for index in &self.pending {
            to_run.extend(&self.scenarios[*index].prerequisites);
        }

        let mut current = self.begin(Part::SetUp);
        // The subject lives inside the closure, so a panic drops it while unwinding. A cluster then explains its state.
        let result = catch_unwind(AssertUnwindSafe(|| {
            let mut subject = (self.set_up)();
            self.end(current.part, Outcome::Passed(current.since.elapsed()));
            for index in to_run {
                current = self.begin(Part::Scenario(index));
                (self.scenarios[index].body)(&mut subject);
                self.end(current.part, Outcome::Passed(current.since.elapsed()));
            }
            current = self.begin(Part::TearDown);
            drop(subject);
            self.end(current.part, Outcome::Passed(current.since.elapsed()));
        }));
        let Err(panic) = result else { return Ok(()) };
        self.end(current.part, Outcome::Failed { time: current.since.elapsed(), message: message_of(&*panic) });
        Err(current.part)
    }

    fn name(&self, part: Part) -> &'static str {
        match part {
            Part::SetUp => "(set-up)",
            Part::Scenario(index) => self.scenarios[index].name,
            Part::TearDown => "(tear-down)",
        }
    }

    /// Prints a heading into the test's captured output, above all that the part will print there.
    fn begin(&self, part: Part) -> Running {
        eprintln!("-- {}", self.name(part));
        Running { part, since: Instant::now() }
    }

    fn end(&mut self, part: Part, outcome: Outcome) {
        if let Part::Scenario(index) = part {
            self.pending.remove(&index);
        }
        let entry = Entry { name: self.name(part), outcome };
        self.progress.write_all(format!("{entry}\n").as_bytes()).unwrap();
        self.report.entries.push(entry);
    }

    /// Reports some of the pending scenarios as not run.
    fn give_up(&mut self, reason: &str, is_affected: impl Fn(&Scenario<S>) -> bool) {
        for index in self.pending.clone() {
            if is_affected(&self.scenarios[index]) {
                self.end(Part::Scenario(index), Outcome::NotRun { reason: reason.to_owned() });
            }
        }
    }
}

struct Running {
    part: Part,
    since: Instant,
}

fn message_of(panic: &(dyn Any + Send)) -> String {
    if let Some(message) = panic.downcast_ref::<String>() {
        return message.clone();
    }
    panic.downcast_ref::<&str>().unwrap_or(&"a panic with no message").to_string()
}
