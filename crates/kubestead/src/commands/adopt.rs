//! The command that takes over a kubeadm cluster.

use anyhow::Result;
use kubestead_engine::{Discovery, discover};
use kubestead_spec::cluster::Ssh;
use serde_json::json;

use super::Cli;
use crate::arguments::Adopt;
use crate::output;

impl Cli<'_> {
    pub(super) async fn adopt(&self, options: Adopt) -> Result<()> {
        let Adopt { plan, from, name, user, port, key_file, config_file, source } = options;
        let path = &self.global.file;
        if let Some(address) = from {
            let ssh = Ssh { user, port, key_file, config_file, ..Ssh::default() };
            let from = Discovery { name, address, ssh, source: source.into() };
            let cluster = discover(path, from, self.terminal.clone(), self.global.timeout.duration()).await?;
            let text = format!("Wrote {}. Read it, then run `kubestead adopt`.", path.display());
            return self.print(&json!({"file": path, "cluster": cluster}), &text);
        }
        let mut engine = self.engine()?;
        if plan {
            let plan = engine.plan_adoption().await?;
            return self
                .print(&json!({"steps": plan.shown().collect::<Vec<_>>(), "notes": plan.notes}), &output::plan(&plan));
        }
        let steps = engine.adopt().await?;
        self.served(&engine, &steps)
    }
}
