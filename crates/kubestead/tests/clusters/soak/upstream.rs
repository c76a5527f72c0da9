//! A cluster from the source `upstream`, through a loopback server that stands in for the download sites.
//!
//! Upstream's own binaries cannot be had here. The server holds conda-forge's and Debian's, and the lock
//! is told that containerd is Debian's 1.7.

use std::fs;

use kubestead_providers::artifacts::Cache;
use kubestead_spec::cluster::{Artifacts, Source};
use kubestead_spec::lock::{Arch, Lock};
use kubestead_testkit::mirror::Mirror;
use kubestead_testkit::turn;
use serde_json::json;

#[test]
#[ignore = "long"]
fn a_cluster_comes_up_from_the_upstream_layout() {
    let _turn = turn();
    let cache = Cache::from_environment().unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let packages = Artifacts { source: Source::Packages, ..Artifacts::default() };
    let resolving = cache.resolve(&packages, "1.33.4".parse().unwrap(), Arch::OURS);
    let release = runtime.block_on(resolving).unwrap();
    let mirror = Mirror::with_release("1.33.4", "3.5.32", |name| match name {
        "crictl" => b"#!/bin/sh\necho $CONTAINER_RUNTIME_ENDPOINT\n".into(),
        // The mirror has these too, and this cluster needs none of them.
        "helm" | "crio" | "conmon" | "pinns" | "crun" => Vec::new(),
        _ => fs::read(cache.store().path(&name.parse().unwrap(), &release.binary(name).unwrap().1)).unwrap(),
    });

    let mut cluster = crate::cluster(
        json!({"version": "1.33", "artifacts": {"source": null, "mirror": mirror.url}, "pools": [{"name": "w"}]}),
    );
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("cache"));
    let from = Artifacts { mirror: Some(mirror.url.clone()), ..Artifacts::default() };
    let scratch = Cache::at(cluster.path("scratch"));
    let releases = vec![runtime.block_on(scratch.resolve(&from, "1.33".parse().unwrap(), Arch::OURS)).unwrap()];
    fs::write(cluster.path("cluster.lock"), Lock { releases, ..Lock::default() }.to_yaml().replace("2.1.5", "1.7.24"))
        .unwrap();
    let renamed: Vec<_> = mirror
        .state()
        .files
        .iter()
        .filter(|(path, _)| path.contains("2.1.5"))
        .map(|(path, content)| {
            let checksums = String::from_utf8(content.clone()).map(|text| text.replace("2.1.5", "1.7.24").into_bytes());
            (path.replace("2.1.5", "1.7.24"), checksums.unwrap_or(content.clone()))
        })
        .collect();
    mirror.state().files.extend(renamed);
    assert!(cluster.apply().contains(&"fetch-artifacts cluster.lock".into()));
    assert_eq!(cluster.on("w-1", "crictl").ok(), "unix:///run/containerd/containerd.sock");
    cluster.load_image();
    cluster.serve("cp-1", "w-1");
    assert_eq!(cluster.plan(), [""; 0]);
}
