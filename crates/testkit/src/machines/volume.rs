//! A volume is a sparse file behind a loop device. The device is released when this process ends, however it ends.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::run;

/// This script holds a loop device open until its standard input ends. Detaching an open device only marks it for
/// removal at its last close. Before it exits, the script removes the device node from the hosts that still run,
/// because the device's number may next be given to somebody else.
const HOLD: &str = r#"
device=$(losetup --find --show "$1")
exec 3<"$device"
losetup --detach "$device"
trap '' PIPE
echo "$device" || true
cat >/dev/null
for host in "$2"/machines/*; do
  runc --root "$host/runc" exec "${host##*/}" rm -f "$device" 2>/dev/null 3<&- || true
done"#;

#[derive(Clone, PartialEq)]
pub(super) struct Device {
    pub node: String,
    pub major: u32,
    pub minor: u32,
}

pub(super) struct Volume {
    pub device: Device,
    file: PathBuf,
    holder: Child,
}

impl Volume {
    pub fn new(file: PathBuf, bytes: u64, run_folder: &Path) -> Self {
        File::create_new(&file).unwrap().set_len(bytes).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", HOLD, "sh"]).arg(&file).arg(run_folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        // In its own process group, the script survives an interrupt for long enough to clean up.
        let mut holder = command.process_group(0).spawn().unwrap();
        let node = BufReader::new(holder.stdout.take().unwrap()).lines().next().expect("a loop device").unwrap();
        let number = fs::metadata(&node).unwrap().rdev();
        let device = Device { node, major: rustix::fs::major(number), minor: rustix::fs::minor(number) };
        Self { device, file, holder }
    }

    pub fn grow(&mut self, bytes: u64) {
        let file = File::options().write(true).open(&self.file).unwrap();
        if bytes > file.metadata().unwrap().len() {
            file.set_len(bytes).unwrap();
            run(Command::new("losetup").args(["--set-capacity", &self.device.node]), &[]).ok();
        }
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        // Waiting closes the script's standard input, which ends the script.
        let _ = self.holder.wait();
        let _ = fs::remove_file(&self.file);
    }
}
