//! `bundle` and the source `bundle`, with made-up binaries from a loopback server.

use std::fs;

use kubestead_providers::artifacts::{Cache, bundle};
use kubestead_spec::cluster::{Artifacts, Source};
use kubestead_spec::lock::Arch;
use kubestead_testkit::Cluster;
use kubestead_testkit::mirror::Mirror;
use serde_json::json;

fn user_with_bundle() -> Cluster {
    let mirror = Mirror::with_release("1.34.3", "3.6.5", |name| format!("the program {name}").into());
    let mut user =
        Cluster::new(env!("CARGO_BIN_EXE_kubestead"), json!({"artifacts": {"source": null, "mirror": mirror.url}}));
    user.environment.insert("XDG_CACHE_HOME", user.path("cache"));
    fs::write(user.path("web.tar"), kubestead_sys::image::archive("web:1", &[], &json!({})).unwrap()).unwrap();
    let packed = user.run(&["bundle", "--to", "site.bundle", "--image", "web.tar", "-o", "json"]).json();
    assert_eq!((&packed["kubernetes"], &packed["images"]), (&json!(["1.34.3"]), &json!(["docker.io/library/web:1"])));
    user
}

#[test]
fn a_bundle_is_the_same_each_time_and_replaces_no_file_unasked() {
    let user = user_with_bundle();
    let first = fs::read(user.path("site.bundle")).unwrap();
    user.run(&["bundle", "--to", "site.bundle"]).fails(2, &["--yes"]);
    user.run(&["bundle", "--to", "site.bundle", "--yes", "--image", "cluster.yaml"])
        .fails(2, &["not an image archive"]);
    user.run(&["bundle", "--to", "again", "--image", "web.tar"]).ok();
    assert!(fs::read(user.path("again")).unwrap() == first && fs::read(user.path("site.bundle")).unwrap() == first);
    assert!(!user.path("cluster.lock").exists());
}

#[tokio::test]
async fn a_bundle_that_is_damaged_cut_short_or_for_another_version_is_refused() {
    let mut user = user_with_bundle();
    let path = user.path("site.bundle");
    let cache = Cache::at(user.path("site-cache"));
    let from = Artifacts { source: Source::Bundle, path: Some(path.display().to_string()), ..Artifacts::default() };
    let resolve = async |version: &str| {
        cache.resolve(&from, version.parse().unwrap(), Arch::OURS).await.map_err(|error| error.to_string())
    };
    let release = resolve("1.34").await.unwrap();
    assert!(cache.missing(&release).is_empty() && release.images().count() == 1);
    assert!(resolve("1.33").await.unwrap_err().contains("it has 1.34.3"));

    let whole = fs::read(&path).unwrap();
    let at = |text: &[u8]| whole.windows(text.len()).position(|window| window == text).unwrap();
    for (place, words) in [(at(b"the program runc"), "its runc is damaged"), (at(b"1.34.3"), "manifest is damaged")] {
        let mut damaged = whole.clone();
        damaged[place] ^= 1;
        fs::write(&path, damaged).unwrap();
        assert!(resolve("1.34").await.unwrap_err().contains(words));
    }
    for length in (0..whole.len() - 2048).step_by(700) {
        fs::write(&path, &whole[..length]).unwrap();
        assert!(bundle::read(&path, Some(&cache.store())).is_err(), "{length}");
    }
    user.edit(json!({"artifacts": {"source": "bundle", "path": "web.tar", "mirror": null}}));
    user.run(&["plan"]).fails(2, &["it is not a bundle", "cluster.yaml:"]);
}
