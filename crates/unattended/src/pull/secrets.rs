//! The secrets that a lone control-plane host makes for itself.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_node::pull::Host;
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::{Diagnostic, layout};
use kubestead_sys::files;

use super::secrets_file::open_secrets;
use super::{founding, poll};

const FILE: &str = "secrets.sops.yaml";

/// Fails unless it is safe to make new keys. The host must be blank, and no other host may be waiting for it or have
/// other keys from it.
async fn require_new(host: &Host, file: &Path, cluster: &Cluster) -> Result<()> {
    let given = "pass --secrets in place of --make-secrets";
    ensure!(
        host.is_blank(),
        Diagnostic::new(
            "this host is a node, and has not made its secrets or has lost them",
            format!("{given}; new keys would not open its cluster")
        )
    );
    ensure!(
        cluster.control_plane_nodes().len() == 1,
        Diagnostic::new(
            "each control-plane host would make other secrets",
            format!("run `kubestead secrets create`, and {given}")
        )
    );
    ensure!(
        !file.with_file_name(FILE).exists(),
        Diagnostic::new(format!("there is a {FILE} beside the cluster file"), given)
    );
    ensure!(
        cluster.spec.pki.ca.is_none(),
        Diagnostic::new("the file names a CA", format!("run `kubestead secrets create`, and {given}"))
    );
    poll::require_may_found(cluster).await?;
    founding::require_no_mark(file, None)?;
    host.require_unused().await
}

/// Returns the host's own secrets and their recipients. It makes the secrets if they do not exist yet.
pub(super) async fn own(host: &Host, file: &Path, cluster: &Cluster) -> Result<(Secrets, Vec<String>)> {
    let path = Path::new(layout::PULL).join(FILE);
    let key_path = Path::new(layout::PULL).join("age.key");
    if !path.try_exists()? {
        require_new(host, file, cluster).await?;
        let key = Keyring::generate();
        let mut keyring = Keyring::default();
        let now = Timestamp::now();
        keyring.add(key.expose().as_bytes())?;
        let content = Secrets::generate(cluster.name(), now)?.to_value();
        let text = sops::encrypt(
            content.as_object().context("secrets are a map")?,
            &Vec::from_iter(keyring.recipient()),
            now,
        )?;
        files::write(&key_path, key.expose(), files::PRIVATE)?;
        files::create(&path, text, files::PRIVATE)?;
        tracing::warn!(
            "made {} and {}; back both up, since backups open only with that key",
            path.display(),
            key_path.display()
        );
    }
    open_secrets(&path, Some(&key_path))
}
