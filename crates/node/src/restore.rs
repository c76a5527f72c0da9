//! A control-plane node's part in a restore. The data that it replaces is only moved aside.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_protocol::{RestoreCall, RestoreState, Upkeep};
use kubestead_spec::Name;
use kubestead_spec::layout;
use kubestead_spec::lock::Artifact;
use kubestead_spec::roster::Founding;
use kubestead_sys::files::{self, Record};
use kubestead_sys::store::Store;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::room::require_room;
use crate::{Agent, Root, etcd, etcd_start, halt};

/// The folder for the restored data. It is inside etcd's data folder, so that a rename puts the data in place.
const PREPARED: &str = "restore.new";
const PROGRESS: &str = "restore.json";

#[derive(Serialize, Deserialize)]
struct Progress {
    state: RestoreState,
}

impl Record for Progress {
    const FORMAT: u32 = 1;
}

pub(crate) fn state(root: &Root) -> Option<RestoreState> {
    Some(Progress::load(&root.state(PROGRESS)).ok()??.state)
}

async fn prepare(agent: &Agent, snapshot: &Path, etcdutl: Artifact, founding: Founding, bump: u64) -> Result<()> {
    let root = &agent.root;
    let name = agent.state().enrolment().context("this node belongs to no cluster yet")?.name.clone();
    let own = founding.members.get(&name).context("this node is not among the members")?;
    let options = [
        format!("--name={name}"),
        format!("--initial-cluster={}", etcd_start::initial_cluster(&founding.members)),
        format!("--initial-cluster-token={}", founding.token),
        format!("--initial-advertise-peer-urls={}", etcd::peer_url(*own)),
        format!("--bump-revision={bump}"),
        "--mark-compacted".into(),
    ];
    let prepared = root.at(layout::ETCD_DATA).join(PREPARED);
    files::make_private_folder(&root.at(layout::ETCD_DATA))?;
    files::remove(&prepared)?;
    require_room(&root.at(layout::ETCD_DATA), snapshot.metadata()?.len())?;
    kubestead_etcd::restore(&root.store().path(&"etcdutl".parse()?, &etcdutl), snapshot, &prepared, &options).await?;
    let prepared = fs::File::open(prepared)?;
    Ok(spawn_blocking(move || rustix::fs::syncfs(prepared)).await??)
}

async fn stop(agent: &Agent) -> Result<()> {
    let root = &agent.root;
    let data = agent.root.at(layout::ETCD_DATA).join("member");
    halt::kill_control_plane(root).await?;
    // No founding record may start an empty member from here on.
    etcd_start::bar_empty_start(agent)?;
    if data.exists() {
        let aside = data.with_extension(format!("replaced-{}", Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ")));
        fs::rename(&data, &aside).and_then(|()| files::sync_parent(&aside))?;
        tracing::warn!("moved etcd's data to {}", aside.display());
    }
    *agent.upkeep() = Upkeep::default();
    Ok(())
}

pub(crate) async fn answer(agent: &Agent, call: RestoreCall, piece: Vec<u8>) -> Result<()> {
    let _alone = agent.data_work.lock().await;
    let root = &agent.root;
    let incoming = root.state("restore");
    let name = "snapshot".parse::<Name>()?;
    let store = Store::new(&incoming);
    let prepared = root.at(layout::ETCD_DATA).join(PREPARED);
    let note = |state| agent.change(|_| Progress { state }.save(&root.state(PROGRESS)).map(drop));
    match call {
        RestoreCall::Put { snapshot, offset } => {
            if offset == 0 {
                files::remove(&incoming)?;
                files::make_private_folder(&incoming)?;
                require_room(&incoming, snapshot.size)?;
            }
            spawn_blocking(move || store.receive(&name, &snapshot, offset, &piece)).await?
        }
        RestoreCall::Prepare { snapshot, etcdutl, founding, bump } => {
            prepare(agent, &store.path(&name, &snapshot), etcdutl, founding, bump).await
        }
        RestoreCall::Stop { returns } => {
            let _hold = halt::hold(agent).await?;
            if returns {
                note(RestoreState::Stopped)?;
            }
            stop(agent).await
        }
        RestoreCall::Start if state(root) == Some(RestoreState::Started) => Ok(()),
        RestoreCall::Start => {
            ensure!(state(root).is_some(), "no restore has stopped this member");
            if prepared.join("member").exists() {
                let data = prepared.with_file_name("member");
                fs::rename(prepared.join("member"), &data).and_then(|()| files::sync_parent(&data))?;
            }
            ensure!(root.has_etcd_data(), "no data has been prepared here");
            [prepared, incoming].iter().try_for_each(|folder| files::remove(folder))?;
            note(RestoreState::Started)
        }
        RestoreCall::Settle if state(root) == Some(RestoreState::Started) => files::remove(&root.state(PROGRESS)),
        RestoreCall::Settle => Ok(()),
    }
}
