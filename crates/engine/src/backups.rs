//! Making, listing, fetching and proving backups.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kubestead_backup::{Bucket, Etcdctl, Manifest, Scratch};
use kubestead_protocol::{BackupCall, Made, Request, Response};
use kubestead_spec::backup::{BackupFile, MANUAL};
use kubestead_spec::lock::{Arch, Release};
use kubestead_spec::node::Component;
use kubestead_spec::{BadInput, Name};
use kubestead_sys::files;
use serde::Serialize;

use crate::unpacked::Unpacked;
use crate::{Engine, Event};

#[derive(Debug, Serialize)]
pub struct Listed {
    pub name: String,
    #[serde(flatten)]
    pub file: BackupFile,
    /// Nodes, and URLs in the bucket.
    pub places: Vec<String>,
    #[serde(skip)]
    sources: Vec<Source>,
}

#[derive(Debug)]
enum Source {
    Node(Name),
    Bucket(String),
}

#[derive(Debug, Serialize)]
pub struct Verified {
    #[serde(flatten)]
    pub manifest: Manifest,
    pub cluster: Name,
    pub objects: u64,
    pub secrets: u64,
}

impl Engine {
    pub(crate) async fn make_backup(&self, node: &Name, call: BackupCall) -> Result<Made> {
        match self.links.call(node, &Request::Backup(call), &[]).await? {
            Response::Made(made) => Ok(made),
            _ => bail!(kubestead_protocol::Error::Malformed),
        }
    }

    pub(crate) async fn download(&self, node: &Name, file: &BackupFile, mut to: &File) -> Result<()> {
        let mut offset = 0;
        loop {
            let (_, piece) = self
                .links
                .exchange(node, &Request::Backup(BackupCall::Read { name: file.name(), offset }), &[])
                .await?;
            if piece.is_empty() {
                return Ok(());
            }
            to.write_all(&piece).context("cannot write the backup")?;
            offset += piece.len() as u64;
        }
    }

    /// It stays on the node that makes it, and goes to the bucket too. It takes no lease.
    pub async fn create_backup(&self, to: Option<&Path>) -> Result<(Name, Made)> {
        let (observed, _) = self.own_members().await?;
        let mut failure = anyhow!(
            "no member of etcd is healthy\nhelp: `kubestead status` says why, and `kubestead backup list` shows the earlier backups"
        );
        let healthy = self
            .control_plane(&observed)
            .into_iter()
            .filter(|(_, machine)| machine.report().is_some_and(|report| report.runs(Component::Etcd)));
        for (node, _) in healthy {
            self.ui.event(Event::Waiting { target: node.as_str(), reason: "taking a backup" });
            let made = match self.make_backup(node, BackupCall::Create { reason: MANUAL.into(), upload: true }).await {
                Ok(made) => made,
                Err(error) => {
                    failure = error.context(format!("on {node}"));
                    continue;
                }
            };
            if let Some(to) = to {
                let download = |file: &File| {
                    tokio::runtime::Handle::current()
                        .block_on(self.download(node, &made.file, file))
                        .map_err(std::io::Error::other)
                };
                tokio::task::block_in_place(|| files::write_with(to, files::PRIVATE, download))?;
                files::hand_over(to)?;
            }
            return Ok((node.clone(), made));
        }
        Err(failure)
    }

    fn bucket(&self) -> Result<Option<Bucket>> {
        self.desired.bucket()?.as_ref().map(Bucket::new).transpose()
    }

