//! Polling the other hosts for their state.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::join_all;
use kubestead_engine::workspace::PullHost;
use kubestead_pki::Signed;
use kubestead_protocol::call;
use kubestead_providers::pull::meet;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::layout::port;
use kubestead_spec::roster::Roster;
use kubestead_spec::{Diagnostic, Name};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::agreement::{Answer, Answers};

pub(super) const ANSWER: Duration = Duration::from_secs(3);

/// Remembers the newest roster that any control-plane host has shown.
#[derive(Default)]
pub(super) struct Poll {
    roster: Option<(Signed, Roster)>,
    /// Whether any host has been seen to serve. A roster does not prove that, since an interrupted founding leaves one.
    has_served: bool,
}

impl Poll {
    pub fn roster(&self) -> Option<&Roster> {
        self.roster.as_ref().map(|(_, roster)| roster)
    }

    pub fn members(&self) -> BTreeSet<Name> {
        self.roster().into_iter().flat_map(Roster::control_plane).map(|(name, _)| name.clone()).collect()
    }

    async fn ask(&self, own: &PullHost, name: &Name, address: Ipv4Addr) -> Result<(Answer, Option<Signed>)> {
        let (mut channel, pull_status) = meet(name, address, &own.secrets, ANSWER).await?;
        let report = channel.ask(&call::last_report(), ANSWER).await?;
        let serial = self.roster().map_or(0, |roster| roster.serial);
        let newer = channel.ask(&call::roster_after(serial), ANSWER).await?;
        // A host that has lost its disk may have a file that lists none of the other hosts. It is sent the roster, so
        // that it learns that there is a cluster.
        if self.has_served
            && report.roster.is_none()
            && let Some((signed, _)) = self.roster.as_ref()
        {
            let _ = channel.ask(&call::put_roster(signed.clone()), ANSWER).await;
        }
        let answer = Answer {
            inputs: pull_status.inputs,
            has_served: report.has_served(),
            is_proven: report.proven,
            has_etcd_data: report.has_etcd_data,
            identity: report.identity,
        };
        Ok((answer, newer))
    }

    /// Polls every control-plane host that the cluster file or the roster lists, and returns their answers.
    pub async fn all(&mut self, own: &PullHost, cluster: &Cluster) -> Result<Answers> {
        let signers = own.secrets.trusted_signers()?;
        let mut answers = Answers::new();
        loop {
            let recorded =
                self.roster().into_iter().flat_map(Roster::control_plane).map(|(name, member)| (name, member.address));
            let listed = cluster.listed().filter(|host| host.pool.is_none()).map(|host| (host.name, host.address));
            let hosts: BTreeMap<&Name, Ipv4Addr> = recorded.chain([(&own.node, own.address)]).chain(listed).collect();
            let unasked = hosts.into_iter().filter(|(name, _)| !answers.contains_key(*name));
            let heard =
                join_all(unasked.map(async |(name, address)| (name.clone(), self.ask(own, name, address).await))).await;
            if heard.is_empty() {
                break;
            }
            for (name, heard) in heard {
                if let Ok((_, Some(signed))) = &heard
                    && let roster = signed.open::<Roster>(own.secrets.cluster_id, &signers)?
                    && self.roster().is_none_or(|known| known.serial < roster.serial)
                {
                    self.roster = Some((signed.clone(), roster));
                }
                answers.insert(name, heard.map(|(answer, _)| answer).map_err(|error| error.to_string()));
            }
        }
        for (name, answer) in answers.iter_mut().filter_map(|(name, answer)| Some((name, answer.as_mut().ok()?))) {
            self.has_served |= answer.has_served;
            answer.is_proven &= self
                .roster()
                .and_then(|roster| roster.members.get(name))
                .is_some_and(|member| member.is(&answer.identity));
        }
        Ok(answers)
    }

    /// Returns whether this process has ever seen the cluster run.
    pub fn has_served(&self) -> bool {
        self.has_served
    }
}

/// Returns whether a host's metrics show that it is a node. Reading them needs no key of its cluster. They are not
/// authenticated, so they are only ever used to block a founding.
async fn is_a_node(address: Ipv4Addr) -> bool {
    let read = async {
        let mut stream = TcpStream::connect((address, port::AGENT_HTTP)).await.ok()?;
        let mut text = String::new();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.ok()?;
        stream.take(1 << 16).read_to_string(&mut text).await.ok().map(|_| text)
    };
    let text = timeout(ANSWER, read).await.ok().flatten().unwrap_or_default();
    // A node refuses its metrics to a host that it does not know, and that refusal also shows that it is a node.
    text.ends_with(kubestead_node::CLOSED_TO_STRANGERS)
        || text.lines().any(|line| line.strip_prefix("kubestead_generation ").is_some_and(|number| number != "0"))
}

/// Fails if `provider.pull.mayFound` is false, or a listed worker is already a node. Both are signs, from outside the
/// control plane's disks, that there has been a cluster.
pub(super) async fn require_may_found(cluster: &Cluster) -> Result<()> {
    let cure = "bring the control plane's disks back, or run `kubestead restore`";
    ensure!(
        cluster.pull().is_some_and(|pull| pull.may_found),
        Diagnostic::new(
            "the control plane is blank, and provider.pull.mayFound is false",
            format!("{cure}; or set that to true, for a new and empty cluster")
        )
    );
    let workers = cluster.listed().filter(|host| host.pool.is_some());
    let nodes = join_all(workers.map(async |host| is_a_node(host.address).await.then_some(host.name))).await;
    match nodes.into_iter().flatten().next() {
        Some(name) => bail!(Diagnostic::new(
            format!("the control plane is blank, but {name} is a node of a cluster"),
            format!("{cure}; or wipe the workers, for a new and empty cluster")
        )),
        None => Ok(()),
    }
}
