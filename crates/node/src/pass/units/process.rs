//! Asks the kernel what a unit's main process is doing, and kills one that is hung.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_spec::node::Component;
use kubestead_sys::files;
use rustix::process::{Pid, Signal, kill_process};

use super::hang::{Activity, Halt};
use crate::{Root, systemd};

const CGROUPS: &str = "/sys/fs/cgroup";
/// Linux counts processor time for programs in this unit, on both architectures.
const MILLISECONDS_PER_TICK: u64 = 10;
const THAW: Duration = Duration::from_secs(1);

/// A frozen cgroup.
enum Freezer {
    V1,
    /// The path is that of the cgroup's folder.
    V2(PathBuf),
}

/// Returns the state and the processor time from a `stat` file. The program's name comes first and may hold anything.
fn parse_stat(stat: &str) -> Option<(char, Duration)> {
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let milliseconds = (ticks(11)? + ticks(12)?) * MILLISECONDS_PER_TICK;
    Some((fields.first()?.chars().next()?, Duration::from_millis(milliseconds)))
}

fn freezer(root: &Root, pid: u32) -> Option<Freezer> {
    let has_line =
        |path: &str, wanted: &[&str]| root.read(path).is_ok_and(|text| text.lines().any(|line| wanted.contains(&line)));
    root.read(&format!("/proc/{pid}/cgroup")).ok()?.lines().find_map(|line| {
        match line.split_once(':')?.1.split_once(':')? {
            ("freezer", path) => has_line(&format!("{CGROUPS}/freezer{path}/freezer.state"), &["FROZEN", "FREEZING"])
                .then_some(Freezer::V1),
            // Beside the hierarchies of v1, the one of v2 is mounted at `unified`.
            ("", path) => [format!("{CGROUPS}{path}"), format!("{CGROUPS}/unified{path}")]
                .into_iter()
                .find(|folder| has_line(&format!("{folder}/cgroup.events"), &["frozen 1"]))
                .map(|folder| Freezer::V2(root.at(folder))),
            _ => None,
        }
    })
}

/// Returns `None` if the process has gone.
pub(super) fn activity(root: &Root, pid: u32) -> Option<Activity> {
    let stat = |folder: &str| parse_stat(&root.read(&format!("{folder}/stat")).ok()?);
    let (state, cpu_time) = stat(&format!("/proc/{pid}"))?;
    let halt = if state == 'T' { Some(Halt::Stopped) } else { freezer(root, pid).map(|_| Halt::Frozen) };
    let threads = files::list(&root.at(format!("/proc/{pid}/task"))).ok()?;
    let wants_to_run =
        threads.iter().any(|thread| matches!(stat(&format!("/proc/{pid}/task/{thread}")), Some(('R' | 'D', _))));
    Some(Activity { halt, wants_to_run, cpu_time })
}

/// Kills a unit's main process, which systemd then starts again. A hung process would not act on a request to stop.
/// The unit's other processes stay, because those of a runtime hold the pods.
pub(super) async fn kill(root: &Root, component: Component, pid: u32) -> Result<()> {
    match freezer(root, pid) {
        // A frozen process on v1 dies only once it is thawed. Moving it out thaws no other process.
        Some(Freezer::V1) => fs::write(root.at(CGROUPS).join("freezer/cgroup.procs"), pid.to_string())?,
        // The new process would start frozen, and systemd starts none in a unit that it has frozen itself. Its error is
        // ignored, because it cannot thaw what someone else has frozen.
        Some(Freezer::V2(folder)) => {
            let _ = tokio::time::timeout(THAW, systemd::thaw(component)).await;
            fs::write(folder.join("cgroup.freeze"), "0")?;
        }
        None => {}
    }
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).context("the unit has no process")?;
    Ok(kill_process(pid, Signal::KILL)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_read_from_the_kernels_files() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let write = |path: &str, text: &str| files::write(&root.at(path), text, files::PUBLIC).unwrap();
        let stat = |state: char| format!("7 (a) T (b) {state} 1 7 7 0 -1 4194560 9 0 0 0 150 50 3 3 20 0 2\n");
        let seen = || activity(&root, 7).map(|seen| (seen.halt, seen.wants_to_run, seen.cpu_time.as_secs()));
        assert_eq!(seen(), None);
        write("/proc/7/stat", &stat('S'));
        write("/proc/7/task/7/stat", &stat('S'));
        write("/proc/7/cgroup", "4:freezer:/ice\n0::/system.slice/a.service\n");
        assert_eq!(seen(), Some((None, false, 2)));
        write("/proc/7/task/8/stat", &stat('D'));
        assert_eq!(seen(), Some((None, true, 2)));
        for (path, frozen, thawed) in [
            ("/sys/fs/cgroup/freezer/ice/freezer.state", "FROZEN\n", "THAWED\n"),
            ("/sys/fs/cgroup/system.slice/a.service/cgroup.events", "populated 1\nfrozen 1\n", "frozen 0\n"),
        ] {
            write(path, frozen);
            assert_eq!(seen().unwrap().0, Some(Halt::Frozen));
            write(path, thawed);
            assert_eq!(seen().unwrap().0, None);
        }
        write("/proc/7/stat", &stat('T'));
        assert_eq!(seen().unwrap().0, Some(Halt::Stopped));
    }
}
