//! The commands that save a cluster's data and bring it back.

use std::path::Path;

use anyhow::{Result, anyhow};
use kubestead_commands::backups::{create_backup, list_backups, open_backup, saved_backup, verify_backup};
use kubestead_commands::quorum::recover_quorum;
use kubestead_engine::Orders;
use kubestead_engine::workspace::recover_files;
use kubestead_spec::{Diagnostic, shell_quote};
use serde_json::json;

use super::Cli;
use crate::arguments::{Backup, Etcd, Format};
use crate::output::{self, count};

fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// Returns the command that restores a backup, as it can be pasted into a shell.
fn restore_command(cluster_file: &Path, backup: &Path) -> String {
    let word = |path: &Path| {
        let text = path.display().to_string();
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        if is_plain { text } else { shell_quote(&text) }
    };
    let option =
        if cluster_file == Path::new("cluster.yaml") { String::new() } else { format!(" -f {}", word(cluster_file)) };
    format!("kubestead{option} restore {}", word(backup))
}

impl Cli<'_> {
    pub(super) async fn backup(&self, command: Backup) -> Result<()> {
        let run = self.open()?;
        match command {
            Backup::Create { to } => {
                to.iter().try_for_each(|path| self.may_write(path))?;
                let (node, made) = create_backup(&run, to.as_deref()).await?;
                let name = made.file.name();
                let here = to.iter().map(|path| format!(" and in {}", path.display())).collect::<String>();
                self.print(
                    &json!({"name": name, "node": node, "file": to, "size": made.file.size, "takenAt": made.file.taken_at}),
                    &format!("Took {name}, {}. It is on {node}{here}.", size(made.file.size)),
                )?;
                made.unsent.map_or(Ok(()), |fault| {
                    Err(anyhow!(Diagnostic::new(
                        format!("it is not in the bucket: {fault}"),
                        format!("check backup.s3, and that {node} reaches it")
                    )))
                })
            }
            Backup::List => {
                let backups = list_backups(&run).await?;
                let rows = backups
                    .iter()
                    .map(|backup| [backup.name.clone(), size(backup.file.size), backup.short_places().join(", ")]);
                let table = output::headed(["NAME", "SIZE", "WHERE"], rows).join("\n");
                self.print(
                    &json!({"backups": backups}),
                    if backups.is_empty() { "There are no backups." } else { &table },
                )
            }
            Backup::Verify { backup } => {
                let found = verify_backup(&run, &backup).await?;
                let objects = count(found.objects as usize, "object");
                let secrets = count(found.secrets as usize, "Secret");
                let cluster = &found.cluster;
                let manifest = &found.manifest;
                self.print(
                    &found,
                    &format!(
                        "It restores: {cluster} at {}, on Kubernetes {}, with {objects} and the keys to its {secrets}.",
                        manifest.taken_at, manifest.kubernetes
                    ),
                )
            }
        }
    }

    pub(super) async fn restore(&self, backup: &Path, orders: Orders) -> Result<()> {
        let file = &self.file();
        if file.symlink_metadata().is_err() {
            recover_files(&saved_backup(backup).unwrap_or(backup.into()), file)?;
            self.terminal.say(&format!(
                "Wrote {} from the backup. If its machines are gone, name the new ones there.",
                file.display()
            ));
        }
        let mut engine = self.engine()?;
        let backup = open_backup(&engine.run, backup).await?;
        let consent = if orders.unprotect { " --unprotect" } else { "" };
        let (steps, saved) = engine.restore(backup, orders).await?;
        let undo = saved.map(|saved| restore_command(file, &saved) + consent);
        if self.global.output == Format::Json {
            return self.print(&json!({"steps": steps, "undo": undo}), "");
        }
        self.served(&engine, &steps)?;
        undo.map_or(Ok(()), |undo| output::text(&format!("To undo this restore, run: {undo}")))
    }

    pub(super) async fn etcd(&self, command: Etcd) -> Result<()> {
        match command {
            Etcd::Rebuild { node } => self.apply(Orders { rebuild: [node].into(), ..Orders::default() }).await,
            Etcd::Recover { forget, consent } => {
                let orders = Orders { forget: forget.into_iter().collect(), ..consent.into() };
                let mut engine = self.engine()?;
                let question = "Give up what only the lost members had, and go on from the survivors?";
                let steps = recover_quorum(&mut engine, orders, || self.terminal.confirm(question)).await?;
                self.served(&engine, &steps)
            }
        }
    }
}
