//! Comparing a chart with its Helm release, and installing or upgrading that release.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::stream::{self, StreamExt};
use kubestead_plan::addons::Addon;
use kubestead_plan::{Change, Setting};
use kubestead_spec::{Digest, Secret, cluster};
use serde_json::{Map, Value, json};
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::api::{Found, STAMP};
use crate::faults::{Immutable, gather, shorten};
use crate::helm::Helm;
use crate::limits::TooLarge;
use crate::namespace::Presence;
use crate::shield::{self, Kept};
use crate::{
    Api, Effect, Faults, Id, Object, PARALLEL, RETRYING, Record, Release, ReleaseId, Rendered, State, diff, jobs,
    namespace,
};

/// The time that Helm gets on top of an add-on's timeout, since that timeout applies to each hook separately.
pub(crate) const SLACK: Duration = Duration::from_secs(600);

/// A chart's settings, together with everything that has been read for it from the user's files.
#[derive(Clone)]
pub struct Chart {
    pub settings: cluster::Helm,
    /// The path of a local chart and the hash of its content. It is `None` for a chart that is fetched.
    pub local: Option<(PathBuf, Digest)>,
    pub values: Map<String, Value>,
    /// The content of those values files that were encrypted.
    pub secret_values: Vec<Value>,
    pub password: Option<Secret>,
}

impl Chart {
    /// Guesses the chart's name from its reference, for use when Helm cannot report the name.
    pub fn likely_name(&self) -> &str {
        let reference = self.settings.chart.as_deref().unwrap_or_default();
        reference.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }

    /// Runs a command that takes this chart and its values.
    async fn run(&self, helm: &Helm, mut command: Command, addon: &Addon) -> Result<String> {
        let archive = match &self.local {
            Some((path, _)) => std::path::absolute(path)?,
            None => helm.fetch(&self.settings, self.password.as_ref()).await?,
        };
        command.arg(archive).args(["--namespace", &addon.namespace, "--values=-"]);
        let values = json!(self.values).to_string();
        Helm::finish(command, values.as_bytes(), addon.timeout.duration() + SLACK).await.map_err(|error| {
            anyhow!(diff::scrub(&format!("{error:#}"), self.secret_values.iter().flat_map(diff::texts).collect()))
        })
    }

    /// Renders the chart without a cluster, so the result may differ from what is finally installed.
    pub async fn render_offline(&self, helm: &Helm, addon: &Addon) -> Result<Rendered> {
        let command = helm.command(&["install", "--dry-run=client", "--output=json", addon.name.as_str()]);
        Rendered::read(&ReleaseId::of(addon), &self.run(helm, command, addon).await?, true)
    }
}

/// How a chart differs from the cluster.
#[derive(Default)]
pub struct Comparison {
    /// The reason why Helm must run, or `None` if it need not.
    pub work: Option<String>,
    pub effect: Effect,
    /// The release as Helm's dry run renders it. It is `None` if the installed release already has these inputs.
    pub rendered: Option<Rendered>,
    /// The objects of the installed release, if that release already has these inputs. Otherwise it is empty.
    pub installed: Vec<Object>,
}

/// Compares one add-on's chart with a cluster, or installs it there.
pub struct Installation<'a> {
    pub api: &'a Api,
    pub addon: &'a Addon,
    pub chart: &'a Chart,
    /// The objects of the add-ons that are not charts.
    pub wanted: &'a BTreeSet<Id>,
    /// Whether the user has agreed to scale a StatefulSet down although that deletes the claims of the removed pods.
    pub may_lose_claims: bool,
}

