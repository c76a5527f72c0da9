//! What the steps of one stage share.

use kubestead_pki::Signed;
use kubestead_plan::{Observed, Plan};
use kubestead_spec::roster::Roster;
use tokio::sync::OnceCell;

use crate::addons::Addons;
use crate::lease::Lease;

/// What the steps of one stage work from.
pub(super) struct Stage<'a> {
    pub plan: &'a Plan,
    pub lease: &'a Lease,
    pub addons: &'a Addons,
    pub observed: &'a Observed,
    pub roster: &'a Roster,
    /// The roster, signed once for all nodes of the stage.
    pub signed_roster: Option<Signed>,
    /// The loaded images, exported once for all nodes of the stage.
    pub images: OnceCell<Exported>,
}

/// An archive of images in a temporary folder, and the names of those images.
pub(super) struct Exported {
    pub folder: tempfile::TempDir,
    pub names: Vec<String>,
}
