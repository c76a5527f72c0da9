//! Pull mode on a control-plane host. The host enrols its agent, publishes a hash of its files, and finds out whether
//! the other hosts agree.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use kubestead_engine::workspace::PullHost;
use kubestead_node::pull::Host;
use kubestead_protocol::{Enrolment, PullStatus, Report};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::roster::Introduction;
use kubestead_spec::{Diagnostic, Digest, Locked, Name};
use kubestead_sys::files::Record;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::driver::{self, AgreedRun};
use super::inputs::{self, Inputs};
use super::kubeconfig::{self, Kubeconfig};
use super::poll::{self, Poll};
use super::schedule::Situation;
use super::secrets_file::open_secrets;
use super::status_line::StatusLine;
use super::supply::Supply;
use super::{Holds, Options, POLL, agreement, founding, place, secrets};

/// How long to wait before founding a cluster. A host that already serves with these secrets, but that this file omits,
/// can make itself known in that time.
const GRACE: Duration = POLL.saturating_add(poll::ANSWER).saturating_add(Duration::from_secs(1));
/// An address that only the default route leads to.
const ANYWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

struct ControlPlaneHost<'a> {
    options: &'a Options,
    host: &'a Host,
    inputs: Arc<Mutex<Inputs>>,
    poll: Poll,
    kubeconfig: Kubeconfig,
    pull_status: Option<PullStatus>,
    blank_since: Option<Instant>,
}

