//! The runner, on a subject that only records which scenarios have touched it.

use std::cell::{Cell, RefCell};

use super::report::Outcome;
use super::{AfterFailure, Runner, Selection, Suite};
use crate::scenarios;

thread_local! {
    /// A line for each subject that has been dropped on this test's thread.
    static DROPPED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
struct Subject {
    touched_by: Vec<&'static str>,
    fails_to_go: bool,
}

impl Drop for Subject {
    fn drop(&mut self) {
        let ending = if std::thread::panicking() { " (panicking)" } else { "" };
        DROPPED.with_borrow_mut(|dropped| dropped.push(self.touched_by.join(" ") + ending));
        assert!(!self.fails_to_go, "it cannot be removed");
    }
}

fn create(subject: &mut Subject) {
    subject.touched_by.push("create");
}

fn fill(subject: &mut Subject) {
    subject.touched_by.push("fill");
}

fn read(subject: &mut Subject) {
    subject.touched_by.push("read");
}

fn read_slowly(subject: &mut Subject) {
    subject.touched_by.push("read_slowly");
}

fn rename(subject: &mut Subject) {
    subject.touched_by.push("rename");
}

fn fail(subject: &mut Subject) {
    subject.touched_by.push("fail");
    panic!("it went wrong after {} steps\nand this is a detail", subject.touched_by.len());
}

fn fail_on_a_second_subject(subject: &mut Subject) {
    subject.touched_by.push("flaky");
    assert!(DROPPED.with_borrow(Vec::is_empty), "not twice");
}

fn jam(subject: &mut Subject) {
    subject.fails_to_go = true;
}

fn passing() -> Suite<Subject> {
    scenarios! { Suite::new(Subject::default) =>
        #[set_up] create,
        fill,
        rename,
        #[needs(fill)] read,
        #[long] #[needs(read)] read_slowly,
    }
}

fn failing() -> Suite<Subject> {
    scenarios! { Suite::new(Subject::default) =>
        #[set_up] create,
        fill,
        fail,
        #[needs(fail)] read,
        #[needs(read)] read_slowly,
        rename,
    }
}

fn selection(names: &str) -> Selection {
    Selection { names: names.split_whitespace().map(String::from).collect(), includes_long: false }
}

struct Run {
    /// The report's entries, without their times.
    outcomes: Vec<String>,
    problems: Vec<String>,
    progress: String,
    subjects: Vec<String>,
}

fn run_with(suite: &Suite<Subject>, selection: &Selection, set_up: &dyn Fn() -> Subject, after: AfterFailure) -> Run {
    let wanted = selection.choose("real::store", &suite.scenarios);
    let mut progress = Vec::new();
    let report = Runner::new(&suite.scenarios, set_up, after, &mut progress).run(&wanted);
    let outcomes = report.entries.iter().map(|entry| match &entry.outcome {
        Outcome::Passed(_) => format!("{} passed", entry.name),
        Outcome::Failed { .. } => format!("{} failed", entry.name),
        Outcome::NotRun { reason } => format!("{} not run: {reason}", entry.name),
    });
    Run {
        outcomes: outcomes.collect(),
        problems: report.problems(),
        progress: String::from_utf8(progress).unwrap(),
        subjects: DROPPED.take(),
    }
}

fn run(suite: &Suite<Subject>, names: &str) -> Run {
    run_with(suite, &selection(names), &Subject::default, AfterFailure::GoOn)
}

#[test]
fn a_full_run_takes_one_subject_and_keeps_the_order() {
    let run = run(&passing(), "");
    assert_eq!(run.subjects, ["create fill rename read"]);
    assert_eq!(run.problems, [""; 0]);
    let timed: Vec<&str> = run.progress.lines().filter_map(|line| Some(line.split_once(" s  ")?.1)).collect();
    assert_eq!(timed, ["(set-up)", "create", "fill", "rename", "read", "(tear-down)"]);
}

#[test]
fn a_name_runs_its_scenario_and_only_what_that_needs() {
    assert_eq!(run(&passing(), "rename").subjects, ["create rename"]);
    assert_eq!(run(&passing(), "read").subjects, ["create fill read"]);
    assert_eq!(run(&passing(), "rename fill").subjects, ["create fill rename"]);
}

#[test]
fn the_name_of_the_test_chooses_all_of_its_scenarios() {
    assert_eq!(run(&passing(), "real::store").subjects, ["create fill rename read"]);
}

#[test]
fn no_subject_is_made_if_no_scenario_is_chosen() {
    let run = run_with(&passing(), &selection("unknown"), &|| panic!("a subject was made"), AfterFailure::GoOn);
    assert_eq!(run.outcomes, [""; 0]);
}

#[test]
fn a_long_scenario_runs_in_a_long_run_or_by_its_whole_name() {
    assert_eq!(run(&passing(), "slowly").subjects, [""; 0]);
    assert_eq!(run(&passing(), "read_slowly").subjects, ["create fill read read_slowly"]);
    let long = Selection { includes_long: true, ..selection("") };
    let run = run_with(&passing(), &long, &Subject::default, AfterFailure::GoOn);
    assert_eq!(run.subjects, ["create fill rename read read_slowly"]);
}

#[test]
fn after_a_failure_the_rest_runs_on_a_new_subject_unless_it_needs_the_failed_one() {
    let run = run(&failing(), "");
    assert_eq!(run.subjects, ["create fill fail (panicking)", "create rename"]);
    assert_eq!(
        run.outcomes,
        [
            "(set-up) passed",
            "create passed",
            "fill passed",
            "fail failed",
            "read not run: it needs fail",
            "read_slowly not run: it needs fail",
            "(set-up) passed",
            "create passed",
            "rename passed",
            "(tear-down) passed",
        ]
    );
    assert_eq!(run.problems.len(), 3);
    assert!(run.problems[0].ends_with("fail: it went wrong after 3 steps"), "{:?}", run.problems);
}

#[test]
fn a_new_subject_gets_all_prerequisites_in_their_order() {
    let suite = scenarios! { Suite::new(Subject::default) => create, fill, fail, rename, #[needs(fill)] read };
    assert_eq!(run(&suite, "").subjects, ["create fill fail (panicking)", "fill rename read"]);
}

#[test]
fn a_prerequisite_that_fails_when_it_is_repeated_is_a_failure_too() {
    let suite = scenarios! { Suite::new(Subject::default) =>
        fail_on_a_second_subject,
        fail,
        #[needs(fail_on_a_second_subject)] read,
        rename,
    };
    let run = run(&suite, "");
    assert_eq!(run.subjects, ["flaky fail (panicking)", "flaky (panicking)", "rename"]);
    assert!(run.outcomes.contains(&"read not run: it needs fail_on_a_second_subject".into()), "{:?}", run.outcomes);
    assert_eq!(run.problems.len(), 3);
}

#[test]
fn a_set_up_that_fails_is_not_tried_again() {
    let attempts = Cell::new(0);
    let set_up = || {
        attempts.set(attempts.get() + 1);
        panic!("there is no room")
    };
    let run = run_with(&passing(), &selection("rename"), &set_up, AfterFailure::GoOn);
    assert_eq!(run.outcomes, ["(set-up) failed", "rename not run: the set-up failed"]);
    assert_eq!(attempts.get(), 1);
}

#[test]
fn a_subject_that_cannot_be_removed_is_a_failure() {
    let run = run(&scenarios! { Suite::new(Subject::default) => jam }, "");
    assert_eq!(run.outcomes, ["(set-up) passed", "jam passed", "(tear-down) failed"]);
    assert!(run.problems[0].ends_with("it cannot be removed"), "{:?}", run.problems);
}

#[test]
fn nothing_runs_beside_a_failed_subject_that_is_kept() {
    let run = run_with(&failing(), &selection(""), &Subject::default, AfterFailure::Stop);
    assert_eq!(run.subjects, ["create fill fail (panicking)"]);
    assert_eq!(run.outcomes.last().unwrap(), "rename not run: the failed subject is kept");
}

#[test]
#[should_panic(expected = "read needs fill, which is no earlier scenario")]
fn a_scenario_cannot_need_a_later_one() {
    scenarios! { Suite::new(Subject::default) => #[needs(fill)] read, fill };
}

#[test]
#[should_panic(expected = "read is not long, but needs the long fill")]
fn a_short_scenario_cannot_need_a_long_one() {
    scenarios! { Suite::new(Subject::default) => #[long] fill, #[needs(fill)] read };
}

#[test]
#[should_panic(expected = "two scenarios of one suite are named fill")]
fn a_name_stands_for_one_scenario() {
    scenarios! { Suite::new(Subject::default) => fill, fill };
}
