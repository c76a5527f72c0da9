//! Runs a test on paused time, once for each seed. A seed decides the delay of each connection, and whatever the test
//! itself draws.

use tokio::runtime::Builder;

/// Prints how to repeat a case if the test panics during it.
struct Case(u64);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("To repeat this case, set SIM_SEED={} SIM_CASES=1", self.0);
        }
    }
}

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Runs a test with `cases` seeds. `SIM_CASES` asks for another number of them, and `SIM_SEED` names the first.
pub fn for_each_seed(cases: u64, test: impl AsyncFn(u64)) {
    let first = variable("SIM_SEED").unwrap_or(1);
    for seed in first..first + variable("SIM_CASES").unwrap_or(cases) {
        let _case = Case(seed);
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        runtime.block_on(Box::pin(test(seed)));
    }
}

/// Runs a test with one seed, unless `SIM_CASES` asks for more.
pub fn with_one_seed(test: impl AsyncFn(u64)) {
    for_each_seed(1, test);
}
