//! Running a command as root on a machine, and reaching its agent that way.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_protocol::{API_MARK, Channel, Stream};
use kubestead_spec::layout;
use kubestead_spec::lock::Arch;
use kubestead_sys::{cgroups, process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::ssh::Connection;

const MARK: &str = "kubestead-host:";

/// The exit status with which ssh reports its own failure, as opposed to a failure of the remote command.
const SSH_FAILED: i32 = 255;

#[derive(Debug, Clone)]
pub enum Transport {
    Runc {
        root: PathBuf,
        container: String,
    },
    Host {
        sudo: bool,
    },
    Ssh(Arc<Connection>),
    /// Runs commands through the machine API, from a local control-plane node to another local machine.
    MachineApi(kubestead_spec::Name),
}

#[derive(Debug, Clone)]
pub enum ApiRoute {
    /// Connects to the API server's port at this name or address.
    Direct(String),
    /// Connects through a command on the node, so it needs neither an open port nor SSH port forwarding.
    Tunnel(Transport),
    /// Connects to a server in this very process, as tests have one.
    InProcess(Arc<dyn ApiInProcess>),
}

/// An API server that needs no network to be reached.
pub trait ApiInProcess: std::fmt::Debug + Send + Sync {
    fn connect(&self) -> Result<Box<dyn Stream>>;
}

impl ApiRoute {
    pub async fn open(&self) -> Result<Box<dyn Stream>> {
        let transport = match self {
            Self::Direct(host) => {
                let stream = TcpStream::connect((host.as_str(), layout::port::API)).await?;
                return Ok(stream.set_nodelay(true).map(|()| Box::new(stream))?);
            }
            Self::InProcess(server) => return server.connect(),
            Self::Tunnel(transport) => transport,
        };
        let mut command = transport.command(&[layout::AGENT, "agent", "connect", "--api"], false);
        // The child need not be killed, because it exits when its input closes.
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (output, input) = child.stdout.take().zip(child.stdin.take()).context("both were piped")?;
        let mut output = BufReader::new(output);
        let mut line = Vec::new();
        while output.read_until(b'\n', &mut line).await? > 0 {
            if line.trim_ascii_end().ends_with(API_MARK.as_bytes()) {
                return Ok(Box::new(tokio::io::join(output, input)));
            }
        }
        let said = child.wait_with_output().await?.stderr;
        bail!("{}", process::last_lines(&String::from_utf8_lossy(&said), 1).trim_start_matches("error: "))
    }

    /// Returns the host that another client on this machine, such as kubectl, would connect to, if that is known to
    /// work.
    pub fn host(&self) -> Option<&str> {
        match self {
            Self::Direct(host) => Some(host.as_str()).filter(|host| *host != "127.0.0.1"),
            Self::Tunnel(Transport::Ssh(connection)) => connection.direct_host.as_deref(),
            Self::Tunnel(_) | Self::InProcess(_) => None,
        }
    }
}

/// Reduces a command's failure to the command's own message, without the transport's command line.
fn unwrap_failure(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<process::Failed>() {
        Some(failed) if failed.status.code() == Some(SSH_FAILED) => anyhow!("the connection was lost. {}", failed.said),
        Some(failed) if !failed.said.is_empty() => anyhow!("{}", failed.said.trim_start_matches("error: ")),
        _ => error,
    }
}

/// The result of an attempt to reach a machine's agent.
pub enum Reach {
    /// The agent answered on this channel. If a child process carries the channel, it is killed when it is dropped.
    Agent(Channel, Option<Box<Child>>),
    Blank(Arch),
    AgentDown(Arch, String),
    Unreachable(String),
}

/// On cgroup v2, commands run in this cgroup of a local machine, beside its systemd. While a command ran in the
/// machine's root cgroup, the kernel would not let systemd enable any controller, and the kubelet could not start.
pub(crate) const COMMANDS_CGROUP: &str = "init.scope";

impl Transport {
    /// Returns a command that runs `arguments` on the machine. Each argument arrives unchanged.
    pub fn command(&self, arguments: &[&str], terminal: bool) -> Command {
        match self {
            Self::Runc { root, container } => {
                let mut command = process::command("runc", ["--root"]);
                command.arg(root).arg("exec");
                if cgroups::is_v2() {
                    command.args(["--cgroup", COMMANDS_CGROUP]);
                }
                if terminal {
                    command.args(["--tty", "--env", "TERM=xterm"]);
                }
                command.arg(container).args(arguments);
                command
            }
            Self::Host { sudo: true } => process::command("sudo", [&["-n", "--"], arguments].concat()),
            Self::Host { sudo: false } => process::command("env", [&["--"], arguments].concat()),
            Self::Ssh(connection) => connection.command(arguments, terminal),
            Self::MachineApi(node) => {
                process::command(layout::AGENT, [&["agent", "through", node.as_str(), "--"], arguments].concat())
            }
        }
    }

    /// Returns a command that runs a shell script. The script finds system programs whatever the login's `PATH` is.
    pub fn shell(&self, script: &str, arguments: &[&str], terminal: bool) -> Command {
        let script = format!("PATH=$PATH:{}; {script}", layout::SYSTEM_PATH);
        self.command(&[&["sh", "-c", &script, "kubestead"], arguments].concat(), terminal)
    }

    /// Returns whether this transport's commands work only while this process is running.
    pub fn needs_us(&self) -> bool {
        matches!(self, Self::Ssh(_))
    }

    pub async fn run(&self, arguments: &[&str], input: &[u8], deadline: Duration) -> Result<String> {
        process::finish(&mut self.command(arguments, false), input, deadline).await.map_err(unwrap_failure)
    }

    /// Runs a script with the rest of a file as its input.
    pub async fn feed(&self, script: &str, input: File, deadline: Duration) -> Result<String> {
        process::finish_reading(&mut self.shell(script, &[], false), input, deadline).await.map_err(unwrap_failure)
    }

    /// Connects to the machine's agent, and changes nothing on the machine. The machine gets `answer` to respond, and
    /// an agent that is still starting gets `wait_timeout` more.
    pub async fn reach(&self, answer: Duration, wait_timeout: Duration) -> Reach {
        let agent = layout::AGENT;
        let enrolment = layout::ENROLMENT;
        let data = layout::ETCD_DATA;
        // The marker line distinguishes a machine that answered from a transport that failed.
        let script = format!(
            "held=blank; if [ -e {enrolment} ] || [ -e {data}/member ] || [ -e {agent} ]; then held=used; fi
             echo \"{MARK} $(uname -m) $held\" >&2
             [ -x {agent} ] || {{ echo 'it is not installed' >&2; exit 1; }}
             exec {agent} agent connect --wait {}",
            wait_timeout.as_secs()
        );
        let mut command = self.command(&["sh", "-c", &script], false);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                return Reach::Unreachable(format!("cannot run {:?}: {error}", command.as_std().get_program()));
            }
        };
        let pipes = child.stdout.take().zip(child.stdin.take()).expect("both were piped");
        let failure = match timeout(answer + wait_timeout, Channel::open(tokio::io::join(pipes.0, pipes.1))).await {
            Ok(Ok(channel)) => return Reach::Agent(channel, Some(Box::new(child))),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {} s", (answer + wait_timeout).as_secs()),
        };
        let mut said = Vec::new();
        if let Some(stderr) = child.stderr.take() {
            // The read may time out. The output received until then is all that can explain the failure.
            let _ = timeout(Duration::from_secs(1), stderr.take(1 << 16).read_to_end(&mut said)).await;
        }
        explain(&String::from_utf8_lossy(&said), failure)
    }
}

fn explain(said: &str, failure: String) -> Reach {
    let reason = |text: &str| Some(process::last_lines(text, 1)).filter(|line| !line.is_empty()).unwrap_or(failure);
    let Some((facts, rest)) = said.split_once(MARK).and_then(|(_, rest)| rest.split_once('\n')) else {
        return Reach::Unreachable(reason(said));
    };
    let (machine, host_state) = facts.trim().split_once(' ').unwrap_or_default();
    let arch = match machine.parse::<Arch>() {
        Ok(arch) => arch,
        Err(unsupported) => return Reach::Unreachable(unsupported.cause),
    };
    if host_state == "blank" {
        Reach::Blank(arch)
    } else {
        Reach::AgentDown(arch, reason(rest).trim_start_matches("error: ").into())
    }
}
