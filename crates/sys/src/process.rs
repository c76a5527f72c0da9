//! Runs child processes with a timeout, and puts their last output in the error if they fail.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_spec::layout::SYSTEM_PATH;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// A timeout that is long enough for any quick program on a slow host.
pub const QUICK: Duration = Duration::from_secs(90);

pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(std::env::split_paths(SYSTEM_PATH));
    let runs =
        |path: &PathBuf| path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0);
    folders.map(|folder| folder.join(program)).find(runs)
}

pub fn command(program: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(find(program).unwrap_or_else(|| program.into()));
    // `NOTIFY_SOCKET` is removed, or systemctl and similar programs would send notifications to our own service
    // manager, which logs each one that it refuses.
    command.args(arguments).env_remove("NOTIFY_SOCKET");
    command
}

/// Runs a quick program and returns what it printed.
pub async fn run(program: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
    finish(&mut command(program, arguments), &[], QUICK).await
}

/// The error for a program that ran and did not succeed.
#[derive(Debug, thiserror::Error)]
#[error("`{title}` failed ({status}): {said}")]
pub struct Failed {
    title: String,
    pub status: ExitStatus,
    /// The last lines of the program's standard error, or of its standard output if it wrote no errors.
    pub said: String,
}

/// Feeds a command its input, waits for it, and returns what it printed.
pub async fn finish(command: &mut Command, input: &[u8], deadline: Duration) -> Result<String> {
    attend(command, if input.is_empty() { Stdio::null() } else { Stdio::piped() }, input, deadline).await
}

/// Like [`finish`], with the rest of a file as the input.
pub async fn finish_reading(command: &mut Command, input: std::fs::File, deadline: Duration) -> Result<String> {
    attend(command, input.into(), &[], deadline).await
}

async fn attend(command: &mut Command, stdin: Stdio, input: &[u8], deadline: Duration) -> Result<String> {
    let title = title(command);
    let spawned = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let mut child = spawned.map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("cannot run `{title}`: the program is not installed"),
        _ => anyhow!("cannot run `{title}`: {error}"),
    })?;
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A failed write is ignored, because a program that stops reading says why in its exit status.
            let _ = stdin.write_all(input).await;
        }
    };
    let both = async { tokio::join!(feed, child.wait_with_output()).1 };
    let late = || format!("`{title}` did not finish within {} s", deadline.as_secs());
    let output = tokio::time::timeout(deadline, both).await.ok().with_context(late)??;
    if !output.status.success() {
        let said = if output.stderr.trim_ascii().is_empty() { &output.stdout } else { &output.stderr };
        bail!(Failed { title, status: output.status, said: last_lines(&String::from_utf8_lossy(said), 10) });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<&str> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// Returns a short title for error messages: the program's name and its first few arguments.
fn title(command: &Command) -> String {
    let command = command.as_std();
    let program = std::path::Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args()).map(OsStr::to_string_lossy);
    words.take_while(|word| word.len() < 60 && !word.contains('\n')).take(8).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn failures_say_what_went_wrong() {
        let error = run("sh", ["-c", "echo broken >&2; exit 3"]).await.unwrap_err().to_string();
        assert!(error.ends_with("failed (exit status: 3): broken"), "{error}");
        let error = run("no-such-program", [""; 0]).await.unwrap_err().to_string();
        assert!(error.contains("not installed"), "{error}");
        let error = finish(&mut command("sleep", ["60"]), &[], Duration::from_millis(10)).await.unwrap_err();
        assert!(error.to_string().contains("`sleep 60` did not finish"), "{error}");
    }
}
