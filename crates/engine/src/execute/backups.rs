//! The steps that take backups.

use std::time::Duration;

use anyhow::{Result, bail};
use kubestead_plan::{Detail, Step};
use kubestead_protocol::BackupCall;
use kubestead_spec::Name;
use kubestead_spec::node::Component;

use crate::Engine;

impl Engine {
    pub(super) async fn back_up(&self, node: &Name, step: &Step) -> Result<()> {
        let Detail::Backup { reason, upload } = step.detail.clone() else { bail!("the step names no backup") };
        self.await_node(node, Duration::ZERO, |report| {
            (!report.runs(Component::Etcd)).then(|| report.status.waiting.join("; "))
        })
        .await?;
        let made = self.make_backup(node, BackupCall::Create { reason, upload }).await?;
        made.unsent
            .inspect(|fault| self.ui.event(crate::Event::Warning(&format!("the backup is only on {node}: {fault}"))));
        Ok(())
    }
}
