//! Takes, finds, copies and verifies backups.

mod find;
mod safekeeping;
mod shelf;
mod transfer;
mod verify;

use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use kubestead_protocol::{BackupCall, Made, Request, Response};
use kubestead_spec::backup::{BackupFile, MANUAL};
use kubestead_spec::node::Component;
use kubestead_spec::{Diagnostic, Name};
use kubestead_sys::{caller, files};

pub use self::find::Listed;
pub(crate) use self::shelf::{CannotWrite, Shelf};
pub use self::verify::Verified;
use crate::secrets_file::keyring;
use crate::{Engine, Event};

impl Engine {
    pub(crate) async fn make_backup(&self, node: &Name, call: BackupCall) -> Result<Made> {
        match self.links.call(node, &Request::Backup(call), &[]).await? {
            Response::Made(made) => Ok(made),
            _ => bail!(kubestead_protocol::Error::Malformed),
        }
    }

    /// Takes a backup on the first healthy member that can. It takes no lease.
    async fn back_up_anywhere(&self, recipients: Option<Vec<String>>) -> Result<(Name, Made)> {
        let (observed, _) = self.own_members().await?;
        let mut failure = anyhow!(Diagnostic::new(
            "no member of etcd is healthy",
            "`kubestead status` says why, and `kubestead backup list` shows the earlier backups"
        ));
        let healthy = self
            .control_plane(&observed)
            .into_iter()
            .filter(|(_, machine)| machine.report().is_some_and(|report| report.runs(Component::Etcd)));
        let call = BackupCall::Create { reason: MANUAL.into(), upload: true, recipients };
        for (node, _) in healthy {
            self.ui.event(Event::Waiting { target: node.as_str(), reason: "taking a backup" });
            match self.make_backup(node, call.clone()).await {
                Ok(made) => return Ok((node.clone(), made)),
                Err(error) => failure = error.context(format!("on {node}")),
            }
        }
        Err(failure)
    }

    /// Takes a backup, which stays on the node that makes it. Copies go to workers, to the bucket, and to `to`.
    pub async fn create_backup(&self, to: Option<&Path>) -> Result<(Name, Made)> {
        let (node, made) = self.back_up_anywhere(None).await?;
        if let Some(to) = to {
            let download = |file: &File| {
                tokio::runtime::Handle::current()
                    .block_on(self.download(&node, &made.file, file))
                    .map_err(std::io::Error::other)
            };
            tokio::task::block_in_place(|| caller::write_with(to, files::PRIVATE, download))?;
        }
        Ok((node, made))
    }

    /// Takes a backup for the recipients of the secrets file, whom the nodes may not know yet, and checks that one of the
    /// user's age keys opens it.
    pub async fn back_up_for_recipients(&self) -> Result<BackupFile> {
        let (node, made) = self.back_up_anywhere(Some(self.desired.recipients.clone())).await?;
        let header = self.read_piece(&node, &made.file, 0).await?;
        ensure!(keyring()?.open(header.as_slice()).is_ok(), "{node} has encrypted it for the former recipients");
        if let Some(fault) = &made.unsent {
            self.ui.event(Event::Warning(&format!("the backup is not in the bucket: {fault}")));
        }
        Ok(made.file)
    }
}
