//! Where `status` and `logs` look at a cluster from: with a run's rights, or from a worker that sees only itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kubestead_engine::journal::log_lines;
use kubestead_engine::observe::Listing;
use kubestead_engine::{Run, Ui};
use kubestead_protocol::JournalQuery;
use kubestead_spec::{BadInput, Name};
use kubestead_sys::process;

use crate::logs::{self, Logs};
use crate::on_node::{ThisNode, is_control_plane};
use crate::status::{self, Status};

pub enum Viewpoint {
    Cluster(Box<Run>),
    Worker(Name),
}

impl Viewpoint {
    /// Returns all that root on this node may see.
    pub async fn on_node(ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Self> {
        let name = ThisNode::connect().await?.enrolment.name;
        if !is_control_plane() {
            return Ok(Self::Worker(name));
        }
        Ok(Self::Cluster(Run::on_node(ui, wait_timeout).await?.into()))
    }

    pub async fn status(&self) -> Result<Status> {
        match self {
            Self::Cluster(run) => status::status(run).await,
            Self::Worker(_) => status::worker_status().await,
        }
    }

    pub async fn logs(&self, node: &str, query: JournalQuery, follow: bool) -> Result<Logs> {
        match self {
            Self::Cluster(run) => logs::of_node(run, node, query, follow).await,
            Self::Worker(own) => {
                let cause = format!("this worker can read only the journal of {own}");
                ensure!(own.as_str() == node, BadInput::new(cause, "run this on a control-plane node"));
                Ok(logs::of_this_machine(query, follow))
            }
        }
    }
}

/// A viewpoint that is used many times. It asks the provider only once, because a cloud limits the rate of requests.
pub struct Watch {
    viewpoint: Viewpoint,
    listing: Option<Listing>,
    opened: Instant,
}

impl Watch {
    pub async fn open(viewpoint: Viewpoint) -> Result<Self> {
        let listing = match &viewpoint {
            Viewpoint::Cluster(run) => Some(Listing::take(run).await?),
            Viewpoint::Worker(_) => None,
        };
        Ok(Self { viewpoint, listing, opened: Instant::now() })
    }

    /// Returns whether it is time for a new watch, which reads the user's files again, asks the provider, and retries
    /// the logins that have failed.
    pub fn is_stale(&self) -> bool {
        let Viewpoint::Cluster(run) = &self.viewpoint else { return false };
        let provider = &run.cluster().spec.provider;
        let seconds = match (provider.is_cloud(), provider.borrows()) {
            (true, _) => 60,
            (false, true) => 30,
            (false, false) => 10,
        };
        self.opened.elapsed() >= Duration::from_secs(seconds)
    }

    pub async fn status(&self) -> Result<Status> {
        match (&self.viewpoint, &self.listing) {
            (Viewpoint::Cluster(run), Some(listing)) => status::status_from(run, listing).await,
            (viewpoint, _) => viewpoint.status().await,
        }
    }

    /// Returns lines of the journal of a node that the status lists.
    pub async fn journal(&self, node: &Name, query: JournalQuery) -> Result<String> {
        match &self.viewpoint {
            Viewpoint::Cluster(run) => log_lines(run, node, query).await,
            Viewpoint::Worker(_) => process::run("journalctl", query.arguments()).await,
        }
    }
}
