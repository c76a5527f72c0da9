//! A stock Debian server in a virtual machine: its own kernel, cgroup v2, and swap.
//!
//! It is emulated in software, so it also stands for a slow host. Its only link is sshd on a loopback port.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use kubestead_providers::artifacts::Cache;
use serde_json::json;

use crate::{Background, Cluster, Output, eventually, run};

const PACKAGES: &str =
    "linux-image-cloud-amd64,systemd-sysv,udev,dbus,openssh-server,iproute2,nftables,iptables,runc,procps";

pub struct VirtualMachine {
    power: Option<Background>,
    port: u16,
    folder: tempfile::TempDir,
}

fn root() -> PathBuf {
    let root = Cache::from_environment().unwrap().folder("vm").join("root");
    let script = r#"[ -d "$0" ] && exit; mkdir -p "${0%/*}"; rm -rf --one-file-system "$0.new"
        unshare --mount setsid --wait mmdebstrap --quiet --include="$1" trixie "$0.new"; mv "$0.new" "$0""#;
    run(Command::new("sh").args(["-ec", script]).arg(&root).arg(PACKAGES), &[]).ok();
    root
}

impl VirtualMachine {
    pub fn boot() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = r#"cp -a "$0" root; ssh-keygen -qt ed25519 -N '' -f key; install -Dm600 key.pub root/root/.ssh/authorized_keys
            printf '/dev/vda / ext4 defaults 0 1\n/dev/vdb none swap sw 0 0\n' >root/etc/fstab; : >root/etc/resolv.conf
            printf '[Match]\nName=en*\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' >root/etc/systemd/network/lan.network
            chroot root systemctl --quiet enable systemd-networkd
            mkfs.ext4 -q -d root disk 20G; rm -rf root; truncate -s 256M swap; chmod 600 swap; mkswap -q swap"#;
        run(Command::new("sh").current_dir(&folder).args(["-ec", script]).arg(root()), &[]).ok();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut machine = Self { power: None, port, folder };
        machine.restore_power(&[]);
        machine
    }

    /// Boots the machine and waits for its sshd. `options` are more arguments for qemu.
    pub fn restore_power(&mut self, options: &[&str]) {
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(&self.folder)
            .args("-accel tcg,thread=multi -cpu max -smp 2 -m 4G -display none -serial file:console".split(' '));
        qemu.args(["-drive", "file=disk,format=raw,if=virtio", "-drive", "file=swap,format=raw,if=virtio"])
            .args(options);
        qemu.args(["-nic", &format!("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{}-:22", self.port)]);
        qemu.arg("-kernel").arg(root().join("vmlinuz")).arg("-initrd").arg(root().join("initrd.img"));
        self.power = Some(Background::start(qemu.args(["-append", "root=/dev/vda console=ttyS0"])));
        eventually("the virtual machine's sshd", || self.on("true").result());
    }

    /// Cuts the power, so that whatever the guest has not written to its disk is lost.
    pub fn cut_power(&mut self) {
        self.power = None;
    }

    pub fn feed(&self, script: &str, input: &[u8]) -> Output {
        let mut ssh = Command::new("ssh");
        ssh.current_dir(&self.folder).args(["-F", "/dev/null", "-i", "key", "-p", &self.port.to_string()]);
        ssh.args([
            "-oStrictHostKeyChecking=accept-new",
            "-oUserKnownHostsFile=known_hosts",
            "-oConnectTimeout=30",
            "-oBatchMode=yes",
        ]);
        run(ssh.args(["root@127.0.0.1", &format!("set -e; {script}")]), input)
    }

    pub fn on(&self, script: &str) -> Output {
        self.feed(script, &[])
    }

    /// Returns a user's folder whose cluster file has this machine as its only host, with every timeout at its default.
    pub fn cluster(&self, program: impl Into<PathBuf>) -> Cluster {
        let ssh = json!({"user": "root", "port": self.port, "keyFile": self.folder.path().join("key"), "configFile": "ssh_config"});
        let mut cluster = Cluster::new(
            program,
            json!({"provider": {"local": null, "ssh": ssh}, "controlPlane": {"hosts": [{"address": "127.0.0.1"}]}}),
        );
        std::fs::write(cluster.path("ssh_config"), "UserKnownHostsFile /dev/null\n").unwrap();
        cluster.environment.insert("KUBESTEAD_TIMEOUT", "10m".into());
        cluster
    }
}
