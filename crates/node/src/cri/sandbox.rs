//! Proves that the runtime can start a container, by running the sandbox of a pod that does not exist.
//!
//! The kubelet sees every sandbox, and stops one that it does not know within two seconds. Ours is usually gone by
//! then. It lacks the kubelet's labels, by which the kubelet would look up its status and log that it has vanished.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_spec::layout;
use kubestead_spec::node::NodeSpec;
use kubestead_sys::{cgroups, files};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::messages::{
    DnsConfig, Id, ImageSpec, ImageStatusRequest, ImageStatusResponse, LinuxPodSandboxConfig,
    LinuxSandboxSecurityContext, ListPodSandboxRequest, ListPodSandboxResponse, NODE_NAMESPACE, NamespaceOption,
    PodSandboxConfig, PodSandboxFilter, PodSandboxMetadata, RunPodSandboxRequest, RuntimeConfigResponse,
    SYSTEMD_DRIVER, SecurityProfile,
};
use super::{Client, NOT_FOUND, Refused};

/// This is long enough for an emulated machine.
const DEADLINE: Duration = Duration::from_secs(45);
/// A wipe waits this long for a runtime, which may be hung.
const REMOVAL: Duration = Duration::from_secs(10);
/// The time that the kubelet gets to finish stopping the sandbox, if a removal has collided with that.
const SETTLE: Duration = Duration::from_millis(500);
/// The pod's name and UID. It is always the same, so a runtime that is stuck never collects more than one sandbox.
pub(super) const NAME: &str = "kubestead-runtime-check";

/// What the proof needs to know of a node.
pub(super) struct Setting<'a> {
    /// The sandbox image, if the runtime is ours.
    pub image: Option<&'a str>,
    /// Whether the kubelet uses systemd's cgroup driver, where the runtime does not tell it which to use.
    pub uses_systemd: bool,
    /// CRI-O makes this folder and never removes it.
    pub logs: &'a Path,
}

fn labels() -> BTreeMap<String, String> {
    BTreeMap::from([("kubestead.dev/check".to_owned(), "runtime".to_owned())])
}

fn request(uses_systemd: bool, logs: &Path) -> RunPodSandboxRequest {
    let security_context = LinuxSandboxSecurityContext {
        // The node's network needs no plugin, and the node's IPC needs no mount for shared memory.
        namespace_options: Some(NamespaceOption { network: NODE_NAMESPACE, ipc: NODE_NAMESPACE }),
        // The kubelet asks for this profile for every sandbox.
        seccomp: Some(SecurityProfile::default()),
    };
    // Both parents always exist, so no cgroup is left behind.
    let cgroup_parent = if uses_systemd { "system.slice" } else { "/" };
    let config = PodSandboxConfig {
        metadata: Some(PodSandboxMetadata { name: NAME.into(), uid: NAME.into(), namespace: layout::NAMESPACE.into() }),
        log_directory: logs.to_string_lossy().into_owned(),
        // Without a name server the runtime would copy the host's resolv.conf, which may not exist.
        dns_config: Some(DnsConfig { servers: vec!["127.0.0.1".into()] }),
        labels: labels(),
        linux: Some(LinuxPodSandboxConfig {
            cgroup_parent: cgroup_parent.into(),
            security_context: Some(security_context),
        }),
    };
    RunPodSandboxRequest { config: Some(config) }
}

impl Client {
    /// Returns the sandbox image of a runtime that is not ours. containerd 2 does not tell it.
    async fn sandbox_image(&mut self) -> Result<Option<String>> {
        let info = self.status(true).await?.info;
        let config = info.get("config").and_then(|config| serde_json::from_str::<Value>(config).ok());
        Ok(config.unwrap_or_default()["sandboxImage"].as_str().filter(|name| !name.is_empty()).map(String::from))
    }

    async fn has_image(&mut self, name: &str) -> Result<bool> {
        let request = ImageStatusRequest { image: Some(ImageSpec { image: name.into() }) };
        let answer: ImageStatusResponse = self.call("ImageService/ImageStatus", &request).await?;
        Ok(answer.image.is_some())
    }

