//! Builds the Debian root file system that the machines share. Each machine has its own overlay on top of it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_spec::Digest;
use kubestead_spec::lock::Arch;
use kubestead_sys::{files, process};

use crate::artifacts::{Cache, DEADLINE, SUITE, finish_mmdebstrap};
use crate::paths::make_private_folder;

pub(super) const FOLDER: &str = "root";

/// The Debian packages of a machine. iptables is for the portmap plugin. The last three are for people who debug inside
/// a machine.
const PACKAGES: &str = "systemd,systemd-sysv,dbus,nftables,iptables,conntrack,libseccomp2,ca-certificates,\
    wireguard-tools,wireguard-go,iproute2,procps,curl";

/// The script that customises the new root. It masks the units that would change the kernel that all machines share, or
/// contact outside servers.
const CUSTOMISE: &str = r#"
cd "$1"
for unit in systemd-sysctl.service systemd-modules-load.service modprobe@.service systemd-binfmt.service \
    systemd-pstore.service systemd-random-seed.service systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount sys-fs-fuse-connections.mount \
    dev-hugepages.mount getty.target getty-static.service console-getty.service systemd-logind.service \
    apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service fstrim.timer \
    ldconfig.service systemd-firstboot.service systemd-sysusers.service systemd-journal-catalog-update.service; do
  ln -sf /dev/null "etc/systemd/system/$unit"
done
rm -f etc/systemd/system/multi-user.target.wants/etcd.service etc/systemd/system/multi-user.target.wants/containerd.service
[ ! -d etc/cloud ] || touch etc/cloud/cloud-init.disabled
mkdir -p etc/systemd/journald.conf.d
printf '[Journal]\nReadKMsg=no\nAudit=\nSystemMaxUse=200M\n' >etc/systemd/journald.conf.d/container.conf
"#;

/// Moves the package database out of `/var/lib`, because each machine gets its own copy of that folder.
fn slim(root: &Path) -> std::io::Result<()> {
    fs::rename(root.join("var/lib/dpkg"), root.join("usr/lib/dpkg-database"))?;
    std::os::unix::fs::symlink("/usr/lib/dpkg-database", root.join("var/lib/dpkg"))?;
    files::optional(fs::remove_file(root.join("etc/resolv.conf")))?;
    fs::write(root.join("etc/resolv.conf"), "")
}

fn include(extra: &[&str]) -> String {
    [&[PACKAGES], extra].concat().join(",")
}

/// Returns the root file system's path in the cache. The path changes with the packages and with `CUSTOMISE`.
pub(super) fn cached(cache: &Cache, extra: &[&str]) -> PathBuf {
    let recipe = Digest::of(format!("{}{CUSTOMISE}", include(extra)).as_bytes()).short();
    cache.folder("rootfs").join(format!("{SUITE}-{}-{recipe}", Arch::OURS))
}

async fn build(cache: &Cache, extra: &[&str], target: &Path) -> Result<()> {
    let scratch = cache.scratch()?;
    make_private_folder(&cache.folder("rootfs"))?;
    let root = scratch.path().join("root");
    let mut command = process::command("unshare", ["--mount", "mmdebstrap", "--quiet", "--variant=minbase"]);
    command
        .args([format!("--include={}", include(extra)), format!("--customize-hook=set -e{CUSTOMISE}")])
        .arg(SUITE)
        .arg(&root);
    finish_mmdebstrap(&mut command).await.context("cannot build the machines' root file system")?;
    slim(&root)?;
    rustix::fs::syncfs(File::open(&root)?)?;
    // Another run may have built it meanwhile.
    fs::rename(&root, target).or_else(|error| if target.exists() { Ok(()) } else { Err(error.into()) })
}

/// Gives a cluster its own copy of the root file system, so that the cache can be deleted while the cluster exists.
/// Hard links make the copy cheap.
pub(super) async fn provide(cache: &Cache, extra: &[&str], cluster: &Path) -> Result<()> {
    let from = cached(cache, extra);
    let new = cluster.join(".root.new");
    let to = cluster.join(FOLDER);
    if to.exists() {
        return Ok(());
    }
    if !from.exists() {
        build(cache, extra, &from).await?;
    }
    // A killed run's `cp` may still be writing, and holds this lock until it is done.
    let lock = cluster.join(".root.lock");
    let script = r#"rm -rf --one-file-system "$2"; cp -al "$1" "$2" 2>/dev/null || { rm -rf --one-file-system "$2"; cp -a "$1" "$2"; sync -f "$2"; }"#;
    let arguments = [
        lock.as_os_str(),
        OsStr::new("sh"),
        OsStr::new("-ec"),
        OsStr::new(script),
        OsStr::new("sh"),
        from.as_os_str(),
        new.as_os_str(),
    ];
    process::finish(&mut process::command("flock", arguments), &[], DEADLINE)
        .await
        .context("cannot copy the machines' root file system")?;
    fs::rename(&new, &to)?;
    Ok(files::sync_parent(&to)?)
}
