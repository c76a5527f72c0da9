//! The command line: arguments, output and prompts.

mod agent;
mod arguments;
mod commands;
mod failure;
mod handover;
mod manual;
mod output;
mod progress;
mod pull;
mod render;
mod timings;
mod watch;

use std::process::ExitCode;

use clap::Parser;

use crate::arguments::{Arguments, Command};

fn main() -> ExitCode {
    // A container runtime runs its network plugins so.
    if let Ok(command) = std::env::var("CNI_COMMAND")
        && std::env::args_os().len() == 1
    {
        return agent::plugin(&command).unwrap_or_else(|error| failure::report(&error, arguments::Format::Text));
    }
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return failure::report_usage(&error),
    };
    let format = arguments.global.output;
    let result = match arguments.command {
        Command::Agent { node_spec: Some(path), .. } => agent::alone(&path),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { to } => manual::pages(&to),
        Command::Render(options) => render::run(&arguments.global, options),
        Command::Agent { task, join, .. } => agent::run(&arguments.global, task, join),
        Command::Network { kubeconfig } => agent::network(kubeconfig.as_deref()),
        Command::Cluster(command) => commands::run(&arguments.global, command),
    };
    result.unwrap_or_else(|error| failure::report(&error, format))
}