    /// Returns whether the runtime uses systemd's cgroup driver. containerd 1 does not tell.
    async fn uses_systemd(&mut self) -> Option<bool> {
        let answer: RuntimeConfigResponse = self.call("RuntimeService/RuntimeConfig", &()).await.ok()?;
        Some(answer.linux?.cgroup_driver == SYSTEMD_DRIVER)
    }

    async fn stop_and_remove(&mut self, sandbox: &Id) -> Result<()> {
        for method in ["RuntimeService/StopPodSandbox", "RuntimeService/RemovePodSandbox"] {
            let done: Result<()> = self.call(method, sandbox).await;
            if let Err(error) = done
                && error.downcast_ref::<Refused>().is_none_or(|refused| refused.code != NOT_FOUND)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn remove(&mut self, sandbox: &Id) -> Result<()> {
        if self.stop_and_remove(sandbox).await.is_ok() {
            return Ok(());
        }
        sleep(SETTLE).await;
        self.stop_and_remove(sandbox).await
    }

    async fn remove_leftovers(&mut self) -> Result<()> {
        let request = ListPodSandboxRequest { filter: Some(PodSandboxFilter { label_selector: labels() }) };
        let listed: ListPodSandboxResponse = self.call("RuntimeService/ListPodSandbox", &request).await?;
        for sandbox in listed.items {
            // The UID is checked too, since a user's pod can have any label.
            if sandbox.metadata.is_some_and(|metadata| metadata.uid == NAME) {
                self.remove(&Id { id: sandbox.id }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn prove(&mut self, setting: &Setting<'_>) -> Result<()> {
        self.require_ready().await?;
        self.remove_leftovers().await?;
        let image = match setting.image {
            Some(image) => Some(image.to_owned()),
            None => self.sandbox_image().await?,
        };
        // The runtime would pull an image that it lacks, and a check must not need a registry.
        let Some(image) = image else { return Ok(()) };
        if !self.has_image(&image).await? {
            ensure!(image != layout::SANDBOX_IMAGE, "it lacks the sandbox image {image}");
            return Ok(());
        }
        let request = request(self.uses_systemd().await.unwrap_or(setting.uses_systemd), setting.logs);
        let sandbox: Id = self.call("RuntimeService/RunPodSandbox", &request).await?;
        self.remove(&sandbox).await
    }
}

/// Starts a sandbox in the node's own network, and removes it again. If the runtime lacks a sandbox image that it would
/// have to pull, this only checks that the runtime says that it is ready. Only one call may run at a time.
pub(crate) async fn start_sandbox(spec: &NodeSpec) -> Result<()> {
    let components = &spec.components;
    let socket = components.runtime_socket().context("the node has no container runtime")?;
    let containerd = components.containerd.as_ref().map(|runtime| runtime.sandbox_image.as_str());
    let crio = components.crio.as_ref().map(|runtime| runtime.sandbox_image.as_str());
    let driver = components.kubelet.as_ref().and_then(|kubelet| kubelet.process.config["cgroupDriver"].as_str());
    let uses_systemd = driver.map_or_else(cgroups::is_v2, |driver| driver == "systemd");
    let logs = Path::new(layout::RUN).join(NAME);
    let setting = Setting { image: containerd.or(crio), uses_systemd, logs: &logs };

    let proof = async { Client::connect(Path::new(socket)).await?.prove(&setting).await };
    let outcome = timeout(DEADLINE, proof).await;
    let removed = files::remove(&logs);
    outcome.ok().with_context(|| format!("no answer within {} s", DEADLINE.as_secs()))??;
    removed
}

/// Removes the sandbox of a proof that was interrupted. Its cgroup is not among those of the pods.
pub(crate) async fn remove_sandbox(spec: &NodeSpec) -> Result<()> {
    let socket = spec.components.runtime_socket().context("the node has no container runtime")?;
    timeout(REMOVAL, async { Client::connect(Path::new(socket)).await?.remove_leftovers().await }).await?
}
