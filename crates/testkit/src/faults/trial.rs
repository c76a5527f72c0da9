//! Runs one operation under one fault, and panics if anything happens that must not.

use std::time::{Duration, Instant};

use super::rig::Rig;
use super::{BEYOND_THE_LEASE, MOMENTS, Operation};
use crate::canaries::Canaries;
use crate::{Background, WAIT_TIMEOUT, writer};

/// A node stays cut off for this long, unless the command ends first. This is longer than an election, and than the
/// command's timeout for one answer.
const OUTAGE: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// The command is killed once the first step of the plan's nth kind of step is done.
    Kill(usize),
    /// A machine loses power as the first step of a kind begins, in the nth part of the plan.
    Power(usize),
    Partition(usize),
    /// The command itself is stopped for longer than the lease lasts, as on a laptop that sleeps.
    Suspend(usize),
}

#[derive(Default)]
pub struct Outcome {
    /// A description of the fault that was injected and of the step that it hit.
    pub struck: Option<String>,
    /// The number of writes that were acknowledged, and then checked for in the cluster.
    pub writes: usize,
    pub failure: Option<String>,
}

/// Returns the kinds of step in a command's plan, in order. With no terminal and no `--yes`, a command shows its plan
/// and refuses to run.
fn kinds_of_step(rig: &Rig, command: &[&str]) -> Vec<String> {
    let mut kinds = Vec::new();
    for line in rig.cluster.run(command).fails(2, &["--yes"]).stderr.lines() {
        let kind = line.strip_prefix(['+', '-', '~']).and_then(|rest| rest.split_whitespace().next());
        kinds.extend(kind.map(String::from).filter(|kind| !kinds.contains(kind)));
    }
    assert!(!kinds.is_empty(), "{command:?} shows no plan");
    kinds
}

/// Cuts a machine's power or network for a while, starting at the first step of one of `kinds` during which a machine
/// runs.
fn cut(
    rig: &Rig,
    run: &mut Background,
    fault: Fault,
    kinds: &[String],
    luck: usize,
    writes: &mut Option<writer::Writer>,
) -> Option<String> {
    let set = |machine, cut: bool| {
        if matches!(fault, Fault::Power(_)) { rig.power(machine, !cut) } else { rig.partition(machine, cut) }
    };
    let (line, machines) = loop {
        let line = run.until(WAIT_TIMEOUT, |line| kinds.iter().any(|kind| line.ends_with(&format!(": {kind} ..."))))?;
        match Vec::from_iter(rig.machines().into_keys()) {
            machines if machines.is_empty() => {}
            machines => break (line, machines),
        }
    };
    *writes = writes.take().or_else(|| rig.writer());
    // Half of the trials choose the node that the step works on.
    let own =
        machines.iter().find(|machine| line.contains(&format!(" {machine}: "))).filter(|_| luck.is_multiple_of(2));
    let machine = own
        .into_iter()
        .chain(machines.iter().cycle().skip(luck / 2 % machines.len()).take(machines.len()))
        .find(|machine| set(machine, true))?;
    let since = Instant::now();
    while since.elapsed() < OUTAGE && !run.has_ended() {
        std::thread::sleep(Duration::from_millis(100));
    }
    // The result is ignored, because the command may have started or deleted the machine.
    set(machine, false);
    let what = if matches!(fault, Fault::Power(_)) { "power cut" } else { "partition" };
    let step = line.split_once("] ")?.1;
    Some(format!("{what} of {machine} at {}", step.trim_end_matches(" ...")).replace(&rig.cluster.node(""), ""))
}

/// Stops the command as the first step of one of these kinds begins, and lets it go on once the lease has expired.
fn suspend(run: &mut Background, kinds: &[String]) -> Option<String> {
    let line = run.until(WAIT_TIMEOUT, |line| kinds.iter().any(|kind| line.ends_with(&format!(": {kind} ..."))))?;
    run.suspend();
    std::thread::sleep(BEYOND_THE_LEASE);
    run.resume();
    Some(format!("suspended at {}", line.trim_end_matches(" ...").rsplit(' ').next()?))
}

/// Runs one trial. `luck` chooses nodes and values, and `count` is set to the number of kinds of step in the plan.
pub fn run(rig: &mut Rig, operation: Operation, fault: Fault, luck: usize, outcome: &mut Outcome, count: &mut usize) {
    operation.prepare(rig);
    let mut writer = rig.writer();
    let mut canaries = Canaries::default();
    let mut acknowledged = writer.as_ref().map(writer::Writer::await_some).unwrap_or_default();
    let command = operation.ask(rig, luck);
    let rig_now = &*rig;
    let mut command = Vec::from_iter(command.split(' '));
    let cluster = &rig_now.cluster;
    let kinds = kinds_of_step(rig_now, &command);
    *count = kinds.len();
    command.extend(["--yes", "--verbose"]);
    canaries.add_keys_of(cluster);

    let mut run = cluster.start(&[command.as_slice(), &["--timeout=60s"]].concat());
    let (code, mut said) = match fault {
        Fault::Kill(kind) => {
            let kind = &kinds[kind % kinds.len()];
            outcome.struck = run
                .until(WAIT_TIMEOUT, |line| line.contains(&format!(": {kind} done")))
                .map(|_| format!("killed after {kind}"));
            let said = run.seen.join("\n");
            drop(run);
            (None, said)
        }
        Fault::Power(moment) | Fault::Partition(moment) | Fault::Suspend(moment) => {
            let from = (2 * (moment % MOMENTS) + 1) * kinds.len() / (2 * MOMENTS);
            outcome.struck = match fault {
                Fault::Suspend(_) => suspend(&mut run, &kinds[from..]),
                _ => cut(rig_now, &mut run, fault, &kinds[from..], luck, &mut writer),
            };
            run.finish()
        }
    };
    writer = writer.or_else(|| rig_now.writer());
    canaries.add_keys_of(cluster);

    let repeats = operation == Operation::Destroy || (operation.is_repeated() && code != Some(0));
    let again = cluster.run(if repeats { &command } else { &["apply", "--yes", "--verbose"] });
    assert!(again.code == Some(0), "one more run has not converged:\n{}\nThe first said:\n{said}", again.stderr);
    said.extend([again.stdout, again.stderr]);
    canaries.add_keys_of(cluster);
    assert_eq!(canaries.found_in(&said), [""; 0], "these were printed");
    if operation == Operation::Destroy {
        assert_eq!(cluster.leftovers(), "", "something is left");
        return rig.start_over();
    }

    assert_eq!(cluster.plan(), [""; 0], "the next run has steps");
    let writer = writer.or_else(|| rig_now.writer()).unwrap();
    // A restore gives up what was written after its backup, as it is meant to.
    acknowledged.extend(writer.take().acknowledged.into_iter().filter(|_| operation != Operation::Restore));
    acknowledged.extend(writer.await_some());
    drop(writer);
    outcome.writes = acknowledged.len();
    assert_eq!(
        writer::lost(&acknowledged, |arguments| cluster.kubectl_with(arguments, "")),
        [0; 0],
        "these writes are lost"
    );
    let cordoned = cluster.kubectl("get nodes -o name --field-selector=spec.unschedulable=true").ok();
    assert!(cordoned.is_empty() && cluster.status()["healthy"] == true, "not healthy, or cordoned: {cordoned}");
}
