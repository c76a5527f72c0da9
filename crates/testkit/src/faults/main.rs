//! Runs the fault matrix and prints its table. `scripts/faults` builds and runs this.
#![allow(clippy::unwrap_used)]

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kubestead_testkit::faults::{Matrix, Operation, Row, table};

#[derive(Parser)]
#[command(bin_name = "scripts/faults")]
struct Arguments {
    #[arg(long, hide = true)]
    program: PathBuf,
    /// Chooses the nodes that are hit, and the sample
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run only this many trials
    #[arg(long)]
    sample: Option<usize>,
    /// Only suspend each operation once, in this quarter of its plan
    #[arg(long, value_name = "0-3", conflicts_with = "sample")]
    suspend_at: Option<usize>,
    /// [default: all]
    #[arg(value_parser = PossibleValuesParser::new(Operation::ALL.map(Operation::name)).map(named))]
    operations: Vec<Operation>,
}

fn named(name: String) -> Operation {
    Operation::ALL.into_iter().find(|operation| operation.name() == name).unwrap()
}

fn main() -> ExitCode {
    let Arguments { program, seed, sample, suspend_at, operations } = Arguments::parse();
    let operations =
        Operation::ALL.into_iter().filter(|one| operations.is_empty() || operations.contains(one)).collect();
    let rows = Matrix { operations, seed, sample, suspend_at }.run(&std::path::absolute(program).unwrap());
    println!("{}", table(&rows));
    if rows.iter().any(Row::has_failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
