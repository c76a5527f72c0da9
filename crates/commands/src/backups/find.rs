//! Finding backups wherever they are kept, and opening one by its name.

use std::collections::BTreeMap;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use kubestead_backup::Bucket;
use kubestead_engine::backups::{Shelf, backups_on, download};
use kubestead_engine::blocking::blocking;
use kubestead_engine::observe::Listing;
use kubestead_engine::workspace::{Home, Unpacked};
use kubestead_engine::{Event, Run};
use kubestead_spec::backup::BackupFile;
use kubestead_spec::{BadInput, Name};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Listed {
    pub name: String,
    #[serde(flatten)]
    pub file: BackupFile,
    /// Where the backup's copies are: node names, URLs in the bucket, and paths on this machine.
    pub places: Vec<String>,
    /// The copies. Each has its own size, since two nodes may take different backups with the same name.
    #[serde(skip)]
    sources: Vec<(Source, BackupFile)>,
}

/// Copies are listed and tried in this order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    ControlPlane(Name),
    Bucket { url: String, key: String },
    Saved(PathBuf),
    Worker(Name),
}

impl Source {
    fn place(&self) -> String {
        match self {
            Self::ControlPlane(node) | Self::Worker(node) => node.to_string(),
            Self::Bucket { url, .. } => url.clone(),
            Self::Saved(path) => path.display().to_string(),
        }
    }
}

impl Listed {
    /// Returns the places in a short form that fits in a table.
    pub fn short_places(&self) -> Vec<&str> {
        let mut places = Vec::new();
        for (source, _) in &self.sources {
            places.push(match source {
                Source::ControlPlane(node) | Source::Worker(node) => node.as_str(),
                Source::Bucket { .. } => "bucket",
                Source::Saved(_) => "this machine",
            });
        }
        places
    }
}

/// Returns the backup that an argument names, unless the argument is a file.
fn named(given: &Path) -> Option<BackupFile> {
    let backup = BackupFile::parse(given.file_name()?.to_str()?, 0)?;
    if given.exists() { None } else { Some(backup) }
}

fn open_bucket(run: &Run) -> Result<Option<Bucket>> {
    run.desired.bucket()?.as_ref().map(Bucket::new).transpose()
}

fn warn_unless<T>(run: &Run, found: Result<Vec<T>>, what: &str) -> Vec<T> {
    found.unwrap_or_else(|error| {
        run.ui.event(Event::Warning(&format!("cannot list the backups {what}: {error:#}")));
        Vec::new()
    })
}

async fn backups_on_nodes(run: &Run) -> Result<Vec<(Source, BackupFile)>> {
    let observed = Listing::take(run).await?.observe_machines(run).await?;
    let control_plane_nodes = observed.control_plane_nodes(run.cluster());
    let mut found = Vec::new();
    for (node, machine) in run.control_plane(&observed) {
        let files = match machine.why_unreachable() {
            Some(why_unreachable) => Err(anyhow!(why_unreachable)),
            None => backups_on(run, node).await,
        };
        let files = warn_unless(run, files, &format!("on {node}"));
        found.extend(files.into_iter().map(|file| (Source::ControlPlane(node.clone()), file)));
    }
    for (node, report) in observed.reports().filter(|(node, _)| !control_plane_nodes.contains(*node)) {
        if report.upkeep.last_backup.is_some() && !observed.is_revoked(node) {
            let files = warn_unless(run, backups_on(run, node).await, &format!("on {node}"));
            found.extend(files.into_iter().map(|file| (Source::Worker(node.clone()), file)));
        }
    }
    Ok(found)
}

async fn backups_in_bucket(run: &Run) -> Result<Vec<(Source, BackupFile)>> {
    let Some(bucket) = open_bucket(run)? else { return Ok(Vec::new()) };
    let files = bucket.list("").await?;
    Ok(files.into_iter().map(|(key, file)| (Source::Bucket { url: bucket.url(&key), key }, file)).collect())
}

/// Lists the backups saved on this machine. Without the secrets the cluster's ID is unknown, so the backups of
/// every cluster with this name are listed.
fn saved_backups(run: &Run) -> Result<Vec<(Source, BackupFile)>> {
    let shelves = match &run.desired.secrets {
        Some(secrets) => vec![Shelf::of(&run.workspace.home, run.cluster().name(), secrets.cluster_id)?],
        None => Shelf::all_named(&run.workspace.home, run.cluster().name())?,
    };
    let mut found = Vec::new();
    for shelf in shelves {
        found.extend(shelf.list()?.into_iter().map(|(path, file)| (Source::Saved(path), file)));
    }
    Ok(found)
}

/// Returns the path of the saved backup with this name, of whichever cluster, for a user who has no cluster file.
pub fn saved_backup(given: &Path) -> Option<PathBuf> {
    let wanted = named(given)?.name();
    let saved = Shelf::all(&Home::Usual).ok()?.into_iter().flat_map(|shelf| shelf.list().unwrap_or_default());
    let mut paths: Vec<PathBuf> = saved.filter(|(_, file)| file.name() == wanted).map(|(path, _)| path).collect();
    if paths.len() == 1 { paths.pop() } else { None }
}

/// Returns all backups, the newest last. It needs neither the secrets nor a cluster, and warns of each place that
/// it cannot look in.
pub async fn list_backups(run: &Run) -> Result<Vec<Listed>> {
    let mut found = warn_unless(run, backups_on_nodes(run).await, "on the nodes");
    found.extend(warn_unless(run, backups_in_bucket(run).await, "in the bucket"));
    found.extend(warn_unless(run, saved_backups(run), "on this machine"));
    found.sort();
    let mut listed = BTreeMap::<String, Listed>::new();
    for (source, file) in found {
        let new = || Listed { name: file.name(), file: file.clone(), places: Vec::new(), sources: Vec::new() };
        let entry = listed.entry(file.name()).or_insert_with(new);
        entry.places.push(source.place());
        entry.sources.push((source, file));
    }
    Ok(listed.into_values().collect())
}

async fn open_copy(run: &Run, source: &Source, file: &BackupFile) -> Result<Unpacked> {
    let mut copy = run.cache.scratch_file()?;
    match source {
        Source::Saved(path) => return blocking(|| Unpacked::from_path(path, &run.cache, &run.workspace.home)),
        Source::ControlPlane(node) | Source::Worker(node) => download(run, node, file, &copy).await?,
        Source::Bucket { key, .. } => open_bucket(run)?.context("the file names no bucket")?.get(key, &copy).await?,
    }
    if let (Source::Worker(node), None) = (source, &run.desired.secrets) {
        run.ui.event(Event::Warning(&format!(
            "this copy is from the worker {node}, and with no secrets.sops.yaml nothing proves that the control plane made it"
        )));
    }
    copy.rewind()?;
    blocking(|| Unpacked::read(&file.name(), copy, &run.cache, &run.workspace.home))
}

/// Opens a file, or else the backup that `backups` lists with this name.
pub async fn open_backup(run: &Run, given: &Path) -> Result<Unpacked> {
    let Some(wanted) = named(given) else {
        return blocking(|| Unpacked::from_path(given, &run.cache, &run.workspace.home));
    };
    let mut failure = anyhow!(BadInput::new(
        format!("there is no backup {}", given.display()),
        "name a file, or one that `kubestead backup list` shows"
    ));
    let listed = list_backups(run).await?.into_iter().find(|listed| listed.name == wanted.name());
    for (source, file) in listed.iter().flat_map(|listed| &listed.sources) {
        match open_copy(run, source, file).await {
            Ok(unpacked) => return Ok(unpacked),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
