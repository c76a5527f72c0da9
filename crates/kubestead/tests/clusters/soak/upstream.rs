//! A cluster from the source `upstream`, through a loopback server that stands in for the download sites.
//!
//! Upstream's own binaries cannot be had here. The server holds conda-forge's and Debian's, with
//! containerd 2 from Debian's testing suite, so the configuration for containerd 2 is run for real.

use std::fs;

use kubestead_providers::artifacts::Cache;
use kubestead_spec::cluster::{Artifacts, Source};
use kubestead_spec::lock::Arch;
use kubestead_testkit::mirror::Mirror;
use kubestead_testkit::{shell, turn};
use serde_json::json;

#[test]
#[ignore = "long"]
fn a_cluster_comes_up_from_the_upstream_layout() {
    let _turn = turn();
    let (cache, testing) = (Cache::from_environment().unwrap(), tempfile::tempdir().unwrap());
    let packages = Artifacts { source: Source::Packages, ..Artifacts::default() };
    let resolving = cache.resolve(&packages, "1.33.4".parse().unwrap(), Arch::OURS);
    let release = tokio::runtime::Runtime::new().unwrap().block_on(resolving).unwrap();
    shell(&format!("mmdebstrap --quiet --variant=extract --include=containerd forky {:?}", testing.path())).ok();
    let mirror = Mirror::with_release("1.33.4", "3.5.32", |name| match name {
        "containerd" | "containerd-shim-runc-v2" | "ctr" => {
            fs::read(testing.path().join("usr/bin").join(name)).unwrap()
        }
        "crictl" => b"#!/bin/sh\necho $CONTAINER_RUNTIME_ENDPOINT\n".into(),
        _ => fs::read(cache.store().path(&name.parse().unwrap(), &release.binary(name).unwrap().1)).unwrap(),
    });

    let mut cluster = crate::cluster(
        json!({"version": "1.33", "artifacts": {"source": null, "mirror": mirror.url}, "pools": [{"name": "w"}]}),
    );
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("cache"));
    cluster.apply();
    assert!(cluster.kubectl("get nodes -o wide").ok().contains("containerd://2."));
    assert_eq!(cluster.on("w-1", "crictl").ok(), "unix:///run/containerd/containerd.sock");
    cluster.load_image();
    cluster.serve("cp-1", "w-1");
    assert_eq!(cluster.plan(), [""; 0]);
}
