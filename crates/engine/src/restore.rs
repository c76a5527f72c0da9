//! Bringing a cluster back: from a backup, or from the members that a lost quorum has left.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kubestead_backup::Contents;
use kubestead_pki::Secrets;
use kubestead_plan::{Refusal, Restoring, Step, ownership};
use kubestead_protocol::{BackupCall, RestoreState};
use kubestead_providers::artifacts::Cache;
use kubestead_spec::cluster::Source;
use kubestead_spec::lock::{Artifact, Lock, Release};
use kubestead_spec::survey::numbers;
use kubestead_spec::{BadInput, ClusterId, Name};
use kubestead_sys::files;

use crate::secrets_file::keyring;
use crate::workspace::hand_over;
use crate::{Engine, Event, Orders};

/// A backup that has proven whole.
pub struct Unpacked {
    pub(crate) contents: Contents,
    pub(crate) secrets: Secrets,
    pub(crate) snapshot: File,
    pub(crate) artifact: Artifact,
    /// etcd's. It is new for each run, so that no old member can pass for a restored one.
    pub(crate) token: String,
}

impl Unpacked {
    pub(crate) fn read(title: &str, file: File, cache: &Cache) -> Result<Self> {
        let snapshot = cache.scratch_file()?;
        let (contents, artifact) = Contents::read(title, file, &keyring()?, &snapshot)?;
        let secrets = Secrets::from_value(serde_json::from_str(contents.secrets.expose()).unwrap_or_default())?;
        Ok(Self { contents, secrets, snapshot, artifact, token: ClusterId(kubestead_pki::random()).to_string() })
    }

    pub(crate) fn from_path(path: &Path, cache: &Cache) -> Result<Self> {
        let cure = "name a file from `kubestead backup create`, or a backup that `kubestead backup list` shows";
        let file = File::open(path).and_then(|file| {
            file.metadata()?
                .is_dir()
                .then_some(std::io::ErrorKind::IsADirectory)
                .map_or(Ok(file), |kind| Err(kind.into()))
        });
        let file = file.map_err(|error| BadInput::new(format!("cannot read {}: {error}", path.display()), cure))?;
        Self::read(&path.display().to_string(), file, cache)
    }

    pub(crate) fn releases(&self) -> Vec<Release> {
        Lock::parse("", self.contents.lock.as_bytes()).map(|lock| lock.releases).unwrap_or_default()
    }

    pub(crate) fn require_etcd(&self, version: &str) -> Result<()> {
        let (taken, series) =
            (&self.contents.manifest.etcd, |version: &str| numbers(version).into_iter().take(2).collect::<Vec<_>>());
        let cause = format!("the backup is from etcd {taken}, and this source has {version}");
        ensure!(
            series(taken) <= series(version),
            BadInput::new(cause, "nothing has stopped; set artifacts.source as it was then")
        );
        Ok(())
    }
}

/// For a user who has only the backup and the age key. It writes the cluster file, and replaces nothing.
pub fn recover_files(backup: &Path, cluster_file: &Path) -> Result<()> {
    let Contents { cluster, lock, .. } = Unpacked::from_path(backup, &Cache::from_environment()?)?.contents;
    ensure!(!cluster.is_empty(), "the backup has no cluster file\nhelp: write one with the cluster's name and ranges");
    let lock_file = cluster_file.with_file_name("cluster.lock");
    // New hosts have other keys, and the old ones are not to be looked for.
    let lock = Lock {
        releases: Lock::parse("", lock.as_bytes()).map(|lock| lock.releases).unwrap_or_default(),
        ..Lock::default()
    };
    if !lock_file.exists() {
        files::create(&lock_file, lock.to_yaml(), files::PUBLIC).and_then(|()| hand_over(&lock_file))?;
    }
    files::create(cluster_file, cluster, files::PUBLIC).and_then(|()| hand_over(cluster_file))
}

impl Engine {
    fn require_same_cluster(&self, backup: &Unpacked) -> Result<()> {
        let (theirs, network) = (&backup.secrets, &self.cluster().spec.network);
        let refuse = |cause: String, cure: &str, field: &str| Err(self.explain(Refusal::new(cause, cure).at(field)));
        if theirs.cluster_name != *self.cluster().name() {
            return refuse(
                format!("the backup is of the cluster {}", theirs.cluster_name),
                "give the cluster that name",
                "metadata.name",
            );
        }
        if let Some(ours) = self.desired.secrets.as_ref().filter(|ours| ours.cluster_id != theirs.cluster_id) {
            let cause = format!(
                "the backup is of the cluster with ID {}, and secrets.sops.yaml of {}",
                theirs.cluster_id, ours.cluster_id
            );
            bail!(BadInput::new(
                cause,
                "nothing was changed; restore in a folder with that cluster's secrets file, or with none"
            ));
        }
        let Ok(then) =
            kubestead_spec::cluster::load("", backup.contents.cluster.as_bytes()).map(|file| file.cluster.spec.network)
        else {
            return Ok(());
        };
        match [("podCIDR", then.pod_cidr, network.pod_cidr), ("serviceCIDR", then.service_cidr, network.service_cidr)]
            .into_iter()
            .find(|(_, old, new)| old != new)
        {
            Some((field, old, _)) => refuse(
                format!("network.{field} is immutable: the backup has {old}"),
                "put that back",
                &format!("spec.network.{field}"),
            ),
            None => Ok(()),
        }
    }

