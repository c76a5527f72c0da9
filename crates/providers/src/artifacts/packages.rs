//! The source `packages` takes binaries from conda-forge and Debian packages, which are unpacked and never installed.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_spec::layout::CNI_PLUGINS;
use kubestead_spec::lock::{Arch, HELM, Package, Release};
use kubestead_spec::{Name, VersionRequest};
use kubestead_sys::{files, process, require};
use tokio::task::spawn_blocking;

use super::{Cache, HELM_VERSION, Packages, unpack};

pub(crate) const SUITE: &str = "trixie";
pub(crate) const DEADLINE: Duration = Duration::from_secs(3600);

/// Each package, and the binaries that are taken from it.
pub(super) const CONDA: [(&str, &[&str]); 4] = [
    ("kubernetes-server", &["kube-apiserver", "kube-controller-manager", "kube-scheduler"]),
    ("kubernetes-node", &["kubelet", "kube-proxy"]),
    ("kubernetes-client", &["kubectl"]),
    ("coredns", &["coredns"]),
];
pub(super) const DEBIAN: [(&str, &[&str]); 5] = [
    ("etcd-server", &["etcd"]),
    ("etcd-client", &["etcdctl", "etcdutl"]),
    ("containerd", &["containerd", "containerd-shim-runc-v2", "ctr"]),
    ("runc", &["runc"]),
    ("containernetworking-plugins", CNI_PLUGINS),
];

/// Runs mmdebstrap in its own process group, because it sends SIGHUP to its whole group when it fails.
pub(crate) async fn finish_mmdebstrap(command: &mut tokio::process::Command) -> Result<()> {
    process::finish(command.process_group(0), &[], DEADLINE).await.map(drop)
}

/// Returns `name=version` for a locked package. Both package managers accept that form.
fn pinned(package: &str, locked: Option<&Release>) -> Option<String> {
    let (_, found) = locked?.packages.iter().find(|(name, _)| name.as_str() == package)?;
    Some(format!("{package}={}", found.version))
}

pub(super) async fn conda(
    cache: &Cache,
    version: VersionRequest,
    arch: Arch,
    locked: Option<&Release>,
) -> Result<Packages> {
    let request = |package: &str| if package == "coredns" { package.into() } else { format!("{package}={version}") };
    let requests = CONDA.map(|(package, _)| pinned(package, locked).unwrap_or_else(|| request(package)));
    from_conda(cache, arch, &CONDA, &requests)
        .await
        .with_context(|| format!("cannot get Kubernetes {version} from conda-forge"))
}

/// Fetches Helm from conda-forge, and returns it under the package name that it has in every source.
pub(super) async fn helm(cache: &Cache, arch: Arch, locked: Option<&Release>) -> Result<Packages> {
    let request = format!("kubernetes-{}", pinned(HELM, locked).unwrap_or(format!("{HELM}={HELM_VERSION}")));
    let found = from_conda(cache, arch, &[("kubernetes-helm", &["helm"])], &[request])
        .await
        .context("cannot get Helm from conda-forge")?;
    found.into_values().map(|package| Ok((HELM.parse()?, package))).collect()
}

async fn from_conda(
    cache: &Cache,
    arch: Arch,
    packages: &'static [(&str, &[&str])],
    requests: &[String],
) -> Result<Packages> {
    require("micromamba", "micromamba, or set artifacts.source to upstream", "the source `packages`")?;
    let scratch = cache.scratch()?;
    let store = cache.store();
    let prefix = scratch.path().join("environment");
    let platform = if arch == Arch::Arm64 { "linux-aarch64" } else { "linux-64" };
    let mut command = process::command(
        "micromamba",
        ["create", "--yes", "--quiet", "--no-deps", "-c", "conda-forge", "--platform", platform],
    );
    process::finish(command.arg("--prefix").arg(&prefix).args(requests), &[], DEADLINE).await?;

    let installed = files::list(&prefix.join("conda-meta"))?;
    let collect = move |(package, binaries): (&str, &[&str])| -> Result<(Name, Package)> {
        let version =
            installed.iter().find_map(|record| record.strip_prefix(package)?.strip_prefix('-')?.strip_suffix(".json"));
        let version = version.with_context(|| format!("micromamba did not install {package}"))?.replace('-', "=");
        let add = |binary: &&str| {
            let name = binary.parse::<Name>()?;
            let file = File::open(prefix.join("bin").join(binary));
            Ok((
                name.clone(),
                store.add(&name, file.with_context(|| format!("the package {package} has no {binary}"))?)?,
            ))
        };
        Ok((package.parse()?, Package { version, binaries: binaries.iter().map(add).collect::<Result<_>>()? }))
    };
    spawn_blocking(move || packages.iter().copied().map(collect).collect()).await?
}

pub(super) async fn debian(cache: &Cache, arch: Arch, locked: Option<&Release>) -> Result<Packages> {
    require("mmdebstrap", "the packages mmdebstrap and debian-archive-keyring", "the source `packages`")?;
    let scratch = cache.scratch()?;
    let store = cache.store();
    let archive = scratch.path().join("packages.tar");
    let include = DEBIAN.map(|(package, _)| pinned(package, locked).unwrap_or(package.into())).join(",");
    let mut command = process::command("mmdebstrap", ["--quiet", "--variant=extract", "--skip=check/qemu"]);
    command.args([format!("--architectures={arch}"), format!("--include={include}")]);
    // The names of the downloaded files hold their versions.
    command.arg(r#"--extract-hook=ls "$1"/var/cache/apt/archives >"$1"/downloads"#).arg(SUITE).arg(&archive);
    finish_mmdebstrap(&mut command)
        .await
        .context("cannot get etcd, containerd, runc and the CNI plugins from Debian")?;

    spawn_blocking(move || {
        let names = DEBIAN.map(|(_, binaries)| binaries).concat();
        let mut downloads = String::new();
        let in_programs = |path: &Path| {
            ["usr/bin", "usr/sbin", "usr/lib/cni"]
                .iter()
                .any(|folder| path.parent().is_some_and(|parent| parent.ends_with(folder)))
        };
        let wanted = |path: &Path| if in_programs(path) { unpack::by_file_name(path, &names) } else { None };
        let found = unpack::binaries(BufReader::new(File::open(archive)?), &store, wanted, |path, content| {
            if path == Path::new("./downloads") {
                content.read_to_string(&mut downloads)?;
            }
            Ok(())
        })?;
        let collect = |(package, binaries): (&str, &[&str])| {
            let version =
                downloads.lines().find_map(|file| file.strip_prefix(package)?.strip_prefix('_')?.split('_').next());
            let version =
                version.with_context(|| format!("mmdebstrap did not download {package}"))?.replace("%3a", ":");
            Ok((package.parse()?, Package { version, binaries: unpack::select(&found, package, binaries)? }))
        };
        DEBIAN.into_iter().map(collect).collect()
    })
    .await?
}
