//! What can be asked of one member, each with its time limit.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::Endpoint;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, sleep, timeout_at};

use crate::connection::{Connection, Credentials, Refused};
use crate::messages::{
    AddMember, AlarmAction, Compact, Defragment, GetSnapshot, GetStatus, ListMembers, Members, MoveLeader, Page,
    PromoteMember, Range, RemoveMember, Request, Status, UpdateMember,
};
use crate::snapshot::{self, WHOLE_DATABASE};

/// The time limit for most requests, and for connecting.
const QUICK: Duration = Duration::from_secs(5);
/// The time limit for listing the members. It is short, because every run asks, even when there is no quorum.
const LIST: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
enum Address {
    Tls {
        host: String,
        port: u16,
        credentials: Credentials,
    },
    /// A Unix socket in a folder. The folder is held open, because its path may be too long for a socket's address.
    Socket {
        folder: Arc<File>,
        name: &'static str,
    },
}

/// A client of one member. Each request has a connection of its own.
///
/// A member that does not listen yet is waited for, up to the request's time limit. Reads are also repeated while the
/// member is unavailable, and changes are sent only once. A learner refuses everything except [`Client::status`].
#[derive(Clone)]
pub struct Client(Address);

/// Returns the first key that sorts after all the keys with this prefix. The prefix must not be empty.
fn prefix_end(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    // No byte of UTF-8 text is 0xff, so this cannot overflow.
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}

fn no_answer(limit: Duration) -> anyhow::Error {
    anyhow!("etcd has not answered within {} s", limit.as_secs())
}

