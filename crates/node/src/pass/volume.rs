//! Formats and mounts a pool's volume, and grows it with its device. Only a new or blank volume is formatted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kubestead_spec::cluster::Volume;
use kubestead_spec::node::Component;
use kubestead_spec::roster::InCloud;
use kubestead_sys::files::{self, Record};
use kubestead_sys::process;
use serde::{Deserialize, Serialize};

use super::{Drift, Findings};
use crate::Root;

const FORMATTED: &str = "formatted.json";
const FSTAB: &str = "/etc/fstab";
/// The mount option that marks our line in `/etc/fstab`.
const MARK: &str = "x-kubestead";
/// Every partition table and file system has data within this many bytes of the start or the end of its device.
const EDGE: u64 = 1 << 20;

/// The devices that have had a file system on this machine.
#[derive(Default, Serialize, Deserialize)]
struct Formatted {
    devices: BTreeSet<String>,
}

impl Record for Formatted {
    const FORMAT: u32 = 1;
}

#[derive(Default)]
pub(super) struct Mount {
    /// The size of the device when its file system was last grown.
    grown_to: u64,
}

fn is_mounted(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|meta| meta.dev()).ok();
    device(path).is_some() && device(path) != device(&path.join(".."))
}

async fn run(program: &str, arguments: &[&str]) -> Result<String> {
    process::finish(&mut process::command(program, arguments), &[], process::QUICK).await
}

fn is_blank(device: &str, size: u64) -> Result<bool> {
    let mut file = File::open(device)?;
    let mut edge = vec![0; EDGE as usize];
    for start in [0, size.saturating_sub(EDGE)] {
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut edge))?;
        if edge.iter().any(|byte| *byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the type of the device's file system. `None` means that `blkid` has read the device and found no signature
/// of any kind.
async fn format_of(device: &str) -> Result<Option<String>> {
    match run("blkid", &["--probe", "--match-tag=TYPE", "--output=value", device]).await {
        Err(error)
            if error
                .downcast_ref::<process::Failed>()
                .is_some_and(|failed| failed.status.code() == Some(2) && failed.said.is_empty()) =>
        {
            Ok(None)
        }
        found => Ok(Some(found?.trim().into())),
    }
}

/// Maintains our line in `/etc/fstab`, from which systemd mounts the volume at boot, before the kubelet starts. A line
/// for another mount point is removed once that has been unmounted. Returns whether the file changed.
async fn keep_fstab(wanted: Option<(&str, &Volume)>) -> Result<bool> {
    let found = files::optional(fs::read_to_string(FSTAB))?.unwrap_or_default();
    let (ours, theirs): (Vec<&str>, Vec<&str>) =
        found.lines().partition(|line| line.contains(MARK) && !line.starts_with('#'));
    let options = format!("nofail,x-systemd.before={},x-systemd.device-timeout=30s,{MARK}", Component::Kubelet.unit());
    let line = wanted.map(|(device, volume)| format!("{device} {} auto {options} 0 0", volume.path));
    if ours == Vec::from_iter(line.as_deref()) {
        return Ok(false);
    }
    for old in ours
        .iter()
        .filter_map(|line| line.split_whitespace().nth(1))
        .filter(|old| wanted.is_none_or(|(_, volume)| volume.path != *old))
    {
        if is_mounted(old.as_ref()) {
            run("umount", &[old]).await.with_context(|| format!("cannot unmount {old}"))?;
        }
        let _ = run("chattr", &["-i", old]).await;
    }
    files::write(
        FSTAB.as_ref(),
        theirs.into_iter().chain(line.as_deref()).flat_map(|line| [line, "\n"]).collect::<String>(),
        files::PUBLIC,
    )
    .map(|()| true)
}

impl Mount {
    /// Returns false while the node lacks a volume that it should have.
    pub async fn keep(
        &mut self,
        root: &Root,
        volume: Option<&Volume>,
        cloud: &InCloud,
        findings: &mut Findings,
    ) -> bool {
        let kept = match volume {
            Some(volume) => self.mount(root, volume, cloud, findings).await,
            None => keep_fstab(None).await.map(drop),
        };
        findings.attempt(kept.context("the volume"));
        volume.is_none_or(|volume| is_mounted(volume.path.as_ref()))
    }

    async fn mount(&mut self, root: &Root, volume: &Volume, cloud: &InCloud, findings: &mut Findings) -> Result<()> {
        if !is_mounted(volume.path.as_ref()) {
            files::make_folder(volume.path.as_ref())?;
            ensure!(
                files::list(volume.path.as_ref())?.is_empty(),
                "mounting it would hide what is in {}; move that away",
                volume.path
            );
            // An immutable mount point keeps writes off the machine's own disk while the volume is not mounted. The
            // error is ignored, because not every file system supports the attribute.
            let _ = run("chattr", &["+i", &volume.path]).await;
        }
        let device = cloud.volume.as_deref().context("the node has none yet")?;
        let path = Path::new(&volume.path);
        let is_plain = device.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        ensure!(is_plain && device.starts_with("/dev/"), "{device:?} is no device");
        let size = File::open(device)
            .and_then(|mut file| file.seek(SeekFrom::End(0)))
            .with_context(|| format!("{device} has not appeared"))?;
        if !is_mounted(path) {
            let record = root.state(FORMATTED);
            let mut formatted = Formatted::load(&record)?.unwrap_or_default();
            if format_of(device).await?.is_none() {
                // A new volume need not be blank, because an encrypted one reads as random data.
                let is_new = cloud.volume_is_own && !formatted.devices.contains(device);
                ensure!(
                    is_new || is_blank(device, size)?,
                    "{device} has been in use and shows no file system, so it is left as it is; repair or format it"
                );
                run(&format!("mkfs.{}", volume.format.name()), &["-q", device]).await?;
                tracing::info!("formatted {device}");
            }
            formatted.devices.insert(device.into());
            formatted.save(&record)?;
            run("mount", &[device, &volume.path]).await?;
            findings.changed(Drift::Kernel, format!("mounted {}", volume.path));
        }
        ensure!(
            path.metadata()?.dev() == Path::new(device).metadata()?.rdev(),
            "something else is mounted at {}",
            volume.path
        );
        findings.wrote(FSTAB, keep_fstab(Some((device, volume))).await);
        if size != self.grown_to {
            match format_of(device).await?.as_deref() {
                Some("xfs") => run("xfs_growfs", &[&volume.path]).await.map(drop)?,
                Some("ext4") => run("resize2fs", &[device]).await.map(drop)?,
                _ => {}
            }
            self.grown_to = size;
        }
        if size < u64::from(volume.size) * 1_000_000_000 {
            // A SCSI disk may have to be asked for its new size.
            let name = fs::canonicalize(device)?.file_name().unwrap_or_default().to_owned();
            let _ = fs::write(Path::new("/sys/class/block").join(name).join("device/rescan"), "1");
            bail!("{device} has not grown to {} GB yet", volume.size);
        }
        Ok(())
    }
}
