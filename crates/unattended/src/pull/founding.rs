//! Distinguishing a first boot from hosts that have lost their disks, by evidence that is kept outside those disks.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use kubestead_engine::workspace::read_cluster;
use kubestead_pki::Secrets;
use kubestead_spec::node::Authority;
use kubestead_spec::{ClusterId, Diagnostic};
use kubestead_sys::files;

/// The age up to which secrets count as new. Secrets are made to be used, so older ones have most likely had a cluster.
const NEW_SECRETS: SignedDuration = SignedDuration::from_hours(7 * 24);
const RESTORE: &str = "bring the control plane's disks back, or run `kubestead restore`";

fn mark(file: &Path) -> PathBuf {
    file.with_file_name("cluster.founded")
}

/// Writes a marker beside the cluster file to record that its cluster has served. A failure is only logged, since that
/// folder may be read-only, as on NixOS.
pub(super) fn remember(file: &Path, cluster: ClusterId) {
    if let Err(error) = files::ensure(&mark(file), format!("{cluster}\n"), files::PUBLIC) {
        tracing::debug!("cannot note that the cluster has been founded: {error:#}");
    }
}

/// Fails if this host's marker says that the cluster has been founded. `cluster` is `None` for a host that would make
/// new secrets itself, and then a marker for any cluster counts.
pub(super) fn require_no_mark(file: &Path, cluster: Option<ClusterId>) -> Result<()> {
    let Some(noted) = files::read(&mark(file))? else { return Ok(()) };
    if cluster.is_some_and(|cluster| noted.trim_ascii() != cluster.to_string().as_bytes()) {
        return Ok(());
    }
    bail!(Diagnostic::new(
        format!("the control plane is blank, but {0} says that the cluster has been founded", mark(file).display()),
        format!("{RESTORE}; for a new and empty cluster, remove {0} on each control-plane host", mark(file).display())
    ))
}

/// Fails if the secrets are not new, unless the file explicitly sets `provider.pull.mayFound` to true.
pub(super) fn require_new_secrets(file: &Path, secrets: &Secrets, now: Timestamp) -> Result<()> {
    // The etcd CA gives the age of the secrets, since the other CAs may be the user's own, and of any age.
    let made = secrets.signer(Authority::Etcd)?.certificate.not_before;
    ensure!(
        now.duration_since(made) < NEW_SECRETS
            || read_cluster(file)?.as_written()["spec"]["provider"]["pull"]["mayFound"] == true,
        Diagnostic::new(
            format!("the control plane is blank, but its secrets are from {made:.0}, so they may have had a cluster"),
            format!("{RESTORE}; for a new and empty cluster, make new secrets, or set provider.pull.mayFound to true")
        )
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_hosts_found_only_with_new_secrets_that_have_never_served() {
        let folder = tempfile::tempdir().unwrap();
        let now = Timestamp::now();
        let file = folder.path().join("cluster.yaml");
        let write = |pull: &str| {
            let head = "apiVersion: kubestead.dev/v1, kind: Cluster, metadata: {name: a}";
            std::fs::write(&file, format!("{{{head}, spec: {{version: 1.34.3, provider: {{pull: {{{pull}}}}}}}}}"))
                .unwrap();
        };
        let [secrets, others] = [(); 2].map(|()| Secrets::generate(&"a".parse().unwrap(), now).unwrap());
        write("");
        require_new_secrets(&file, &secrets, now + NEW_SECRETS / 2).unwrap();
        let refusal = require_new_secrets(&file, &secrets, now + NEW_SECRETS).unwrap_err().to_string();
        assert!(refusal.contains("kubestead restore") && refusal.contains("mayFound"), "{refusal}");
        write("mayFound: true");
        require_new_secrets(&file, &secrets, now + NEW_SECRETS).unwrap();

        require_no_mark(&file, None).unwrap();
        remember(&file, secrets.cluster_id);
        assert!(require_no_mark(&file, Some(secrets.cluster_id)).is_err() && require_no_mark(&file, None).is_err());
        require_no_mark(&file, Some(others.cluster_id)).unwrap();
    }
}
