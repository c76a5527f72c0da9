//! The fault matrix: each operation meets each fault on a real cluster, while a client records what the API acknowledges.

mod operations;
mod rig;
mod trial;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

pub use self::operations::Operation;
use self::rig::Rig;
use self::trial::{Fault, Outcome};

/// A command that is suspended for this long has lost the lease.
pub const BEYOND_THE_LEASE: Duration = kubestead_protocol::LEASE_EXPIRY.saturating_add(Duration::from_secs(2));
/// Each operation gets a power cut, a partition and a suspension at this many points of its plan.
const MOMENTS: usize = 4;
/// No operation has this many kinds of step.
const MAX_KINDS: usize = 24;

pub struct Matrix {
    pub operations: Vec<Operation>,
    /// This seed chooses the nodes that get a fault, and the trials of a sample.
    pub seed: u64,
    /// The number of trials to run, or `None` to run all.
    pub sample: Option<usize>,
    /// If this is set, each operation is only suspended once, in this quarter of its plan.
    pub suspend_at: Option<usize>,
}

pub struct Row {
    operation: Operation,
    fault: Fault,
    outcome: Outcome,
    seconds: f64,
}

impl Row {
    pub fn has_failed(&self) -> bool {
        self.outcome.failure.is_some()
    }

    /// Returns whether the fault was injected. It is not if the step that it waited for turned out to be unnecessary.
    pub fn has_struck(&self) -> bool {
        self.outcome.struck.is_some()
    }

    fn line(&self) -> String {
        let Outcome { struck, writes, failure } = &self.outcome;
        let verdict = failure.as_ref().map_or("passed".into(), |failure| format!("FAILED: {failure}"));
        let struck = struck.clone().unwrap_or(format!("{:?}, not reached", self.fault));
        format!("{}: {struck}; {writes} writes; {:.0} s; {verdict}", self.operation.name(), self.seconds)
    }
}

impl Matrix {
    /// Returns the trials in rounds. Within a round, each operation leaves the cluster as the next one needs it.
    fn trials(&self, random: &mut fastrand::Rng) -> Vec<(Operation, Fault)> {
        let cuts = |round| {
            (round < MOMENTS)
                .then_some([Fault::Power(round), Fault::Partition(round), Fault::Suspend(round)])
                .into_iter()
                .flatten()
        };
        if let Some(moment) = self.suspend_at {
            return self.operations.iter().map(|operation| (*operation, Fault::Suspend(moment))).collect();
        }
        let Some(size) = self.sample else {
            let faults = (0..MAX_KINDS).flat_map(|round| [Fault::Kill(round)].into_iter().chain(cuts(round)));
            return faults.flat_map(|fault| self.operations.iter().map(move |operation| (*operation, fault))).collect();
        };
        // A suspension takes a minute, so the smallest samples leave it out.
        let kinds = &[Fault::Kill, Fault::Power, Fault::Partition, Fault::Suspend][..size.clamp(3, 4)];
        let first = random.usize(..kinds.len());
        let count = self.operations.len();
        let mut chosen: Vec<usize> = (0..size / count * count)
            .chain(random.choose_multiple(0..count, size % count).into_iter().map(|place| place + size / count * count))
            .collect();
        chosen.sort();
        let trial = |(number, place): (usize, usize)| {
            (self.operations[place % count], kinds[(first + number) % kinds.len()](random.usize(..MAX_KINDS)))
        };
        chosen.into_iter().enumerate().map(trial).collect()
    }

    /// Runs the trials, and prints a line as each ends. After a failed trial, the next one starts with a new cluster.
    pub fn run(&self, program: &Path) -> Vec<Row> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut rig = Rig::new(program);
        let mut rows = Vec::new();
        let mut kinds = BTreeMap::new();
        for (operation, fault) in self.trials(&mut random) {
            if matches!((fault, kinds.get(&operation)), (Fault::Kill(kind), Some(count)) if kind >= *count && self.sample.is_none())
            {
                continue;
            }
            let started = Instant::now();
            let mut outcome = Outcome::default();
            let luck = random.usize(..);
            let trial =
                || trial::run(&mut rig, operation, fault, luck, &mut outcome, kinds.entry(operation).or_insert(1));
            if let Err(panic) = catch_unwind(AssertUnwindSafe(trial)) {
                let said = panic.downcast_ref::<String>().cloned().unwrap_or_default();
                outcome.failure = Some(
                    said.lines()
                        .find(|line| line.starts_with("error"))
                        .or(said.lines().next())
                        .unwrap_or_default()
                        .into(),
                );
                // Dropping the cluster during a panic prints its state and destroys what it can, as in any failed test.
                let broken = std::mem::replace(&mut rig, Rig::new(program));
                let _ = catch_unwind(AssertUnwindSafe(move || {
                    let _broken = broken;
                    std::panic::resume_unwind(panic)
                }));
            }
            let row = rows.push_mut(Row { operation, fault, outcome, seconds: started.elapsed().as_secs_f64() });
            eprintln!("{}", row.line());
        }
        rows
    }
}

/// Returns a table of how many trials passed. A trial counts only if its fault was injected or if it failed.
pub fn table(rows: &[Row]) -> String {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.has_struck() || row.has_failed()).collect();
    let line = |name: &str, rows: &[&Row]| {
        let cell = |kind: fn(usize) -> Fault| {
            let own =
                || rows.iter().filter(|row| std::mem::discriminant(&row.fault) == std::mem::discriminant(&kind(0)));
            format!("{} of {}", own().filter(|row| !row.has_failed()).count(), own().count())
        };
        let writes: usize = rows.iter().map(|row| row.outcome.writes).sum();
        let cells = [Fault::Kill, Fault::Power, Fault::Partition, Fault::Suspend].map(cell);
        format!("| {name} | {} | {writes} |\n", cells.join(" | "))
    };
    let mut text = "| Operation | Killed | Power cut | Partitioned | Suspended | Writes checked |\n".to_owned();
    text += "|---|---|---|---|---|---|\n";
    for operation in Operation::ALL {
        let own: Vec<&Row> = rows.iter().copied().filter(|row| row.operation == operation).collect();
        text.extend((!own.is_empty()).then(|| line(operation.name(), &own)));
    }
    text += &line("all", &rows);
    text.extend(rows.iter().filter(|row| row.has_failed()).map(|row| format!("\n{}", row.line())));
    text
}