    /// Makes what is desired that of the backup: its version and its release, and secrets that can read it. It is done
    /// again whenever the secrets have changed.
    pub(crate) fn settle_restoring(&mut self) -> Result<()> {
        let Some(backup) = self.restoring.clone() else { return Ok(()) };
        self.require_same_cluster(&backup)?;
        let (manifest, desired) = (&backup.contents.manifest, &mut self.desired);
        let secrets = desired.secrets.as_ref().map_or(backup.secrets.clone(), |ours| ours.for_data_of(&backup.secrets));
        if desired.secrets.as_ref().is_none_or(|ours| *ours != secrets && secrets == backup.secrets) {
            desired.recipients.clone_from(&manifest.recipients);
        }
        // The secrets hold the authority, so its files need not have survived.
        desired.faults.retain(|fault| !fault.field.as_ref().is_some_and(|field| field.starts_with("spec.pki.")));
        desired.cluster.spec.version = manifest.kubernetes.into();
        let is_new = |release: &Release| {
            (release.kubernetes, release.source) == (manifest.kubernetes, desired.cluster.spec.artifacts.source)
                && release.source != Source::Bundle
                && desired.locked(release.kubernetes.into(), release.arch).is_none()
        };
        let releases: Vec<Release> = backup.releases().into_iter().filter(is_new).collect();
        let earlier = desired.orders.restore.take();
        desired.orders.restore = Some(Restoring {
            taken_at: manifest.taken_at,
            saves_secrets: desired.secrets.as_ref() != Some(&secrets),
            saves_lock: !releases.is_empty() || earlier.is_some_and(|earlier| earlier.saves_lock),
            is_fork: !secrets.knows(&backup.secrets.revision()),
        });
        desired.lock.releases.extend(releases);
        desired.secrets = Some(secrets);
        Ok(())
    }

    pub async fn restore(&mut self, backup: Unpacked, forget: BTreeSet<Name>) -> Result<Vec<Step>> {
        let (version, wanted) = (backup.contents.manifest.kubernetes, self.cluster().spec.version);
        self.restoring = Some(backup.into());
        let steps = self.apply(Orders { forget, ..Orders::default() }).await?;
        if !wanted.admits(version) {
            self.ui.event(Event::Warning(&format!(
                "the cluster runs Kubernetes {version}, as the backup did, and the file says {wanted}; to stay, correct that before the next `apply`"
            )));
        }
        Ok(steps)
    }

    /// Restores from the surviving member that has got furthest. `consent` is asked once it is clear that there is no quorum.
    pub async fn recover_quorum(
        &mut self,
        forget: BTreeSet<Name>,
        consent: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Step>> {
        let observed = self.observe().await?;
        ownership(&self.desired, &observed).map_err(|refusal| self.explain(refusal))?;
        let is_half_done = !observed.restoring(self.cluster(), RestoreState::Stopped).is_empty();
        let cure = "`kubestead apply` replaces members that are lost, and loses no write";
        ensure!(
            observed.etcd.is_err() || is_half_done,
            BadInput::new("etcd has a quorum, so there is nothing to recover from", cure)
        );
        let (planes, mut salvaged) = (self.control_plane(&observed), Vec::new());
        if let Some((name, doubt)) = planes
            .iter()
            .filter(|(name, _)| !forget.contains(*name))
            .find_map(|(name, machine)| Some((name, machine.doubt()?)))
        {
            bail!(
                "{name} may hold newer data, and {doubt}\nhelp: nothing was changed; bring it back, or if it is gone for good, pass --forget {name}"
            );
        }
        consent()?;
        let survivors = planes.into_iter().filter_map(|(node, machine)| Some((node, machine.report()?)));
        for (node, report) in survivors.filter(|(_, report)| report.has_etcd_data || report.restore.is_some()) {
            self.ui.event(Event::Waiting { target: node.as_str(), reason: "salvaging its data" });
            let is_sound = report.upkeep.damage.is_none();
            match self.make_backup(node, BackupCall::Salvage).await {
                Ok(made) => salvaged.push((is_sound, node, made)),
                Err(error) if is_sound && report.has_etcd_data => bail!(
                    "{node} may hold the newest data, but it cannot be salvaged: {error:#}\n\
 help: nothing was changed; mend that, or give its data up by moving /var/lib/etcd/member away there"
                ),
                Err(error) => self.ui.event(Event::Warning(&format!("nothing can be salvaged on {node}: {error:#}"))),
            }
        }
        let none =
            "no member has data that can be read\nhelp: nothing was changed; run `kubestead restore` with a backup";
        let (_, node, made) =
            salvaged.into_iter().max_by_key(|(is_sound, _, made)| (*is_sound, made.revision)).context(none)?;
        self.ui.event(Event::Notice(&format!("{node} has the newest data, at revision {}.", made.revision)));
        let mut copy = self.cache.scratch_file()?;
        self.download(node, &made.file, &copy).await?;
        copy.rewind()?;
        let backup = tokio::task::block_in_place(|| Unpacked::read(&made.file.name(), copy, &self.cache))?;
        self.restore(backup, forget).await
    }
}
