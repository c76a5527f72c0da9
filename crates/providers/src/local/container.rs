//! The OCI configuration of a machine.

use std::path::Path;

use anyhow::Result;
use kubestead_spec::{Name, layout};
use kubestead_sys::cgroups;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

/// The kubelet refuses to run unless these host-wide sysctls have these values, or it can set them. A file with the
/// expected value is therefore mounted over each of them.
const KUBELET_SETTINGS: &str = "vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
                                kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000";

/// Returns the script that runs as PID 1 and then executes systemd. It makes the mounts that runc refuses to make.
fn boot_script() -> String {
    let (cgroups, flags) = if cgroups::is_v2() {
        ("", "")
    } else {
        // If the cgroup root were writable, systemd would mount more hierarchies, and those belong to the shared
        // kernel.
        (
            "mount -o remount,ro /sys/fs/cgroup",
            "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1 systemd.unified_cgroup_hierarchy=0",
        )
    };
    format!(
        r#"mount -o bind /proc/sys /proc/sys
mount -o bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in {KUBELET_SETTINGS}; do
  path=/proc/sys/${{setting%=*}} cover=/run/cover.${{setting##*/}}
  [ -e "$path" ] || continue
  echo "${{setting#*=}}" >"$cover"
  mount -o bind "$cover" "$path"
done
{cgroups}
ln -sf null /dev/kmsg
mount --make-rshared /
exec /usr/lib/systemd/systemd {flags}"#
    )
}

/// Returns the calling process's capabilities, without those that affect the kernel that all machines share.
fn capabilities() -> Result<Vec<String>> {
    use CapabilitySet as C;
    let shared = C::SYS_MODULE
        | C::SYS_BOOT
        | C::SYS_TIME
        | C::SYS_RAWIO
        | C::SYS_RESOURCE
        | C::SYSLOG
        | C::AUDIT_CONTROL
        | C::AUDIT_READ
        | C::MAC_ADMIN;
    let permitted = rustix::thread::capabilities(None)?.permitted;
    Ok(permitted.difference(shared).iter_names().map(|(name, _)| format!("CAP_{name}")).collect())
}

pub(super) fn config(node: &Name, cgroup: &str, (seed, seed_at): (&Path, &str), resolvers: &Path) -> Result<Value> {
    let special = |at: &str, kind: &str, options: &[&str]| json!({"destination": at, "type": kind, "source": kind, "options": options});
    let bind = |at: &str, from: &Path, access: &str| json!({"destination": at, "type": "bind", "source": from, "options": ["bind", access]});
    let capabilities = capabilities()?;
    Ok(json!({
        "ociVersion": "1.0.2",
        "hostname": node,
        "root": {"path": "rootfs"},
        "process": {
            "args": ["sh", "-ec", boot_script()],
            "cwd": "/",
            "env": ["container=kubestead", "HOME=/root", format!("PATH={}", layout::SYSTEM_PATH)],
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "mounts": [
            special("/proc", "proc", &[]),
            special("/sys", "sysfs", &["ro"]),
            special("/sys/fs/cgroup", "cgroup", &["rw"]),
            special("/dev", "tmpfs", &["mode=755"]),
            special("/dev/pts", "devpts", &["newinstance", "ptmxmode=0666", "gid=5", "mode=620"]),
            special("/dev/shm", "tmpfs", &[]),
            special("/run", "tmpfs", &["mode=755"]),
            // `/var/lib` is a bind mount, because containerd cannot put its overlays on top of another overlay.
            bind("/var/lib", "var-lib".as_ref(), "rw"),
            bind(seed_at, seed, "ro"),
            bind("/etc/resolv.conf", resolvers, "ro"),
        ],
        "linux": {
            // `wireguard-go` needs this device if the kernel has no WireGuard.
            "devices": [{"path": "/dev/net/tun", "type": "c", "major": 10, "minor": 200, "fileMode": 0o666}],
            // The path is relative, so that a machine stays within the cgroup limits of the calling process.
            "cgroupsPath": cgroup,
            "resources": {"devices": [{"allow": true, "access": "rwm"}]},
            "namespaces": (["cgroup", "ipc", "mount", "network", "pid", "uts"].map(|kind| json!({"type": kind}))),
        },
    }))
}
