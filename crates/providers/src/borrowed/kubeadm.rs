//! Reads a host that kubeadm manages, and connects to its ports, before anything of Kubestead is installed on it.

use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kubestead_protocol::{API_MARK, Stream};
use kubestead_spec::Secret;
use kubestead_spec::kubeadm::Reading;
use kubestead_sys::process;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use crate::Transport;

/// Reads a host's kubeadm setup, including the files in `paths` that exist and every static pod manifest.
pub async fn read(transport: &Transport, paths: &[String]) -> Result<Reading> {
    let words: Vec<&str> = ["sh", "-s", "--"].into_iter().chain(paths.iter().map(String::as_str)).collect();
    // If standard error were empty, a failure would quote standard output, which contains keys.
    let script = format!("echo 'it cannot be read' >&2\n{}", include_str!("kubeadm.sh"));
    parse(&transport.run(&words, script.as_bytes(), process::QUICK).await?)
}

fn parse(printed: &str) -> Result<Reading> {
    let (_, lines) = printed.split_once("\nkubestead-reading\n").context("its shell did not run our script")?;
    let mut reading = Reading::default();
    for line in lines.lines() {
        let mut words = line.split(' ');
        let key = words.next().unwrap_or_default();
        let mut text = || {
            let bytes = BASE64_STANDARD.decode(words.next().unwrap_or_default()).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        match key {
            "hostname" => reading.hostname = text().trim().to_lowercase(),
            "kubelet" => reading.kubelet = Some(text().split_terminator('\0').skip(1).map(Into::into).collect()),
            "files" => reading.max_open_files = text().trim().parse().unwrap_or(u64::MAX),
            "cpus" => reading.cpus = text().trim().parse().unwrap_or(1),
            "cgroup2" => reading.cgroup_v2 = true,
            "file" => drop(reading.files.insert(text(), Secret::new(text()))),
            "end" => return Ok(reading),
            _ => {}
        }
    }
    bail!("its answer broke off")
}

/// Runs `work` on a connection to a port on the host's loopback address. It uses one SSH session, and needs no port
/// forwarding.
pub async fn with_port<T>(
    transport: &Transport,
    port: u16,
    work: impl AsyncFnOnce(Box<dyn Stream>) -> Result<T>,
) -> Result<T> {
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{port} || exit; echo {API_MARK}; cat <&3 & cat >&3; kill $!");
    let mut command = transport.command(&["bash", "-c", &script], false);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    let (output, input) = child.stdout.take().zip(child.stdin.take()).context("both were piped")?;
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    let run = async {
        while !line.trim_ascii_end().ends_with(API_MARK.as_bytes()) {
            ensure!(output.read_until(b'\n', &mut line).await? > 0, "nothing listens on its port {port}");
        }
        work(Box::new(tokio::io::join(output, input))).await
    };
    let result = timeout(process::QUICK * 2, run).await.ok().with_context(|| format!("its port {port} is silent"));
    // The command ends with the connection. Wait for that, because sshd allows only a few sessions at once.
    let _ = timeout(std::time::Duration::from_secs(1), child.wait()).await;
    result?
}
