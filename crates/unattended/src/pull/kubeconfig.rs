//! An administrator's kubeconfig that a group of the host's users can read. It is kept in `/run`, which is in memory,
//! and is renewed before it expires.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_pki::Secrets;
use kubestead_spec::{Diagnostic, yaml};
use kubestead_sys::{files, process};

use super::admin_access;

pub(super) const PATH: &str = "/run/kubestead-admin/kubeconfig";
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
const FOR_GROUP: u32 = 0o640;

pub(super) async fn group_id(group: &str) -> Result<u32> {
    let id = |table: &str| {
        table.lines().find_map(|line| line.strip_prefix(group)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok())
    };
    if let Some(id) = id(&std::fs::read_to_string("/etc/group").unwrap_or_default()) {
        return Ok(id);
    }
    let entry = process::run("getent", ["group", "--", group]).await.unwrap_or_default();
    id(&entry).with_context(|| {
        Diagnostic::new(format!("there is no group {group:?}"), "make it, or correct --kubeconfig-group")
    })
}

struct Issued {
    text: String,
    revision: String,
    /// The period from the kubeconfig's issue to its renewal. A time before its start means that the clock was set
    /// back.
    current: std::ops::Range<Timestamp>,
}

#[derive(Default)]
pub(super) struct Kubeconfig(Option<Issued>);

impl Kubeconfig {
    pub fn keep(&mut self, path: &Path, secrets: &Secrets, group: u32, now: Timestamp) -> Result<()> {
        let issued = match self.0.take().filter(|old| old.current.contains(&now) && old.revision == secrets.revision())
        {
            Some(old) => old,
            None => {
                let (config, renew_at) = admin_access::on_node(secrets, LIFETIME)?;
                Issued { text: yaml::to_string(&config), revision: secrets.revision(), current: now..renew_at }
            }
        };
        let text = &self.0.insert(issued).text;
        if files::holds(path, text.as_bytes(), FOR_GROUP) && path.metadata()?.gid() == group {
            return Ok(());
        }
        files::write_with(path, FOR_GROUP, |mut file| {
            std::os::unix::fs::fchown(file, None, Some(group))?;
            std::io::Write::write_all(&mut file, text.as_bytes())
        })
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn it_stays_until_it_is_due_and_comes_back_when_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let now = Timestamp::now();
        let path = folder.path().join("kubeconfig");
        let group = folder.path().metadata().unwrap().gid();
        let secrets = Secrets::generate(&"a".parse().unwrap(), now).unwrap();
        let mut kubeconfig = Kubeconfig::default();
        let mut after = |hours| {
            kubeconfig.keep(&path, &secrets, group, now + SignedDuration::from_hours(hours)).unwrap();
            std::fs::read_to_string(&path).unwrap()
        };
        let first = after(0);
        assert_eq!(path.metadata().unwrap().mode() & 0o777, FOR_GROUP);
        std::fs::write(&path, "damaged").unwrap();
        assert_eq!(after(6), first);
        assert_ne!(after(20), first, "it is renewed hours before its end");
    }
}
