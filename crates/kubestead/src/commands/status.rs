//! The command `status`, once or as a live view.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use kubestead_engine::{Event, Ui};
use kubestead_plan::Plan;
use kubestead_spec::BadInput;

use super::Cli;
use crate::arguments::Format;
use crate::{output, watch};

/// The user interface of the runs behind the live view. Anything that they printed would tear its screen.
struct Silent;

impl Ui for Silent {
    fn event(&self, _: Event<'_>) {}

    fn consent(&self, _: &Plan, _: bool) -> Result<()> {
        bail!("the live view changes nothing")
    }
}

impl Cli<'_> {
    pub(super) async fn status(&self, check: bool) -> Result<ExitCode> {
        let status = self.viewpoint(self.terminal.clone()).await?.status().await?;
        self.print(&status, &output::status::text(&status))?;
        Ok(if check && !status.healthy { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    pub(super) async fn watch(&self) -> Result<()> {
        ensure!(
            self.global.output == Format::Text && std::io::stdin().is_terminal() && std::io::stdout().is_terminal(),
            BadInput::new(
                "--watch needs a terminal, and has no JSON form",
                "in a script, run `kubestead status --check`"
            )
        );
        watch::run(async || self.viewpoint(Arc::new(Silent)).await).await
    }
}
