//! Running a command as root on a machine, and reaching its agent that way.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use kubestead_protocol::Channel;
use kubestead_spec::layout;
use kubestead_spec::lock::Arch;
use kubestead_sys::process;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

const MARK: &str = "kubestead-host:";
/// How long a machine may take to answer.
const ANSWER: Duration = Duration::from_secs(12);

#[derive(Debug, Clone)]
pub enum Transport {
    Runc { root: PathBuf, container: String },
}

/// What is found at the far end.
pub enum Reach {
    /// The child carries the channel, and is killed when dropped.
    Agent(Channel, Box<Child>),
    Blank(Arch),
    AgentDown(Arch, String),
    Unreachable(String),
}

impl Transport {
    /// Each argument arrives as it is.
    pub fn command(&self, arguments: &[&str], terminal: bool) -> Command {
        match self {
            Self::Runc { root, container } => {
                let mut command = process::command("runc", ["--root"]);
                command.arg(root).arg("exec");
                if terminal {
                    command.args(["--tty", "--env", "TERM=xterm"]);
                }
                command.arg(container).args(arguments);
                command
            }
        }
    }

    pub async fn run(&self, arguments: &[&str], input: &[u8], deadline: Duration) -> Result<String> {
        process::finish(&mut self.command(arguments, false), input, deadline).await
    }

    /// Changes nothing on the machine. `patience` is for an agent that is still starting.
    pub async fn reach(&self, patience: Duration) -> Reach {
        let (agent, enrolment, data) = (layout::AGENT, layout::ENROLMENT, layout::ETCD_DATA);
        // The mark tells a machine that answered from a transport that failed.
        let script = format!(
            "held=blank; if [ -e {enrolment} ] || [ -e {data}/member ] || [ -e {agent} ]; then held=used; fi
             echo \"{MARK} $(uname -m) $held\" >&2
             [ -x {agent} ] || {{ echo 'it is not installed' >&2; exit 1; }}
             exec {agent} agent connect --wait {}",
            patience.as_secs()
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
        let failure = match timeout(ANSWER + patience, Channel::open(tokio::io::join(pipes.0, pipes.1))).await {
            Ok(Ok(channel)) => return Reach::Agent(channel, Box::new(child)),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {} s", (ANSWER + patience).as_secs()),
        };
        let mut said = Vec::new();
        if let Some(stderr) = child.stderr.take() {
            // What it has said by now is all that there is to go by.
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
    let (machine, held) = facts.trim().split_once(' ').unwrap_or_default();
    let arch = match machine {
        "x86_64" => Arch::Amd64,
        "aarch64" | "arm64" => Arch::Arm64,
        other => return Reach::Unreachable(format!("its architecture is {other}; only amd64 and arm64 are supported")),
    };
    if held == "blank" {
        Reach::Blank(arch)
    } else {
        Reach::AgentDown(arch, reason(rest).trim_start_matches("error: ").into())
    }
}
