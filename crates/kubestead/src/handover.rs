//! Giving the terminal, the signals and the exit status to another program.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitCode;

use anyhow::{Context, Result};
use kubestead_commands::handover::Handover;
use tokio::signal::unix::{SignalKind, signal};

pub async fn run(mut handover: Handover) -> Result<ExitCode> {
    let command = &mut handover.command;
    let failed = format!("cannot run {:?}", command.as_std().get_program());
    if !handover.needs_us {
        return Err(command.as_std_mut().exec()).context(failed);
    }
    // SIGINT is caught and ignored here. The terminal sends Ctrl-C to the child too, and the child may want to finish
    // something before it exits.
    let _interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut child = command.kill_on_drop(true).spawn().context(failed)?;
    let as_status = |signal: i32| 128 + signal;
    let code = tokio::select! {
        status = child.wait() => status.map(|status| status.code().or(status.signal().map(as_status)).unwrap_or(1))?,
        _ = terminate.recv() => as_status(SignalKind::terminate().as_raw_value()),
        _ = hangup.recv() => as_status(SignalKind::hangup().as_raw_value()),
    };
    Ok(ExitCode::from(code as u8))
}
