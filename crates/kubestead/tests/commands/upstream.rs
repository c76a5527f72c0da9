//! The source `upstream`, against a loopback server with the same layout.

use std::fs;

use kubestead_providers::artifacts::Cache;
use kubestead_spec::Digest;
use kubestead_spec::cluster::Artifacts;
use kubestead_spec::lock::{Arch, Lock, Release};
use kubestead_testkit::mirror::Mirror;

struct Fixture {
    mirror: Mirror,
    from: Artifacts,
    cache: Cache,
    folder: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let mirror = Mirror::with_release("1.34.3", "3.6.5", |name| format!("the program {name}").into());
        let folder = tempfile::tempdir().unwrap();
        Self {
            from: Artifacts { mirror: Some(mirror.url.clone()), ..Artifacts::default() },
            cache: Cache::at(folder.path().join("cache")),
            mirror,
            folder,
        }
    }

    async fn resolve(&self, version: &str) -> Result<Release, String> {
        self.cache.resolve(&self.from, version.parse().unwrap(), Arch::OURS).await.map_err(|error| format!("{error:#}"))
    }
}

fn kubelet() -> String {
    format!("dl.k8s.io/release/v1.34.3/bin/linux/{}/kubelet", Arch::OURS)
}

#[tokio::test]
async fn a_minor_resolves_to_its_newest_patch_and_a_warm_cache_needs_no_request() {
    let fixture = Fixture::new();
    fixture.mirror.state().flaky.push(kubelet());
    let release = fixture.resolve("1.34").await.unwrap();
    assert_eq!(release.kubernetes.to_string(), "1.34.3");
    assert_eq!(release.binaries().count(), 20);
    for (name, _, file) in release.binaries() {
        assert_eq!(fs::read_to_string(fixture.cache.store().path(name, &file)).unwrap(), format!("the program {name}"));
    }
    let lock = Lock { releases: vec![release.clone()], ..Lock::default() };
    assert_eq!(Lock::parse("", lock.to_yaml().replace('\n', "\r\n").as_bytes()).unwrap(), lock);

    fixture.mirror.state().requests.clear();
    assert_eq!(fixture.resolve("1.34.3").await.unwrap(), release);
    fixture.cache.fetch(&fixture.from, &release).await.unwrap();
    assert_eq!(fixture.mirror.state().requests, [""; 0]);

    // Only what is damaged is fetched again.
    fs::write(
        fixture.cache.store().path(&"runc".parse().unwrap(), &release.binary("runc").unwrap().1),
        "the program rung",
    )
    .unwrap();
    fixture.cache.fetch(&fixture.from, &release).await.unwrap();
    assert!(fixture.cache.missing(&release).is_empty());
    assert_eq!(
        fixture.mirror.state().requests.iter().map(|path| path.contains("/runc/")).collect::<Vec<_>>(),
        [true; 2]
    );
}

#[tokio::test]
async fn a_download_that_differs_from_its_checksum_is_not_kept() {
    let fixture = Fixture::new();
    fixture.mirror.state().files.insert(kubelet(), b"something else".into());
    assert!(fixture.resolve("1.34.3").await.unwrap_err().contains("its publisher says"));
    assert!(!fixture.folder.path().join("cache/store").join(Digest::of(b"something else").to_string()).exists());
    assert!(
        fixture
            .resolve("1.34.99")
            .await
            .unwrap_err()
            .contains("404 Not Found\nhelp: check that this version has been released")
    );
}

#[tokio::test]
async fn the_lock_outranks_a_publisher_who_changes_a_file_and_its_checksum() {
    let fixture = Fixture::new();
    let release = fixture.resolve("1.34.3").await.unwrap();
    fs::remove_dir_all(fixture.folder.path().join("cache")).unwrap();
    let swapped =
        [(kubelet(), b"swapped".to_vec()), (kubelet() + ".sha256", Digest::of(b"swapped").to_string().into())];
    fixture.mirror.state().files.extend(swapped);
    let error = fixture.cache.fetch(&fixture.from, &release).await.unwrap_err().to_string();
    assert!(error.contains("kubelet does not have the SHA-256 in cluster.lock"), "{error}");
}

#[tokio::test]
async fn helm_and_crio_are_locked_only_on_request_and_come_back_by_their_hashes() {
    let fixture = Fixture::new();
    let mut release = fixture.resolve("1.34.3").await.unwrap();
    assert!(release.binary("helm").is_none() && release.binary("crio").is_none());
    fixture.cache.complete(&fixture.from, &mut release, &["helm", "cri-o"]).await.unwrap();
    let versions = ["helm", "crio", "conmon", "pinns"].map(|name| release.binary(name).unwrap().0);
    assert_eq!(versions, ["4.0.5", "1.34.2", "1.34.2", "1.34.2"]);

    let empty = Cache::at(fixture.folder.path().join("another"));
    empty.fetch(&fixture.from, &release).await.unwrap();
    assert!(empty.missing(&release).is_empty());
}
