//! Installing packages, and running the user's own commands.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_spec::node::{HostSetup, LIBRARY_FOLDERS, NEEDS};
use kubestead_spec::{Digest, Interval, layout, shell_quote};
use kubestead_sys::files::{self, Record};
use kubestead_sys::process;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::Root;

/// The name prefixes of the systemd scopes: first for the user's commands, then for package installs.
const SCOPES: [&str; 2] = ["kubestead-prepare-", "kubestead-install-"];
pub(super) const PREPARED: &str = "prepared.json";
/// The output of the user's last command. It stays on the node, since such commands print tokens.
const COMMAND_LOG: &str = "prepare.log";
const INSTALL_LOG: &str = "prepare.install.log";
/// The exit status of `timeout` when the command has timed out.
const LATE: i32 = 124;

/// The hashes of the commands that have succeeded.
#[derive(Default, Serialize, Deserialize)]
struct Prepared {
    commands: BTreeSet<Digest>,
}

impl Record for Prepared {
    const FORMAT: u32 = 1;
}

/// Ends a command when dropped, by sending SIGTERM to `timeout`, which passes the signal on to all that it started.
struct Cancel(Option<Pid>);

impl Drop for Cancel {
    fn drop(&mut self) {
        let _ = self.0.map(|pid| kill_process(pid, Signal::TERM));
    }
}

/// Runs a script in a systemd scope of its own, so that a restart of the agent does not interrupt dpkg. After such a
/// restart, the lock keeps the next script waiting. The output goes to `log`, and never into the error.
async fn run(root: &Root, setup: &HostSetup, script: &str, log: &str, may_cancel: bool) -> Result<()> {
    let file = root.state("prepare.sh");
    let log = root.state(log);
    files::write(&file, script, files::PRIVATE)?;
    let output = OpenOptions::new().create(true).write(true).truncate(true).mode(files::PRIVATE).open(&log)?;
    let limit = setup.timeout.unwrap_or(Interval::minutes(15));
    let unit = format!("--unit={}{}", SCOPES[usize::from(!may_cancel)], u32::from_be_bytes(kubestead_pki::random()));
    let mut command =
        process::command("systemd-run", ["--scope", "--quiet", "--collect", &unit, "timeout", "--kill-after=10"]);
    command
        .arg(limit.duration().as_secs().to_string())
        .args(["choom", "-n", "0", "--", "flock", "--close"])
        .arg(root.state("prepare.lock"));
    command.args(["sh", "-e"]).arg(&file).env_clear().current_dir("/");
    let path = if root.has_own_units() {
        crate::own_units::with_host_path(layout::SYSTEM_PATH)
    } else {
        layout::SYSTEM_PATH.into()
    };
    command.envs([("PATH", path.as_str()), ("HOME", "/root"), ("DEBIAN_FRONTEND", "noninteractive")]);
    let proxy: Vec<_> = setup.proxy.iter().flat_map(|proxy| proxy.variables()).collect();
    command.envs(proxy.iter().map(|(name, value)| (name, value.expose())));
    let mut child = command
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .spawn()
        .context("cannot run systemd-run")?;
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut cancel = Cancel(if may_cancel { pid } else { None });
    let status = child.wait().await;
    cancel.0 = None;
    match status? {
        status if status.success() => Ok(()),
        status if status.code() == Some(LATE) => bail!("it did not finish within system.timeout, {limit}"),
        status => bail!("{status}"),
    }
}

/// Returns the last lines that the package manager has printed, without the proxy's login.
fn end_of_install_log(root: &Root, setup: &HostSetup) -> String {
    let log = std::fs::read(root.state(INSTALL_LOG)).unwrap_or_default();
    let mut said = process::last_lines(&String::from_utf8_lossy(&log), 3).replace('\n', "; ");
    let variables = setup.proxy.iter().flat_map(|proxy| proxy.variables());
    for (_, url) in variables.filter(|(_, value)| value.expose().contains('@')) {
        said = said.replace(url.expose(), "<the proxy>");
    }
    said.truncate(said.floor_char_boundary(600));
    said
}

fn is_present(need: &str) -> bool {
    process::find(need).is_some() || LIBRARY_FOLDERS.iter().any(|folder| Path::new(folder).join(need).exists())
}

