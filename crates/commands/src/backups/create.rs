//! Takes a backup on demand.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use kubestead_engine::backups::{download, read_piece};
use kubestead_engine::blocking::blocking;
use kubestead_engine::observe::{Listing, require_members};
use kubestead_engine::{Event, Run};
use kubestead_protocol::{Made, call};
use kubestead_spec::backup::{BackupFile, MANUAL};
use kubestead_spec::node::Component;
use kubestead_spec::{Diagnostic, Name};
use kubestead_sys::{caller, files};

/// Takes a backup on the first healthy member that can. It takes no lease.
async fn back_up_anywhere(run: &Run, recipients: Option<Vec<String>>) -> Result<(Name, Made)> {
    let observed = Listing::take(run).await?.observe_machines(run).await?;
    require_members(run, &observed)?;
    let mut failure = anyhow!(Diagnostic::new(
        "no member of etcd is healthy",
        "`kubestead status` says why, and `kubestead backup list` shows the earlier backups"
    ));
    let healthy = run
        .control_plane(&observed)
        .into_iter()
        .filter(|(_, machine)| machine.report().is_some_and(|report| report.runs(Component::Etcd)));
    let call = call::create_backup(MANUAL.into(), true, recipients);
    for (node, _) in healthy {
        run.ui.event(Event::Waiting { target: node.as_str(), reason: "taking a backup" });
        match run.links.ask(node, &call).await {
            Ok(made) => return Ok((node.clone(), made)),
            Err(error) => failure = error.context(format!("on {node}")),
        }
    }
    Err(failure)
}

/// Takes a backup, which stays on the node that makes it. Copies go to workers, to the bucket, and to `to`.
pub async fn create_backup(run: &Run, to: Option<&Path>) -> Result<(Name, Made)> {
    let (node, made) = back_up_anywhere(run, None).await?;
    if let Some(to) = to {
        let download = |file: &File| {
            tokio::runtime::Handle::current()
                .block_on(download(run, &node, &made.file, file))
                .map_err(std::io::Error::other)
        };
        blocking(|| caller::write_with(to, files::PRIVATE, download))?;
    }
    Ok((node, made))
}

/// Takes a backup for the recipients of the secrets file, whom the nodes may not know yet, and checks that one of the
/// user's age keys opens it.
pub async fn back_up_for_recipients(run: &Run) -> Result<BackupFile> {
    let (node, made) = back_up_anywhere(run, Some(run.desired.recipients.clone())).await?;
    let header = read_piece(run, &node, &made.file, 0).await?;
    ensure!(
        run.workspace.home.keyring()?.open(header.as_slice()).is_ok(),
        "{node} has encrypted it for the former recipients"
    );
    if let Some(fault) = &made.unsent {
        run.ui.event(Event::Warning(&format!("the backup is not in the bucket: {fault}")));
    }
    Ok(made.file)
}
