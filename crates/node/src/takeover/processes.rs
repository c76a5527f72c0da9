//! Stopping and starting kubeadm's kubelet and static pods. No other container is touched.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_spec::kubeadm::{KUBELET_CONFIG, KUBELET_UNIT};
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::{files, process};
use tokio::time::{Instant, sleep};

use crate::{Root, systemd};

/// How long each group of static pods has between SIGTERM and SIGKILL. An API server would wait a minute for its
/// watches, so it gets little time. etcd transfers its leadership, and then exits by itself.
const GRACE: [(&[Component], Duration); 2] = [
    (&[Component::Scheduler, Component::ControllerManager, Component::ApiServer], Duration::from_secs(2)),
    (&[Component::Etcd], Duration::from_secs(15)),
];
const KILLED: Duration = Duration::from_secs(30);

fn bar(root: &Root) -> std::path::PathBuf {
    root.at(format!("{}/{KUBELET_UNIT}.d/kubestead.conf", layout::UNITS))
}

async fn systemctl(verb: &[&str]) -> Result<String> {
    process::run("systemctl", verb.iter().chain(&[KUBELET_UNIT])).await
}

pub(super) async fn kubelet_is_enabled() -> bool {
    systemctl(&["is-enabled"]).await.is_ok_and(|state| state.trim() == "enabled")
}

/// Stops kubeadm's kubelet, and adds a drop-in that keeps it from starting. Disabling the unit is not enough, since an
/// upgrade of its package starts it again.
pub(super) async fn stop_kubelet(root: &Root) -> Result<()> {
    let text =
        format!("# Written by Kubestead, whose own kubelet runs here.\n[Unit]\nConditionPathExists={KUBELET_CONFIG}\n");
    files::ensure(&bar(root), text, files::PUBLIC)?;
    systemctl(&["disable", "--no-reload"]).await?;
    systemd::reload().await?;
    systemctl(&["stop"]).await.map(drop)
}

pub(crate) fn unbar_kubelet(root: &Root) -> Result<()> {
    files::remove(&bar(root))?;
    let _ = bar(root).parent().map(std::fs::remove_dir);
    Ok(())
}

pub(super) async fn start_kubelet(root: &Root, enable: bool) -> Result<()> {
    unbar_kubelet(root)?;
    if enable {
        systemctl(&["enable", "--no-reload"]).await?;
    }
    systemd::reload().await?;
    systemctl(&["start", "--no-block"]).await.map(drop)
}

/// Stops the containers of kubeadm's control plane. Their sandboxes are left, because they hold no port and the next
/// kubelet removes them.
pub(super) async fn stop_static_pods(root: &Root, spec: &NodeSpec) -> Result<()> {
    if spec.components.etcd.is_none() {
        return Ok(());
    }
    let (name, binary) = spec.binaries.iter().find(|(name, _)| name.as_str() == "ctr").context("there is no ctr")?;
    let program = root.store().path(name, &binary.file).to_string_lossy().into_owned();
    let address = format!("--address={}", spec.components.runtime_socket().context("there is no runtime")?);
    let ctr = async |words: Vec<String>| {
        process::run(&program, [address.clone(), "--namespace=k8s.io".into()].into_iter().chain(words)).await
    };
    let words = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
    for (components, grace) in GRACE {
        let filters = components.iter().map(|component| {
            let pod = format!(r#"labels."io.kubernetes.pod.name"=="{component}-{}""#, spec.name);
            format!(
                r#"{pod},labels."io.kubernetes.pod.namespace"==kube-system,labels."io.cri-containerd.kind"==container"#
            )
        });
        let containers = ctr(words("containers list --quiet").into_iter().chain(filters).collect()).await?;
        let started = Instant::now();
        let mut sent = None;
        loop {
            let tasks = ctr(words("tasks list")).await?;
            let live = tasks.lines().filter(|line| !line.contains("STOPPED")).filter_map(|line| line.split(' ').next());
            let live: Vec<&str> = live.filter(|id| containers.lines().any(|ours| ours == *id)).collect();
            let Some(first) = live.first() else { break };
            if started.elapsed() > grace + KILLED {
                bail!("the container {first} does not end");
            }
            let signal = if started.elapsed() < grace { "TERM" } else { "KILL" };
            if sent != Some(signal) {
                for id in &live {
                    // The error is ignored, because the command fails for a container that has exited meanwhile.
                    let _ = ctr(words(&format!("tasks kill --signal={signal} {id}"))).await;
                }
            }
            sent = Some(signal);
            sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(())
}
