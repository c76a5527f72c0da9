//! The command that makes a cluster file from another tool's configuration.

use anyhow::Result;
use kubestead_engine::{Event, Ui};
use kubestead_import::{Error, Note, Options};

use super::Cli;
use crate::arguments::Import;

impl Cli<'_> {
    pub(super) fn import(&self, Import { from, name, version, claim }: Import) -> Result<()> {
        let imported = match kubestead_import::import(&from, &Options { name, version, claim }) {
            Ok(imported) => imported,
            Err(Error::At(problems)) => return Err(problems.into()),
            Err(Error::Input(bad)) => return Err(bad.into()),
        };
        for Note { setting, reason } in &imported.not_carried {
            self.terminal.event(Event::Warning(&format!("{setting}: {reason}")));
        }
        self.print(&imported, &imported.text)
    }
}
