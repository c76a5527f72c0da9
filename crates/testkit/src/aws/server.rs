//! Starts and stops the moto process.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use kubestead_providers::artifacts::Cache;
use serde_json::json;

use crate::eventually;

const DEBIAN: &str = "136693071363";
const CANONICAL: &str = "099720109477";

/// The ID, owner, name, architecture and year of each machine image. The last has a name like Debian's but another
/// owner.
const IMAGES: [(&str, &str, &str, &str, u16); 6] = [
    ("ami-00000130", DEBIAN, "debian-13-amd64-20250811-2201", "x86_64", 2025),
    ("ami-00000131", DEBIAN, "debian-13-amd64-20260112-2355", "x86_64", 2026),
    ("ami-0000013a", DEBIAN, "debian-13-arm64-20260112-2355", "arm64", 2026),
    ("ami-00000120", DEBIAN, "debian-12-amd64-20260112-2355", "x86_64", 2026),
    ("ami-00002404", CANONICAL, "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20260115", "x86_64", 2026),
    ("ami-00000bad", "111111111111", "debian-13-amd64-20990101-1", "x86_64", 2099),
];

pub struct Server {
    pub port: u16,
    child: Child,
    folder: tempfile::TempDir,
}

impl Server {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let images = folder.path().join("images.json");
        let log = File::create(folder.path().join("log")).unwrap();
        let entries = IMAGES.map(|(id, owner, name, arch, year)| {
            json!({"ami_id": id, "owner_id": owner, "name": name, "architecture": arch, "public": true, "description": name,
                   "creation_date": format!("{year}-01-15T00:00:00.000Z"), "root_device_type": "ebs", "root_device_name": "/dev/xvda"})
        });
        fs::write(&images, json!(entries).to_string()).unwrap();
        // The moto on PATH is not used, because the proxy makes up for the gaps of one particular release.
        let tools = Cache::from_environment().unwrap().folder("test-tools");
        let mut command = Command::new(tools.join("bin/moto_server"));
        command.args(["--host", "127.0.0.1", "--port", "0"]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", folder.path());
        command.env("MOTO_AMIS_PATH", images).env("AWS_EC2_METADATA_DISABLED", "true");
        let child = command.spawn().expect("`scripts/setup --tests` provides moto");
        let mut server = Self { port: 0, child, folder };
        server.port = eventually("moto", || {
            let log = server.log();
            assert!(server.child.try_wait().unwrap().is_none(), "moto has ended: {log}");
            let rest = log.split_once("Running on http://127.0.0.1:").and_then(|(_, rest)| rest.split_once('\n'));
            rest.and_then(|(port, _)| port.parse().ok()).ok_or(log.clone())
        });
        server
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
