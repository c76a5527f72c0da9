//! The machine API's server. It runs for as long as its lock file exists, and that file is deleted with the cluster.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::{Name, layout};
use kubestead_sys::{files, process};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::{Answer, Call};
use crate::artifacts::Cache;
use crate::local::{Local, Wish, machine};
use crate::{MachineInfo, Machines, Provider};

const LOCK: &str = "porter.lock";
const POLL: Duration = Duration::from_millis(250);

pub(in crate::local) fn is_running(folder: &Path) -> bool {
    File::open(folder.join(LOCK)).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Starts or ends the machine API of a cluster.
pub(in crate::local) async fn keep(folder: &Path, name: &Name, wanted: bool) -> Result<()> {
    if wanted && is_running(folder) {
        return Ok(());
    }
    files::remove(&folder.join(LOCK))?;
    if wanted {
        let mut command = std::process::Command::new(layout::OWN_BINARY);
        let started = Instant::now();
        command
            .arg0("kubestead")
            .args(["agent", "porter", name.as_str()])
            .env("KUBESTEAD_LOCAL_DIR", crate::local::state());
        command.current_dir("/").process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().context("cannot start the porter")?;
        while !is_running(folder) {
            ensure!(child.try_wait()?.is_none() && started.elapsed() < process::QUICK, "the porter has not started");
            sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

async fn streams(stream: &UnixStream) -> Result<[OwnedFd; 3]> {
    let receive = || {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut passed = RecvAncillaryBuffer::new(&mut room);
        rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut passed, RecvFlags::CMSG_CLOEXEC)?;
        let rights = |message| if let RecvAncillaryMessage::ScmRights(all) = message { Some(all) } else { None };
        Ok(passed.drain().filter_map(rights).flatten().collect::<Vec<_>>())
    };
    stream
        .async_io(Interest::READABLE, receive)
        .await?
        .try_into()
        .map_err(|_| anyhow!("the call has brought no streams"))
}

async fn answer(local: &Local, stream: &mut UnixStream) -> Result<Answer> {
    let [input, output, errors] = streams(stream).await?;
    let mut line = String::new();
    BufReader::new((&mut *stream).take(1 << 20)).read_line(&mut line).await?;
    Ok(match serde_json::from_str(&line)? {
        Call::List => {
            let found = local.inventory().await?;
            let made = |(name, info)| {
                if let MachineInfo::Made { address, running } = info { Some((name, (address, running))) } else { None }
            };
            Answer::Machines(found.owner, found.machines.into_iter().filter_map(made).collect())
        }
        Call::Create(node) => Answer::Made(local.create(&node).await?),
        Call::Delete(id, node) => local.delete(id, &node).await.map(|()| Answer::Ended(0))?,
        Call::Run(node, arguments) => {
            let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
            let transport = local.transport(&node).await?;
            let mut child = transport
                .command(&words, false)
                .stdin(input)
                .stdout(output)
                .stderr(errors)
                .kill_on_drop(true)
                .spawn()?;
            tokio::select! {
                status = child.wait() => Answer::Ended(status?.code().map_or(u8::MAX, |code| code as u8)),
                _ = stream.read_u8() => Answer::Ended(u8::MAX),
            }
        }
    })
}

/// Listens on a socket in `folder`, which is a machine's `/var/lib`. The full path would be too long for a socket, so
/// the socket is bound through the folder's file descriptor.
fn listen(local: &Arc<Local>, folder: &File) -> Result<JoinHandle<()>> {
    let name = Path::new(layout::PORTER_SOCKET).file_name().unwrap_or_default();
    let path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    files::optional(std::fs::remove_file(&path))?;
    let listener = UnixListener::bind(&path)?;
    let local = local.clone();
    Ok(tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
                let local = local.clone();
                tokio::spawn(async move {
                    let answer =
                        answer(&local, &mut stream).await.unwrap_or_else(|error| Answer::Failed(format!("{error:#}")));
                    stream.write_all(format!("{}\n", serde_json::json!(answer)).as_bytes()).await
                });
            }
        }
    }))
}

pub async fn serve(cluster: Name) -> Result<()> {
    let wish = Wish { machine_api: true, ..Wish::default() };
    let prefix = format!("{cluster}-cp-");
    let local = Arc::new(Local::new(cluster, wish, Cache::from_environment()?));
    let path = local.folder.join(LOCK);
    let machines = local.folder.join(machine::FOLDER);
    let lock = File::create(&path)?;
    lock.lock()?;
    let lock_inode = lock.metadata()?.ino();
    // The listeners are indexed by the inode of their folder. Each folder stays open so that its inode is not reused.
    let mut listeners = BTreeMap::<u64, (File, JoinHandle<()>)>::new();
    while path.metadata().is_ok_and(|found| found.ino() == lock_inode) {
        let is_control_plane = |name: &String| name.strip_prefix(&prefix).is_some_and(|id| id.parse::<u32>().is_ok());
        let open = |name: String| {
            File::open(machines.join(name).join("var-lib"))
                .ok()
                .and_then(|folder| Some((folder.metadata().ok()?.ino(), folder)))
        };
        let folders: BTreeMap<u64, File> =
            files::list(&machines).unwrap_or_default().into_iter().filter(is_control_plane).filter_map(open).collect();
        for (_, (_folder, listener)) in listeners.extract_if(.., |inode, _| !folders.contains_key(inode)) {
            listener.abort();
        }
        for (inode, folder) in folders {
            if !listeners.contains_key(&inode)
                && let Ok(listener) = listen(&local, &folder)
            {
                listeners.insert(inode, (folder, listener));
            }
        }
        sleep(POLL).await;
    }
    Ok(())
}
