//! Forges a real cluster's certificates, so that they are as old as a test needs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubestead_kubeapi::Credential;
use kubestead_pki::{Certificate, Key, Profile, Secrets};
use kubestead_spec::Secret;
use kubestead_spec::node::{Authority, Leaf};

use crate::Cluster;

const LEAVES: [&[Leaf]; 2] = [&Leaf::EVERY_NODE, &Leaf::CONTROL_PLANE];

/// Returns a client certificate and its key. The certificate is valid for a day.
pub fn credential(secrets: &Secrets, authority: Authority, group: Option<&str>) -> Credential {
    let key = Key::generate().unwrap();
    let signer = secrets.signer(authority).unwrap();
    let certificate =
        signer.sign(&Profile::client("witness", group), &key.public(), Timestamp::now(), Duration::from_secs(86_400));
    Credential { certificate: certificate.unwrap(), key: key.pem().clone() }
}

impl Cluster {
    /// Returns the path on this machine of a local node's file. Write there only while the node is off.
    pub fn on_disk(&self, node: &str, path: &str) -> PathBuf {
        let disk = PathBuf::from("/var/lib/kubestead-local").join(&self.name).join("machines").join(self.node(node));
        match path.strip_prefix("/var/lib/") {
            Some(rest) => disk.join("var-lib").join(rest),
            None => disk.join("upper").join(&path[1..]),
        }
    }

    pub fn leaf(&self, node: &str, leaf: Leaf) -> Certificate {
        Certificate::parse(&self.on(node, &format!("cat {}", leaf.cert_path())).ok()).unwrap()
    }

    /// Returns `pem` with a certificate that is as old as the cluster and expires after `seconds_left` seconds.
    pub fn aged(&self, leaf: Leaf, pem: &str, seconds_left: i64) -> String {
        let old = Certificate::parse(pem).unwrap();
        let signer = self.secrets().signer(leaf.authority()).unwrap();
        let issued = signer.certificate.not_before;
        let end = Timestamp::now() + SignedDuration::from_secs(seconds_left);
        let lifetime = Duration::try_from(end.duration_since(issued)).unwrap();
        let new = signer.sign(&old.profile, &old.key, issued, lifetime).unwrap();
        let has_key = Key::parse(&Secret::new(pem)).is_ok();
        new + if has_key { &pem[pem.rfind("-----BEGIN").unwrap()..] } else { "" }
    }

    /// Replaces a node's leaf certificates with expired ones. The node must be off.
    pub fn expire_leaves(&self, node: &str) {
        for leaf in LEAVES[..1 + usize::from(node.starts_with("cp"))].concat() {
            let path = self.on_disk(node, &leaf.cert_path());
            let path = fs::read_link(&path).map_or(path, |target| self.on_disk(node, target.to_str().unwrap()));
            fs::write(&path, self.aged(leaf, &fs::read_to_string(&path).unwrap(), -30)).unwrap();
        }
    }
}