impl ControlPlaneHost<'_> {
    /// Returns this host's node name and address. A node keeps its name, whatever the file says of its address.
    fn place(&self, cluster: &Cluster, report: Option<&Report>) -> Result<(Name, Ipv4Addr)> {
        let spec = report.and_then(|report| Some(&report.generation.as_ref()?.spec));
        let wipe = "stop this, and run `kubestead agent wipe`";
        ensure!(
            spec.is_none_or(|spec| spec.components.etcd.is_some()),
            Diagnostic::new("this host is a worker", format!("{wipe}, before it has another role"))
        );
        let enrolled = report.and_then(|report| Some(report.enrolment.clone()?.name));
        let running = spec.map(|spec| spec.address);
        if cluster.spec.control_plane.hosts.is_none() {
            ensure!(
                matches!(self.options.holds, Holds::OwnSecrets),
                Diagnostic::new(
                    "the file lists no control-plane host, so each with these secrets would found a cluster",
                    "list this one in controlPlane.hosts"
                )
            );
            let address = self.options.address.or(running.filter(|address| place::is_own(*address)));
            let address = address
                .or_else(|| place::address_towards(ANYWHERE))
                .with_context(|| Diagnostic::new("this host has no default route", "give it one"))?;
            if let Some(range) = cluster.range_around(address) {
                bail!(Diagnostic::new(
                    format!("this host's address {address} is inside {range}, which is for pods or Services"),
                    "choose other ranges in `network`"
                ));
            }
            return Ok((
                enrolled.or(cluster.control_plane_nodes().pop()).context("the file has no control plane")?,
                address,
            ));
        }
        match (place::entry(cluster)?, enrolled.zip(running)) {
            (Some(entry), Some((name, _))) if entry.pool.is_none() && *entry.name == name => Ok((name, entry.address)),
            // A node that the file no longer lists in the control plane still takes part in agreeing to its removal.
            (_, Some(own)) => Ok(own),
            (Some(entry), None) if entry.pool.is_none() => Ok((entry.name.clone(), entry.address)),
            (Some(entry), None) => bail!(Diagnostic::new(
                format!("this is the worker {}, which must not hold the secrets", entry.name),
                "give it --token in their place"
            )),
            (None, None) => {
                bail!(Diagnostic::new("the file lists no address of this host", "add it to controlPlane.hosts"))
            }
        }
    }

    /// Reads the host's files, enrols the agent, and returns what a run would work from.
    async fn prepare(&mut self) -> Result<(PullHost, Cluster, Digest)> {
        let file = &self.options.file;
        let report = self.host.report().await?;
        let cluster = inputs::cluster(file)?;
        let (node, address) = self.place(&cluster, report.as_deref())?;
        let (secrets, recipients) = match &self.options.holds {
            Holds::Secrets(path) => open_secrets(path, None)?,
            _ => secrets::own(self.host, file, &cluster).await?,
        };
        ensure!(
            secrets.cluster_name == *cluster.name(),
            Diagnostic::new(
                format!("the secrets belong to the cluster {}", secrets.cluster_name),
                "put that name in the file, or give this host other secrets"
            )
        );
        let own = PullHost { file: file.clone(), node, address, secrets, recipients };
        let (digest, by_path) = {
            let mut inputs = self.inputs.locked();
            (inputs.digest(&own, &cluster)?, inputs.supply.release().is_some())
        };
        self.host.take_binaries_by_path(by_path)?;
        self.introduce(&own, report).await?;
        own.save(&PullHost::path()).map(|_| (own, cluster, digest))
    }

    async fn introduce(&mut self, own: &PullHost, mut report: Option<Box<Report>>) -> Result<()> {
        let cluster = own.secrets.cluster_id;
        let signers = own.secrets.trusted_signers()?;
        match report.as_ref().and_then(|report| report.enrolment.as_ref()) {
            Some(known) => ensure!(
                (known.cluster, &known.name, &known.signers) == (cluster, &own.node, &signers),
                Diagnostic::new(
                    format!(
                        "this host is the node {} of the cluster with ID {}, which these files do not fit",
                        known.name, known.cluster
                    ),
                    "give it that cluster's; or stop this, and run `kubestead agent wipe`"
                )
            ),
            None => {
                self.host.enrol(Enrolment { cluster, name: own.node.clone(), signers: signers.clone() }).await?;
                report = self.host.report().await?;
            }
        }
        let introduction =
            Introduction { name: own.node.clone(), identity: report.context("the host has lost its stamp")?.identity };
        // Each signing gives a different signature, so the introduction is signed again only if it is no longer valid
        // or its content has changed.
        let says_it = |pull_status: &PullStatus| {
            pull_status.introduction.open::<Introduction>(cluster, &signers).is_ok_and(|said| said == introduction)
        };
        if !self.pull_status.as_ref().is_some_and(says_it) {
            self.pull_status =
                Some(PullStatus { introduction: own.secrets.sign(&introduction)?, inputs: None, waiting: None });
        }
        Ok(())
    }

    fn update_status(&mut self, change: impl FnOnce(&mut PullStatus)) -> Result<()> {
        let Some(pull_status) = &mut self.pull_status else { return Ok(()) };
        change(pull_status);
        self.host.update_status(pull_status.clone())
    }

    /// Keeps the kubeconfig for `--kubeconfig-group` current, or removes it if none is wanted. An error here blocks
    /// nothing else.
    async fn keep_kubeconfig(&mut self) -> Result<()> {
        let Some((group, own)) = self.options.kubeconfig_group.as_ref().zip(PullHost::here()) else {
            return kubestead_sys::files::remove(kubeconfig::PATH.as_ref());
        };
        self.kubeconfig.keep(
            kubeconfig::PATH.as_ref(),
            &own.secrets,
            kubeconfig::group_id(group).await?,
            Timestamp::now(),
        )
    }

    async fn agreed_run(&mut self) -> Result<AgreedRun> {
        let blank_since = self.blank_since.take();
        let prepared = self.prepare().await;
        // A host that remembers a cluster publishes no hash until it has seen the cluster serve. Otherwise a host that
        // does not remember the cluster would found it again.
        let remembers = |own: &PullHost| founding::require_no_mark(&own.file, Some(own.secrets.cluster_id)).is_err();
        let agreed = prepared.as_ref().ok().filter(|(own, ..)| self.poll.has_served() || !remembers(own));
        let agreed = agreed.map(|(.., digest)| *digest);
        self.update_status(|pull_status| pull_status.inputs = agreed)?;
        let (own, cluster, inputs) = prepared?;
        let answers = self.poll.all(&own, &cluster).await?;
        let listed = cluster.control_plane_nodes();
        ensure!(
            listed.contains(&own.node),
            Diagnostic::new(
                format!("the file no longer has {} in the control plane", own.node),
                "once `kubestead status` no longer shows it, stop this, and run `kubestead agent wipe`"
            )
        );
        let founds = !self.poll.has_served();
        // While a host does not answer, the control plane is not known to be blank. The checks for a founding are then
        // skipped, so that the unreachable host is reported as the reason to wait.
        let all_answer = listed.iter().all(|name| answers.get(name).is_some_and(Result::is_ok));
        if founds && all_answer {
            poll::require_may_found(&cluster).await?;
            founding::require_no_mark(&own.file, Some(own.secrets.cluster_id))?;
            founding::require_new_secrets(&own.file, &own.secrets, Timestamp::now())?;
        } else if !founds {
            founding::remember(&own.file, own.secrets.cluster_id);
        }
        let driver =
            agreement::driver(inputs, &listed, &self.poll.members(), &answers).map_err(|reason| anyhow!(reason))?;
        if founds {
            let since = *self.blank_since.insert(blank_since.unwrap_or_else(Instant::now));
            let is_alone = matches!(self.options.holds, Holds::OwnSecrets);
            ensure!(
                is_alone || since.elapsed() >= GRACE,
                "every control-plane host is blank, so a cluster is about to be founded"
            );
        }
        let heard = || listed.iter().filter_map(|name| answers.get(name)?.as_ref().ok());
        let is_silent = |name: &&Name| {
            self.poll.roster().is_some_and(|roster| roster.members.contains_key(*name))
                && !answers.get(*name).is_some_and(Result::is_ok)
        };
        Ok(AgreedRun {
            situation: Situation {
                files: inputs,
                identities: heard().map(|answer| answer.identity.clone()).collect(),
                roster_serial: self.poll.roster().map(|roster| roster.serial),
                have_etcd_data: heard().map(|answer| answer.has_etcd_data).collect(),
                driver,
            },
            forget: cluster.pull().iter().flat_map(|pull| &pull.forget).filter(is_silent).cloned().collect(),
            founds,
            own,
        })
    }
}

