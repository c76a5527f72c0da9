//! Scenarios are the parts of a test that share one subject, such as a cluster, because the subject is slow to make.
//!
//! A [`Suite`] lists a test's scenarios in their order, with what each needs. `scripts/test` and `scripts/soak` choose
//! among them through the variables that [`selection`] reads. A scenario that fails does not hide the others: its subject
//! is removed, and they run on a new one.

mod report;
mod runner;
mod scenario;
mod selection;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Write;
use std::panic::catch_unwind;

use self::runner::{AfterFailure, Runner};
pub use self::scenario::Marks;
use self::scenario::Scenario;
use self::selection::Selection;
pub use self::selection::long;

/// The scenarios of one test, and the function that makes their subject.
pub struct Suite<S> {
    set_up: fn() -> S,
    takes_a_turn: bool,
    prefetch: Option<fn()>,
    scenarios: Vec<Scenario<S>>,
}

impl<S> Suite<S> {
    /// Starts a suite whose subject runs no containers, so that it can run beside any other test.
    pub fn new(set_up: fn() -> S) -> Self {
        Self { set_up, takes_a_turn: false, prefetch: None, scenarios: Vec::new() }
    }

    /// Starts a suite whose subject runs containers, so that it first waits for its [`turn`](crate::turn).
    pub fn in_turn(set_up: fn() -> S) -> Self {
        Self { takes_a_turn: true, ..Self::new(set_up) }
    }

    /// Names a function that fills the cache. It runs before the suite's turn, while another test still has its own.
    pub fn prefetching(self, prefetch: fn()) -> Self {
        Self { prefetch: Some(prefetch), ..self }
    }

    /// Appends a scenario. The macro [`scenarios!`](crate::scenarios!) calls this for each entry of its list.
    pub fn then(mut self, name: &'static str, marks: Marks, body: fn(&mut S)) -> Self {
        let scenario = Scenario::after(&self.scenarios, name, marks, body);
        self.scenarios.push(scenario);
        self
    }

    /// Runs the chosen scenarios, and panics at the end unless all of them have passed. If none is chosen, no subject is
    /// made. `test_path` is the test's path, with the crate's name.
    pub fn run(self, test_path: &str) {
        let test = without_crate(test_path);
        let wanted = Selection::from_environment().choose(test, &self.scenarios);
        if wanted.is_empty() {
            return;
        }
        if let Some(prefetch) = self.prefetch {
            // Whatever is missing afterwards is fetched by the set-up, which then reports the error.
            let _ = catch_unwind(prefetch);
        }
        let _turn = self.takes_a_turn.then(crate::turn);
        let after_failure = if crate::keeps_failed() { AfterFailure::Stop } else { AfterFailure::GoOn };

        // The test harness captures `eprintln!` but not this stream, so a test that passes shows its times too.
        let mut progress = std::io::stderr();
        writeln!(progress, "\n{test}").unwrap();
        let report = Runner::new(&self.scenarios, &self.set_up, after_failure, &mut progress).run(&wanted);
        let problems = report.problems();
        assert!(problems.is_empty(), "not every scenario of {test} has passed:\n{}", problems.join("\n"));
    }

    /// Checks that the suite is not empty. If `SCENARIO_LIST` names a file, it also appends a line for each chosen
    /// scenario: the test, the scenario and its marks, with tabs between them.
    pub fn list(self, test_path: &str) {
        let test = without_crate(test_path);
        assert!(!self.scenarios.is_empty(), "{test} has no scenarios");
        let Some(path) = std::env::var_os("SCENARIO_LIST") else { return };
        let mut lines = String::new();
        for index in Selection::from_environment().choose(test, &self.scenarios) {
            let scenario = &self.scenarios[index];
            lines += &format!("{test}\t{}\t{}\n", scenario.name, scenario.marks);
        }
        // One write keeps these lines together, although other tests append to the file at the same time.
        File::options().append(true).create(true).open(path).unwrap().write_all(lines.as_bytes()).unwrap();
    }
}

/// Returns a test's name as the test harness shows it.
fn without_crate(test_path: &str) -> &str {
    test_path.split_once("::").map_or(test_path, |(_, test)| test)
}

/// Appends scenarios to a [`Suite`], and returns the suite. Each is a function that takes the subject by reference.
///
/// - `#[set_up]` marks a scenario that every later one needs.
/// - `#[needs(a, b)]` names, by their functions, the earlier scenarios whose results this one uses.
/// - `#[long]` leaves a scenario to `scripts/soak`, so only other long ones may need it.
#[macro_export]
macro_rules! scenarios {
    ($suite:expr => $($(#[$mark:ident $(($($need:ident),+))?])* $scenario:path),+ $(,)?) => {
        $suite$(.then(
            stringify!($scenario),
            $crate::scenarios::Marks::default()$(.$mark($(&[$(stringify!($need)),+])?))*,
            |subject| $scenario(subject),
        ))+
    };
}

/// Defines the test `$test`, which runs the [`Suite`] that the function `$suite` returns.
///
/// It also defines `$test::lists_its_scenarios`, which makes no subject and is not ignored. That test fails if the marks
/// of the suite are wrong, and the scripts use it to find scenarios by name.
#[macro_export]
macro_rules! scenario_test {
    ($(#[$attribute:meta])* $test:ident = $suite:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            $suite().run(concat!(module_path!(), "::", stringify!($test)));
        }

        mod $test {
            #[test]
            fn lists_its_scenarios() {
                super::$suite().list(module_path!());
            }
        }
    };
}
