//! The command line: arguments, output and prompts.

mod agent;
mod arguments;
mod commands;
mod failure;
mod handover;
mod output;
mod progress;

use std::process::ExitCode;

use clap::Parser;

use crate::arguments::{Arguments, Command};

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let format = arguments.global.output;
    let result = match arguments.command {
        Command::Agent { task, join } => agent::run(&arguments.global, task, join),
        Command::Cluster(command) => commands::run(&arguments.global, command),
    };
    result.unwrap_or_else(|error| failure::report(&error, format))
}