pub(super) async fn keep(options: &Options, host: &Host, supply: Supply) {
    let inputs = Arc::new(Mutex::new(Inputs::new(supply)));
    let (poll, kubeconfig, blank_since) = Default::default();
    let mut control_plane = ControlPlaneHost {
        options,
        host,
        inputs: inputs.clone(),
        poll,
        kubeconfig,
        pull_status: host.pull_status(),
        blank_since,
    };
    let (agreed_runs, following) = watch::channel(None);
    let work = driver::Work::default();
    let follow = async {
        let mut status_line = StatusLine::default();
        loop {
            let agreed_run = control_plane.agreed_run().await;
            let waiting = agreed_run
                .as_ref()
                .map_or_else(|error| Some(format!("{error:#}")), |agreed_run| work.waiting(agreed_run));
            let waiting = waiting.or(control_plane.keep_kubeconfig().await.err().map(|error| format!("{error:#}")));
            let updated = control_plane.update_status(|pull_status| pull_status.waiting.clone_from(&waiting));
            status_line.say(&match (waiting, updated, &agreed_run) {
                (Some(reason), ..) => reason,
                (_, Err(error), _) => format!("{error:#}"),
                (.., Ok(agreed_run)) if !agreed_run.is_ours() => {
                    format!("every host has these files, and {} applies them", agreed_run.situation.driver)
                }
                _ => "the cluster is as the files say".into(),
            });
            agreed_runs.send_replace(agreed_run.ok());
            sleep(POLL).await;
        }
    };
    tokio::join!(follow, driver::drive(following, &work, inputs, options.wait_timeout));
}
