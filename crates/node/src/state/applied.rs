//! A control-plane node's record of what was last applied. The agent keeps it for the next run and for backups.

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

pub(crate) fn load(root: &Root) -> Result<Option<Applied>> {
    Ok(Stored::load(&root.state(FILE))?.map(|stored| stored.applied))
}

pub(crate) fn save(root: &Root, applied: Applied) -> Result<()> {
    Stored { applied }.save(&root.state(FILE)).map(drop)
}
