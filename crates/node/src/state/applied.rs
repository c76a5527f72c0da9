//! A control-plane node's record of what was last applied. The agent keeps it for the next run and for backups.

use std::path::PathBuf;

use anyhow::Result;
use kubestead_spec::applied::Applied;
use kubestead_sys::files::Record;
use serde::{Deserialize, Serialize};

use crate::Root;

const FILE: &str = "applied.json";

#[derive(Serialize, Deserialize)]
struct Stored {
    applied: Applied,
}

impl Record for Stored {
    const FORMAT: u32 = 1;
}

pub(crate) struct LastApplied {
    path: PathBuf,
    /// This is `None` if there is no record, or if it could not be read when the agent started.
    stored: Option<Stored>,
}

impl LastApplied {
    pub(super) fn load(root: &Root) -> Self {
        let path = root.state(FILE);
        Self { stored: Stored::load(&path).ok().flatten(), path }
    }

    /// Returns the record. It is an error if the record and its copy are both damaged, or of a newer format.
    pub fn get(&self) -> Result<Option<Applied>> {
        match &self.stored {
            Some(stored) => Ok(Some(stored.applied.clone())),
            None => Ok(Stored::load(&self.path)?.map(|stored| stored.applied)),
        }
    }

    pub fn put(&mut self, applied: Applied) -> Result<()> {
        let stored = Stored { applied };
        stored.save(&self.path)?;
        self.stored = Some(stored);
        Ok(())
    }

    /// Returns the path of the record and what it must hold.
    pub(super) fn record(&self) -> Result<Option<(PathBuf, Vec<u8>)>> {
        self.stored.as_ref().map(|stored| Ok((self.path.clone(), stored.to_bytes()?))).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::State;

    #[test]
    fn an_emptied_record_is_written_again_by_a_pass_and_by_a_new_agent() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let applied = Applied { serial: 7, file: serde_json::json!({}), former: None, revision: None };
        let mut state = State::load(&root).unwrap();
        state.applied.put(applied.clone()).unwrap();

        std::fs::write(root.state(FILE), "").unwrap();
        assert_eq!(state.restore().unwrap(), [root.state(FILE).display().to_string()]);
        std::fs::write(root.state(FILE), "").unwrap();
        assert_eq!(State::load(&root).unwrap().applied.get().unwrap(), Some(applied));
    }
}
