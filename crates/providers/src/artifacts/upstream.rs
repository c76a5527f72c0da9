//! The source `upstream`: each project's own release, checked against its published checksum.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use futures::future::try_join_all;
use kubestead_spec::cluster::Artifacts;
use kubestead_spec::layout::CNI_PLUGINS;
use kubestead_spec::lock::{Arch, Artifact, CRIO, HELM, Package, Release};
use kubestead_spec::{Name, Version, VersionRequest};
use tokio::task::spawn_blocking;

use super::download::Downloader;

use super::{Cache, HELM_VERSION, Packages, unpack};

const KUBERNETES: &[&str] =
    &["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"];

pub(super) struct Project {
    pub name: &'static str,
    pub version: String,
}

/// One file to fetch, as `<host>/<path>`.
struct Download {
    file: String,
    checksum: String,
    /// The binaries that the archive holds, or the one binary that the file itself is.
    binaries: &'static [&'static str],
}

/// Returns the projects of a Kubernetes release, each at the version that goes with it or at its locked version.
pub(super) async fn projects(
    from: &Artifacts,
    request: VersionRequest,
    locked: Option<&Release>,
) -> Result<Vec<Project>> {
    let version: Version = match request.exact() {
        Some(exact) => exact,
        None => {
            let newest = Downloader::new(from)?.text(&format!("dl.k8s.io/release/stable-{request}.txt")).await?;
            newest
                .trim()
                .parse()
                .ok()
                .with_context(|| format!("the newest patch of {request} is not given as a version"))?
        }
    };
    let pairings = [
        ("kubernetes", version.to_string()),
        // etcd 3.6 accepts only members that have run 3.5.32 or later.
        ("etcd", if version.minor >= 34 { "3.6.5" } else { "3.5.32" }.into()),
        ("containerd", "2.1.5".into()),
        ("runc", "1.3.3".into()),
        ("cni-plugins", "1.8.0".into()),
        ("coredns", "1.12.1".into()),
        ("crictl", format!("1.{}.0", version.minor.min(Version::NEWEST_TESTED.minor))),
    ];
    let locked = |project: &str| {
        locked?.packages.iter().find(|(name, _)| name.as_str() == project).map(|(_, package)| package.version.clone())
    };
    Ok(pairings.into_iter().map(|(name, version)| Project { name, version: locked(name).unwrap_or(version) }).collect())
}

/// Returns the project for Helm, or for the CRI-O that matches the release's minor version. A version that the release
/// has locked takes precedence.
pub(super) fn extra(name: &'static str, release: &Release) -> Project {
    // A minor version of CRI-O has its first patch releases by the time that Kubestead is tested with it.
    let usual = match (name, release.kubernetes.minor) {
        (HELM, _) => HELM_VERSION.into(),
        (_, minor) if minor <= Version::NEWEST_TESTED.minor => format!("1.{minor}.2"),
        (_, minor) => format!("1.{minor}.0"),
    };
    let locked = release.packages.iter().find(|(package, _)| package.as_str() == name);
    Project { name, version: locked.map_or(usual, |(_, package)| package.version.clone()) }
}

impl Project {
    fn downloads(&self, arch: Arch) -> Vec<Download> {
        let version = &self.version;
        // A `checksum` that starts with a dot is a suffix for the file's name. Any other names a file in the same
        // folder.
        let release = |repository: &str, file: String, checksum: &str, binaries| {
            let folder = format!("github.com/{repository}/releases/download/v{version}");
            let checksum = if checksum.starts_with('.') {
                format!("{folder}/{file}{checksum}")
            } else {
                format!("{folder}/{checksum}")
            };
            vec![Download { file: format!("{folder}/{file}"), checksum, binaries }]
        };
        let elsewhere =
            |file: String, binaries| vec![Download { checksum: format!("{file}.sha256sum"), file, binaries }];
        match self.name {
            HELM => elsewhere(format!("get.helm.sh/helm-v{version}-linux-{arch}.tar.gz"), &["helm"]),
            CRIO => elsewhere(
                format!("storage.googleapis.com/cri-o/artifacts/cri-o.{arch}.v{version}.tar.gz"),
                &["crio", "conmon", "pinns"],
            ),
            "etcd" => release(
                "etcd-io/etcd",
                format!("etcd-v{version}-linux-{arch}.tar.gz"),
                "SHA256SUMS",
                &["etcd", "etcdctl", "etcdutl"],
            ),
            "containerd" => {
                let file = format!("containerd-static-{version}-linux-{arch}.tar.gz");
                release("containerd/containerd", file, ".sha256sum", &["containerd", "containerd-shim-runc-v2", "ctr"])
            }
            "runc" => release("opencontainers/runc", format!("runc.{arch}"), "runc.sha256sum", &["runc"]),
            "cni-plugins" => release(
                "containernetworking/plugins",
                format!("cni-plugins-linux-{arch}-v{version}.tgz"),
                ".sha256",
                CNI_PLUGINS,
            ),
            "coredns" => {
                release("coredns/coredns", format!("coredns_{version}_linux_{arch}.tgz"), ".sha256", &["coredns"])
            }
            "crictl" => release(
                "kubernetes-sigs/cri-tools",
                format!("crictl-v{version}-linux-{arch}.tar.gz"),
                ".sha256",
                &["crictl"],
            ),
            _ => {
                let download = |binaries: &'static [&'static str]| {
                    let file = format!("dl.k8s.io/release/v{version}/bin/linux/{arch}/{}", binaries[0]);
                    Download { checksum: format!("{file}.sha256"), file, binaries }
                };
                KUBERNETES.chunks(1).map(download).collect()
            }
        }
    }

    pub async fn download(&self, cache: &Cache, from: &Artifacts, arch: Arch) -> Result<Packages> {
        let downloader = Downloader::new(from)?;
        let found =
            try_join_all(self.downloads(arch).into_iter().map(|download| self.take(cache, &downloader, download)))
                .await?;
        let package = Package { version: self.version.clone(), binaries: found.into_iter().flatten().collect() };
        Ok([(self.name.parse()?, package)].into())
    }

    async fn take(
        &self,
        cache: &Cache,
        downloader: &Downloader,
        download: Download,
    ) -> Result<BTreeMap<Name, Artifact>> {
        let scratch = cache.scratch()?;
        let store = cache.store();
        let project = self.name;
        let path = scratch.path().join("download");
        downloader.checked(&download.file, &download.checksum, &path).await?;
        spawn_blocking(move || {
            let file = BufReader::new(File::open(path)?);
            if let [binary] = download.binaries
                && !download.file.ends_with("gz")
            {
                let name: Name = binary.parse()?;
                return Ok([(name.clone(), store.add(&name, file)?)].into());
            }
            let found = unpack::binaries(
                GzDecoder::new(file),
                &store,
                // CRI-O's archive also has a shell completion file with the same name as the binary.
                |path| {
                    let is_extra = path.iter().any(|part| part == "completions" || part == "contrib");
                    if is_extra { None } else { unpack::by_file_name(path, download.binaries) }
                },
                |_, _| Ok(()),
            )?;
            unpack::select(&found, project, download.binaries)
        })
        .await?
    }
}