/// Repeats an attempt until it succeeds, etcd refuses it for good, or the time is up.
async fn retry<T, F: Future<Output = Result<T>>>(limit: Duration, attempt: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut last_error = no_answer(limit);
    while let Ok(outcome) = timeout_at(deadline, attempt()).await {
        match outcome {
            Err(error) if error.downcast_ref::<Refused>().is_none_or(Refused::is_unavailable) => last_error = error,
            outcome => return outcome,
        }
        if Instant::now() + RETRY >= deadline {
            break;
        }
        sleep(RETRY).await;
    }
    Err(last_error)
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

impl Client {
    /// Returns a client of the member at this host and port. The member's certificate must name the host.
    pub fn new(host: impl Into<String>, port: u16, credentials: Credentials) -> Self {
        Self(Address::Tls { host: host.into(), port, credentials })
    }

    pub(crate) fn at_socket(folder: &Path, name: &'static str) -> Result<Self> {
        Ok(Self(Address::Socket { folder: File::open(folder)?.into(), name }))
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        match &self.0 {
            Address::Tls { host, port, credentials } => {
                let open = async {
                    let stream = TcpStream::connect((host.as_str(), *port)).await?;
                    stream.set_nodelay(true)?;
                    Connection::open(stream, host, credentials).await
                };
                open.await.with_context(|| format!("cannot reach etcd at {host}:{port}"))
            }
            Address::Socket { folder, name } => {
                let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
                Connection::open_plain(UnixStream::connect(path).await.context("cannot reach etcd")?).await
            }
        }
    }

    async fn read<R: Request>(&self, request: R, limit: Duration) -> Result<R::Answer> {
        retry(limit, || async { self.connect().await?.call(&request).await }).await
    }

    async fn change<R: Request>(&self, request: R, limit: Duration) -> Result<()> {
        let mut connection = retry(QUICK, || self.connect()).await?;
        within(limit, connection.call(&request)).await?;
        Ok(())
    }

    /// Returns the member's status. This works without a quorum.
    pub async fn status(&self) -> Result<Status> {
        self.read(GetStatus {}, QUICK).await
    }

    /// Returns the members as a quorum knows them.
    pub async fn members(&self) -> Result<Members> {
        self.read(ListMembers { linearizable: true }, LIST).await
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<()> {
        self.change(AddMember { peer_urls: [peer_url], is_learner: true }, QUICK).await
    }

    /// Gives a learner its vote. etcd refuses until the learner has caught up.
    pub async fn promote(&self, id: u64) -> Result<()> {
        self.change(PromoteMember { id }, QUICK).await
    }

    pub async fn set_peer_url(&self, id: u64, peer_url: String) -> Result<()> {
        self.change(UpdateMember { id, peer_urls: [peer_url] }, QUICK).await
    }

    pub async fn remove_member(&self, id: u64) -> Result<()> {
        self.change(RemoveMember { id }, QUICK).await
    }

    /// Moves the leadership to another voting member. Does nothing if this member is not the leader, or is alone.
    pub async fn hand_on_leadership(&self) -> Result<()> {
        let list = self.members().await?;
        let mut outcome = Ok(());
        for other in list.members.iter().filter(|other| other.id != list.own_id() && !other.is_learner) {
            if self.status().await?.leader != list.own_id() {
                return Ok(());
            }
            outcome = self.change(MoveLeader { target_id: other.id }, QUICK).await;
        }
        outcome
    }

    /// Fails unless every member that has started serves a linearizable read, and no alarm is raised.
    pub async fn require_healthy_cluster(&self) -> Result<()> {
        let Address::Tls { credentials, .. } = &self.0 else { return self.require_healthy_member().await };
        for member in self.members().await?.members {
            for url in &member.client_urls {
                let Some(Endpoint { host, port: Some(port) }) = Endpoint::of_url(url) else {
                    return Err(anyhow!("the member {} has the client URL {url}", member.name));
                };
                let health = Self::new(host, port, credentials.clone()).require_healthy_member().await;
                health.with_context(|| format!("the member {} is not healthy", member.name))?;
            }
        }
        Ok(())
    }

    async fn require_healthy_member(&self) -> Result<()> {
        self.get("health").await?;
        let alarms = self.read(AlarmAction::Get, QUICK).await?.alarms;
        ensure!(alarms.is_empty(), "etcd has raised an alarm");
        Ok(())
    }

    /// Clears the alarms of all members.
    pub async fn disarm_alarms(&self) -> Result<()> {
        for alarm in self.read(AlarmAction::Get, QUICK).await?.alarms {
            self.change(AlarmAction::Deactivate(alarm), QUICK).await?;
        }
        Ok(())
    }

    /// Returns a key's value. A member answers only if it has a quorum and has caught up.
    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let page = self.read(Range { key: key.into(), ..Range::default() }, QUICK).await?;
        Ok(page.entries.into_iter().next().map(|entry| entry.value))
    }

    /// Counts the keys that start with a prefix.
    pub async fn count(&self, prefix: &str) -> Result<u64> {
        let range = Range { key: prefix.into(), range_end: prefix_end(prefix), count_only: true, ..Range::default() };
        Ok(self.read(range, QUICK).await?.count)
    }

    /// Returns up to `limit` of the keys that start with a prefix, in order. `after` is the last key of the previous
    /// page.
    pub async fn page(&self, prefix: &str, after: Option<&[u8]>, limit: u64) -> Result<Page> {
        let key = match after {
            Some(last) => [last, b"\0"].concat(),
            None => prefix.into(),
        };
        self.read(Range { key, range_end: prefix_end(prefix), limit, count_only: false }, QUICK).await
    }

    /// Discards the history before a revision, and returns once its pages are free.
    pub async fn compact(&self, revision: u64) -> Result<()> {
        self.change(Compact { revision, physical: true }, WHOLE_DATABASE).await
    }

    /// Rewrites the member's database without its free pages. The member serves no requests meanwhile.
    pub async fn defragment(&self) -> Result<()> {
        self.change(Defragment {}, WHOLE_DATABASE).await
    }

    /// Saves a snapshot with the hash that etcd appends to it. Only the owner can read the file, and it gets its name
    /// once the hash has been checked.
    pub async fn save_snapshot(&self, path: &Path) -> Result<()> {
        let save = async {
            let mut connection = retry(QUICK, || self.connect()).await?;
            snapshot::save(connection.call_streaming(&GetSnapshot {}).await?, path).await
        };
        within(WHOLE_DATABASE, save).await.context("cannot save a snapshot")
    }
}
