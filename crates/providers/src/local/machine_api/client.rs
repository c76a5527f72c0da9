//! The client by which a control-plane node calls the machine API.

use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use kubestead_protocol::Holder;
use kubestead_spec::{ClusterId, Diagnostic, Name, layout};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::{Answer, Call};
use crate::{ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Transport};

const CALL: Duration = Duration::from_secs(300);

fn not_offered() -> Diagnostic {
    Diagnostic::new("the porter only lists, makes and deletes machines", "use the command line")
}

fn call(call: &Call) -> Result<Answer> {
    let absent = Diagnostic::new(
        "the porter, which makes local machines for the operator, is not running",
        "run `kubestead apply`",
    );
    let mut stream = UnixStream::connect(layout::PORTER_SOCKET).ok().context(absent)?;
    let read_timeout = if matches!(call, Call::Run(..)) { None } else { Some(CALL) };
    stream.set_read_timeout(read_timeout)?;
    let input = std::io::stdin();
    let output = std::io::stdout();
    let errors = std::io::stderr();
    let streams = [input.as_fd(), output.as_fd(), errors.as_fd()];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut passed = SendAncillaryBuffer::new(&mut room);
    passed.push(SendAncillaryMessage::ScmRights(&streams));
    rustix::net::sendmsg(&stream, &[IoSlice::new(&[0])], &mut passed, SendFlags::empty())?;
    stream.write_all(format!("{}\n", serde_json::to_string(call)?).as_bytes())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).context("the porter does not answer")?;
    match serde_json::from_str(&line).context("the porter has not answered")? {
        Answer::Failed(reason) => bail!(reason),
        answer => Ok(answer),
    }
}

async fn ask(request: Call) -> Result<Answer> {
    tokio::task::spawn_blocking(move || call(&request)).await?
}

/// Runs a command on a machine with this process's streams, and returns its exit status.
pub fn run_through(node: Name, arguments: Vec<String>) -> Result<u8> {
    let Answer::Ended(code) = call(&Call::Run(node, arguments))? else { bail!(kubestead_protocol::Error::Malformed) };
    Ok(code)
}

pub struct MachineApi;

#[async_trait]
impl Provider for MachineApi {
    async fn inventory(&self) -> Result<Inventory> {
        let Answer::Machines(owner, machines) = ask(Call::List).await? else {
            bail!(kubestead_protocol::Error::Malformed)
        };
        let machines =
            machines.into_iter().map(|(name, (address, running))| (name, MachineInfo::Made { address, running }));
        Ok(Inventory { owner, work: None, machines: machines.collect() })
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn claim(&self, _: &Holder) -> Result<Claim> {
        bail!(not_offered())
    }

    fn machines(&self) -> Result<&dyn Machines> {
        Ok(self)
    }

    async fn transport(&self, node: &Name) -> Result<Transport> {
        Ok(Transport::MachineApi(node.clone()))
    }

    async fn api(&self, _: &Name) -> Result<ApiRoute> {
        bail!(not_offered())
    }
}

#[async_trait]
impl Machines for MachineApi {
    async fn prepare(&self, _: ClusterId) -> Result<()> {
        bail!(not_offered())
    }

    async fn create(&self, node: &Name) -> Result<Ipv4Addr> {
        let Answer::Made(address) = ask(Call::Create(node.clone())).await? else {
            bail!(kubestead_protocol::Error::Malformed)
        };
        Ok(address)
    }

    async fn start(&self, _: &Name) -> Result<()> {
        bail!(not_offered())
    }

    async fn stop(&self, _: &Name) -> Result<()> {
        bail!(not_offered())
    }

    async fn delete(&self, id: ClusterId, node: &Name) -> Result<()> {
        ask(Call::Delete(id, node.clone())).await.map(drop)
    }

    async fn release(&self, _: ClusterId) -> Result<()> {
        bail!(not_offered())
    }
}