    /// The newest last. It needs neither the secrets nor a cluster, and warns of each place that it cannot look in.
    pub async fn backups(&self) -> Result<Vec<Listed>> {
        let (mut found, warn) = (Vec::new(), |text: String| self.ui.event(Event::Warning(&text)));
        let observed = self
            .observe_machines()
            .await
            .inspect_err(|error| warn(format!("cannot ask the nodes: {error:#}")))
            .unwrap_or_default();
        for (node, machine) in self.control_plane(&observed) {
            let list = async {
                machine.doubt().map_or(Ok(()), |doubt| Err(anyhow!(doubt)))?;
                self.links.call(node, &Request::Backup(BackupCall::List), &[]).await
            };
            match list.await {
                Ok(Response::Backups(files)) => {
                    found.extend(files.into_iter().map(|file| (file, node.to_string(), Source::Node(node.clone()))))
                }
                other => warn(format!(
                    "cannot list the backups on {node}: {:#}",
                    other.err().unwrap_or(kubestead_protocol::Error::Malformed.into())
                )),
            }
        }
        if let Some(bucket) = self.bucket()? {
            let files = bucket.list("").await.inspect_err(|error| warn(format!("{error:#}"))).unwrap_or_default();
            found.extend(files.into_iter().map(|(key, file)| (file, bucket.url(&key), Source::Bucket(key))));
        }
        let mut listed = BTreeMap::<String, Listed>::new();
        for (file, place, source) in found {
            let entry = listed.entry(file.name()).or_insert(Listed {
                name: file.name(),
                file,
                places: Vec::new(),
                sources: Vec::new(),
            });
            entry.places.push(place);
            entry.sources.push(source);
        }
        Ok(listed.into_values().collect())
    }

    /// From a file, or else by a name that `backups` lists.
    pub async fn open_backup(&self, given: &Path) -> Result<Unpacked> {
        let title = given.display().to_string();
        let name = given.file_name().and_then(|name| BackupFile::parse(name.to_str()?, 0)).filter(|_| !given.exists());
        let Some(wanted) = name else { return tokio::task::block_in_place(|| Unpacked::from_path(given, &self.cache)) };
        let mut failure = anyhow!(BadInput::new(
            format!("there is no backup {title}"),
            "name a file, or one that `kubestead backup list` shows"
        ));
        let listed = self.backups().await?.into_iter().find(|listed| listed.name == wanted.name());
        for (listed, source) in
            listed.iter().flat_map(|listed| listed.sources.iter().map(move |source| (listed, source)))
        {
            let mut copy = self.cache.scratch_file()?;
            let fetched = match source {
                Source::Node(node) => self.download(node, &listed.file, &copy).await,
                Source::Bucket(key) => self.bucket()?.context("the file names no bucket")?.get(key, &copy).await,
            };
            copy.rewind()?;
            match fetched.and_then(|()| tokio::task::block_in_place(|| Unpacked::read(&title, copy, &self.cache))) {
                Ok(unpacked) => return Ok(unpacked),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Restores a backup into a lone etcd on this machine, and reads every Secret there. It needs no cluster.
    pub async fn verify_backup(&self, given: &Path) -> Result<Verified> {
        let mut backup = self.open_backup(given).await?;
        let (manifest, from) = (backup.contents.manifest.clone(), self.workspace.artifacts());
        let locked = backup.releases().into_iter().chain(self.desired.lock.releases.clone());
        let fits = |release: &Release| {
            (release.kubernetes, release.arch, release.source) == (manifest.kubernetes, Arch::OURS, from.source)
        };
        let release = match locked.into_iter().find(fits) {
            Some(release) => self.fetch(&release).await.map(|()| release)?,
            None => self.cache.resolve(&from, manifest.kubernetes.into(), Arch::OURS).await?,
        };
        let program = |name: &str| {
            anyhow::Ok(
                self.cache
                    .store()
                    .path(&name.parse()?, &release.binary(name).with_context(|| format!("the lock lacks {name}"))?.1),
            )
        };
        let folder = self.cache.scratch()?;
        let (snapshot, data) = (folder.path().join("snapshot.db"), folder.path().join("data"));
        files::make_private_folder(folder.path())?;
        backup.snapshot.rewind()?;
        std::io::copy(&mut backup.snapshot, &mut File::create(&snapshot)?)?;
        Etcdctl::restore(&program("etcdutl")?, &snapshot, &data, &[]).await?;
        let etcd = Scratch::start(&program("etcd")?, &program("etcdctl")?, folder.path()).await?;
        let (objects, secrets) = (etcd.ctl.count("/registry/").await?, etcd.ctl.secrets_by_key().await?);
        ensure!(objects > 0, "the backup holds no object of Kubernetes");
        let is_held = |name: &str| name.is_empty() || backup.secrets.holds_encryption_key(name);
        if let Some((name, count)) = secrets.iter().find(|(name, _)| !is_held(name)) {
            bail!("{count} Secrets in it are under the key {name}, which it lacks\nhelp: take another backup");
        }
        Ok(Verified { manifest, cluster: backup.secrets.cluster_name, objects, secrets: secrets.values().sum() })
    }
}
