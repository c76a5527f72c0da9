//! Turns a bare host into a cloud's image, and writes the seed that cloud-init reads at the first boot.

use std::fs;
use std::path::Path;

use serde_json::json;

/// The packages that a cloud's image has in addition to those of [`Servers`](crate::Servers).
pub const CLOUD_PACKAGES: &[&str] = &["cloud-init", "e2fsprogs", "xfsprogs"];

/// This command runs a machine's `Fittings` script. The lock keeps a boot and a change from running it at the same
/// time.
pub(crate) const FIT: &str = "flock /run/fittings.lock sh -e /var/lib/fittings";

/// These cloud-init settings allow only NoCloud, so no metadata address is contacted. They leave out the modules that
/// need a real machine or a network.
const CLOUD_INIT: &str = "\
datasource_list: [NoCloud]
network: {config: disabled}
preserve_hostname: true
users: []
disable_root: false
ssh_genkeytypes: [ecdsa, ed25519]
cloud_init_modules: [bootcmd, write_files, users_groups, ssh, set_passwords]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts_user]
";

/// Turns a root file system into a cloud's image. The files in `root` are hard links into the cache, so they may be
/// removed or added but never rewritten.
pub(super) fn prepare(root: &Path) {
    fs::remove_file(root.join("etc/cloud/cloud-init.disabled")).unwrap();
    for entry in fs::read_dir(root.join("etc/ssh")).unwrap().flatten() {
        if entry.file_name().to_string_lossy().starts_with("ssh_host_") {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    fs::write(root.join("etc/cloud/cloud.cfg.d/99-test.cfg"), CLOUD_INIT).unwrap();

    let unit = format!(
        "[Unit]\nDefaultDependencies=no\nBefore=local-fs-pre.target sysinit.target cloud-init-local.service\n\
         ConditionPathExists=/var/lib/fittings\n[Service]\nType=oneshot\nExecStart={FIT}\n"
    );
    let units = root.join("etc/systemd/system");
    let wanted = root.join("etc/systemd/system/sysinit.target.wants");
    fs::write(units.join("fittings.service"), unit).unwrap();
    fs::create_dir_all(&wanted).unwrap();
    std::os::unix::fs::symlink("../fittings.service", wanted.join("fittings.service")).unwrap();
}

pub struct Seed<'a> {
    pub hostname: &'a str,
    pub user_data: &'a str,
    /// Lines for root's `authorized_keys`, as a cloud passes them beside the user data.
    pub root_keys: &'a [String],
}

impl Seed<'_> {
    pub(super) fn write(&self, disk: &Path) {
        let seed = disk.join("var-lib/cloud/seed/nocloud");
        let etc = disk.join("upper/etc");
        let name = self.hostname;
        fs::create_dir_all(&seed).unwrap();
        let meta = json!({"instance-id": name, "local-hostname": name, "public-keys": self.root_keys});
        fs::write(seed.join("meta-data"), meta.to_string()).unwrap();
        fs::write(seed.join("user-data"), self.user_data).unwrap();
        fs::write(etc.join("hostname"), format!("{name}\n")).unwrap();
        fs::write(etc.join("hosts"), format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n")).unwrap();
    }
}