impl Installation<'_> {
    pub fn id(&self) -> ReleaseId {
        ReleaseId::of(self.addon)
    }

    fn inputs(&self) -> Digest {
        let Chart { settings, local, values, .. } = self.chart;
        let id = self.id();
        let source = local
            .as_ref()
            .map_or(json!([settings.repository, settings.chart, settings.version]), |(_, content)| json!(content));
        let mut all = json!([id, source, values]);
        all.sort_all_objects();
        Digest::of(all.to_string().as_bytes())
    }

    /// Returns whether values must be hidden from output, because the new ones or those that they replace were
    /// encrypted.
    fn is_hidden(&self, record: &Record) -> bool {
        record.has_secret_values || !self.chart.secret_values.is_empty()
    }

    /// Reads the add-on's release, or returns `None` if there is none. A release that is not ours is an error, unless
    /// the add-on sets `adopt`.
    pub async fn release(&self) -> Result<Option<Release>> {
        let release = Release::read(self.api, &self.id()).await?;
        ensure!(
            self.addon.adopt || release.as_ref().is_none_or(|release| release.is_ours),
            "{} was there before; `adopt: true` takes it over",
            self.id()
        );
        Ok(release)
    }

    async fn upgrade(&self, helm: &Helm, more: &[&str]) -> Result<String> {
        let Addon { name, timeout, adopt, .. } = self.addon;
        let mut command = helm.command(&["upgrade", "--install", name.as_str(), "--create-namespace"]);
        command.arg(format!("--labels={STAMP}={}", self.api.cluster)).arg(format!("--timeout={timeout}"));
        command.args(["--reset-values", "--server-side=true", "--force-conflicts"]);
        command.arg(format!("--take-ownership={adopt}")).args(more);
        self.chart.run(helm, command, self.addon).await
    }

    async fn render(&self, helm: &Helm, record: &Record) -> Result<Rendered> {
        let printed = self.upgrade(helm, &["--dry-run=server", "--output=json"]).await?;
        Rendered::read(&self.id(), &printed, self.is_hidden(record))
    }

    /// Returns what Helm would change in an existing object. Helm also writes by server-side apply, so a dry run under
    /// its field manager gives the answer.
    async fn edit_effect(&self, object: &Object, Found { place, live }: &Found) -> Result<Effect> {
        let mut body = object.body.clone();
        self.id().mark(&mut body);
        let would_be = self.api.try_patch(place, &body, "fieldManager=helm&force=true").await?;
        Ok(Effect::of_edit(&place.id, live.json(), &would_be, object.hidden))
    }

    /// Returns whether this is a Job of the release whose edit changes an immutable field. Helm cannot make that edit,
    /// so the Job is deleted before Helm runs.
    fn is_outdated_job(&self, found: &Found, edit: &Result<Effect>) -> bool {
        found.id().is_job()
            && self.id().has_made(&found.live)
            && edit.as_ref().is_err_and(|error| error.is::<Immutable>())
    }

    async fn would_change(&self, object: &Object, is_repeat: bool) -> Result<Effect> {
        let Some(place) = self.api.place(&object.id, object.version()).await? else {
            return Ok(Effect::of_creation(&object.id));
        };
        let Some(live) = self.api.client.get_as(&place.path).await? else {
            return Ok(if is_repeat && object.expires() { Effect::default() } else { Effect::of_creation(&place.id) });
        };
        let found = Found { place, live };
        let edit = self.edit_effect(object, &found).await;
        if !is_repeat && self.is_outdated_job(&found, &edit) { Ok(Effect::of_new_run(found.id())) } else { edit }
    }

    async fn differences(&self, objects: &[Object], is_repeat: bool) -> (Effect, Option<Faults>) {
        let outcomes: Vec<_> =
            stream::iter(objects).map(|object| self.would_change(object, is_repeat)).buffered(PARALLEL).collect().await;
        gather(objects.iter().zip(outcomes))
    }

    /// Returns the release's objects if it is deployed, and the record says that the present inputs gave this revision.
    fn current(&self, record: &Record, release: Option<&Release>) -> Result<Option<Vec<Object>>> {
        let is_recorded = |release: &&Release| {
            release.status == "deployed"
                && record.release == Some((self.id(), release.revision))
                && record.inputs == Some(self.inputs())
        };
        release.filter(is_recorded).map(|release| release.objects(self.is_hidden(record))).transpose()
    }

    /// Returns what an upgrade does with the objects that the chart no longer has: it either keeps or deletes each.
    async fn departures(&self, record: &Record, release: &Release, objects: &[Object]) -> Result<Effect> {
        let kept = shield::in_upgrade(self.api, record, release, objects, self.wanted).await?;
        let mut effect = Effect::default();
        for old in release.all_objects()?.iter().filter(|old| objects.iter().all(|new| new.id != old.id)) {
            let is_kept = kept.iter().any(|kept| kept.is(&old.id));
            let fate = is_kept.then(|| "no longer in it, and kept".into());
            effect.changes.push(Change::live(Setting::object(&old.id), Some("in the chart".into()), fate));
            effect.deletes |= !is_kept;
        }
        Ok(effect)
    }

    /// Compares the chart with the cluster, and changes nothing. It calls `helm` only if the chart must be rendered.
    pub async fn compare(&self, record: &Record, helm: impl AsyncFnOnce() -> Result<Helm>) -> Result<Comparison> {
        let release = self.release().await?;
        // The release and its objects may still be there, but they are about to go.
        if namespace::presence(self.api, &self.addon.namespace).await? == Presence::Terminating {
            return Ok(Comparison { work: Some("its namespace is being deleted".into()), ..Comparison::default() });
        }
        let may_fail = |faults: Faults| format!("it may fail: {faults}");
        if let Some(objects) = self.current(record, release.as_ref())? {
            let (effect, faults) = self.differences(&objects, true).await;
            let drift = (!effect.changes.is_empty()).then(|| "its objects have drifted from its release".into());
            return Ok(Comparison { work: faults.map(may_fail).or(drift), effect, rendered: None, installed: objects });
        }
        let reason = match &release {
            None if record.release.as_ref().is_some_and(|(id, _)| *id == self.id()) => "its release is gone".into(),
            None => "it is not installed".into(),
            Some(release) if release.is_locked() => bail!("its release is {}", release.status),
            Some(release) if release.status != "deployed" => format!("its release is {}", release.status),
            Some(_) if record.inputs == Some(self.inputs()) => "its release has been changed without Kubestead".into(),
            Some(_) => "its chart or its values have changed".into(),
        };
        let rendered = self.render(&helm().await?, record).await?;
        let (mut effect, faults) = self.differences(&rendered.objects, false).await;
        if let Some(release) = &release {
            effect.add(self.departures(record, release, &rendered.objects).await?);
        }
        Ok(Comparison {
            work: Some(faults.map_or(reason, may_fail)),
            effect,
            rendered: Some(rendered),
            installed: Vec::new(),
        })
    }

    /// Returns the Jobs that must be recreated. It fails if claims would be deleted without the user's consent.
    async fn outdated_jobs(&self, objects: &[Object], is_repeat: bool) -> Result<Vec<Found>> {
        let mut outdated = Vec::new();
        for object in objects.iter().filter(|object| object.id.is_job() || object.id.is_stateful_set()) {
            let Some(found) = self.api.live(&object.id).await? else { continue };
            let edit = self.edit_effect(object, &found).await;
            // Helm would write to a Job that is being deleted, and the new one would never start.
            let is_ending =
                found.id().is_job() && found.live.metadata.is_terminating() && self.id().has_made(&found.live);
            if !is_repeat && (is_ending || self.is_outdated_job(&found, &edit)) {
                outdated.push(found);
            } else if let Ok(effect) = edit
                && !self.may_lose_claims
            {
                effect.require_no_loss()?;
            }
        }
        Ok(outdated)
    }

    /// Protects the objects that must stay, deletes outdated Jobs, prepares the namespace, and then runs Helm once.
    async fn attempt(
        &self,
        helm: &Helm,
        record: &mut Record,
        release: Option<&Release>,
        is_repeat: bool,
    ) -> Result<()> {
        let objects = match self.render(helm, record).await {
            Ok(rendered) => rendered.objects,
            // The dry run of a first install lacks the kinds in the chart's own `crds` folder.
            Err(error) if release.is_none() && !error.is::<TooLarge>() => Vec::new(),
            Err(error) => return Err(error),
        };
        let outdated = self.outdated_jobs(&objects, is_repeat).await?;
        let kept: Vec<Kept> = match release {
            Some(release) => shield::in_upgrade(self.api, record, release, &objects, self.wanted).await?,
            None => Vec::new(),
        };
        record.busy = true;
        shield::raise(self.api, &self.addon.name, record, &kept).await?;
        for job in &outdated {
            jobs::retire(self.api, job, self.addon.timeout.duration()).await.with_context(|| job.id().to_string())?;
        }
        namespace::make(self.api, self.addon, &objects).await?;
        match self.upgrade(helm, &[]).await {
            Ok(_) => Ok(()),
            Err(error) => Err(self.explain(&error, &objects).await),
        }
    }

    /// Returns a shorter error for a failed upgrade, since Helm quotes a whole object for one immutable field. Such
    /// fields are looked for only after Helm has failed, because a hook may deal with them.
    async fn explain(&self, error: &anyhow::Error, objects: &[Object]) -> anyhow::Error {
        let outcomes: Vec<_> =
            stream::iter(objects).map(|object| self.would_change(object, true)).buffered(PARALLEL).collect().await;
        let is_immutable = |outcome: &Result<Effect>| outcome.as_ref().is_err_and(|error| error.is::<Immutable>());
        match gather(objects.iter().zip(outcomes).filter(|(_, outcome)| is_immutable(outcome))) {
            (_, Some(faults)) => faults.into(),
            (_, None) => anyhow!(shorten(&format!("{error:#}"))),
        }
    }

    /// Installs or upgrades the release if needed, and returns its objects. It never uninstalls or rolls back.
    pub async fn install(&self, record: &mut Record, helm: impl AsyncFnOnce() -> Result<Helm>) -> Result<Vec<Object>> {
        let mut release = self.release().await?;
        let current = self.current(record, release.as_ref())?;
        let is_repeat = current.is_some();
        if let Some(objects) = current
            && let (effect, None) = self.differences(&objects, true).await
            && effect.changes.is_empty()
        {
            return Ok(objects);
        }
        let helm = helm().await?;
        if let Some(release) = release.as_mut().filter(|release| release.is_locked()) {
            let cure = "if nobody is, run `helm rollback` on it";
            ensure!(record.busy, "{} is {}, so another Helm may be at work on it; {cure}", release.id, release.status);
            release.mark_failed(self.api).await?;
        }
        record.releases.insert(self.id());
        record.has_secret_values = self.is_hidden(record);
        record.set(State::Pending, "a run has begun to install it");
        record.inputs = Some(self.inputs());
        record.release = None;
        let started = Instant::now();
        let revision = |release: &Option<Release>| release.as_ref().map(|release| release.revision);
        let (upgraded, release) = loop {
            let upgraded = self.attempt(&helm, record, release.as_ref(), is_repeat).await;
            let now = self.release().await?;
            // If there is no new revision, Helm has run nothing, not even a hook, so a retry is safe. It may succeed,
            // since another add-on may be about to install a missing kind.
            let is_untouched = revision(&now) == revision(&release);
            let may_pass = is_untouched && upgraded.as_ref().is_err_and(|error| !error.is::<TooLarge>());
            if !may_pass || started.elapsed() >= RETRYING.min(self.addon.timeout.duration()) {
                break (upgraded, now);
            }
            sleep(RETRYING / 5).await;
        };
        // The release can still be locked if Helm lost its connection to the API, or was killed for taking too long.
        record.busy = release.as_ref().is_some_and(Release::is_locked);
        let release = upgraded.and(release.context("helm has stored no release"))?;
        record.release = Some((self.id(), release.revision));
        record.has_secret_values = !self.chart.secret_values.is_empty();
        release.objects(self.is_hidden(record))
    }
}