async fn is_installed(package: &str, apt: bool) -> bool {
    let ask = |program, arguments: [&str; 2]| process::command(program, arguments.into_iter().chain([package]));
    let mut command =
        if apt { ask("dpkg-query", ["-Wf", "${db:Status-Status}"]) } else { ask("rpm", ["-q", "--whatprovides"]) };
    process::finish(&mut command, &[], Duration::from_secs(300))
        .await
        .is_ok_and(|state| !apt || state.starts_with("installed"))
}

pub(super) async fn install(root: &Root, setup: &HostSetup) -> Result<()> {
    let apt = process::find("apt-get").is_some();
    let needed =
        NEEDS.into_iter().filter(|(need, ..)| setup.needs.iter().any(|name| name == need) && !is_present(need));
    let mut missing: Vec<String> =
        needed.map(|(_, for_apt, for_dnf)| if apt { for_apt } else { for_dnf }.into()).collect();
    for package in &setup.packages {
        if !is_installed(package, apt).await {
            missing.push(package.clone());
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.iter().map(|name| shell_quote(name)).collect::<Vec<_>>().join(" ");
    // An unreachable package source, or an install that a power cut interrupted, need not stop this install.
    let script = if apt {
        format!(
            "dpkg --configure -a --force-confold || true\napt-get update -qq || true\n\
             apt-get install -qqy --no-install-recommends --no-remove -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold {names}"
        )
    } else {
        format!("dnf install -qy --setopt=install_weak_deps=False {names}")
    };
    if let Err(error) = run(root, setup, &script, INSTALL_LOG, false).await {
        bail!("cannot install {names}: {error:#}: {}", end_of_install_log(root, setup));
    }
    tracing::info!("installed {names}");
    Ok(())
}

fn hash(command: &str) -> Digest {
    Digest::of(command.as_bytes())
}

async fn commands(root: &Root, setup: &HostSetup) -> Result<()> {
    let path = root.state(PREPARED);
    let mut done = Prepared::load(&path).ok().flatten().unwrap_or_default();
    // Messages name a command by its number and not its text, since people put tokens into such commands.
    for (number, command) in (1..).zip(&setup.prepare) {
        if !done.commands.contains(&hash(command)) {
            if let Err(error) = run(root, setup, command, COMMAND_LOG, true).await {
                let log = root.state(COMMAND_LOG);
                bail!(
                    "command {number} of `prepare` failed ({error:#}); its output is in {} on the node",
                    log.display()
                );
            }
            done.commands.insert(hash(command));
            done.save(&path)?;
            tracing::info!("ran command {number} of `prepare`");
        }
    }
    record(root, setup).map(drop)
}

/// Records that exactly the commands in `setup` have succeeded. Returns whether the record had to be written.
pub(super) fn record(root: &Root, setup: &HostSetup) -> Result<bool> {
    Prepared { commands: setup.prepare.iter().map(|command| hash(command)).collect() }.save(&root.state(PREPARED))
}

/// Installs the packages and runs the user's commands. The commands may use the packages, or may be what makes them
/// installable, so a failed install is tried again after the commands.
pub(super) async fn prepare(root: Root, setup: HostSetup) -> Result<()> {
    // Turning swap off may be slow, so it is first done in this job. The pass only has to catch swap that comes back,
    // and it reports any failure.
    if setup.swap_off && !crate::facts::measure(&root, None).shared_kernel {
        let _ = run(&root, &setup, "swapoff --all", INSTALL_LOG, true).await;
    }
    let installed = install(&root, &setup).await;
    match (commands(&root, &setup).await, installed) {
        (Ok(()), Err(_)) if !setup.prepare.is_empty() => install(&root, &setup).await,
        (Err(error), Err(earlier)) => Err(anyhow!("{earlier:#}; then {error:#}")),
        (ran, installed) => ran.and(installed),
    }
}

/// Ends the user's commands with all that they started, and waits for an install, which must not be cut off.
pub(crate) async fn end(root: &Root) -> Result<()> {
    let stop = |scope: &str| process::run("systemctl", ["stop".into(), format!("{scope}*.scope")]);
    stop(SCOPES[0]).await?;
    let mut wait = process::command("flock", [root.state("prepare.lock").as_os_str(), "true".as_ref()]);
    process::finish(&mut wait, &[], Duration::from_secs(3600)).await?;
    stop(SCOPES[1]).await.map(drop)
}
