//! Each way to install, with no checkout at hand.

use std::fs;
use std::path::Path;

use kubestead_testkit::{Cluster, Lab, shell, turn};
use serde_json::json;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn serves(program: &Path) -> Cluster {
    let cluster = Cluster::new(program, json!({}));
    cluster.apply();
    cluster.load_image();
    cluster.serve("cp-1", "cp-1");
    cluster
}

/// The Debian package is installed on a test host, which then makes itself a cluster.
#[test]
#[ignore = "long"]
fn the_archive_and_the_debian_package_make_clusters() {
    let _turn = turn();
    let made = shell(&format!("{CHECKOUT:?}/scripts/package")).ok();
    let prefix = tempfile::tempdir().unwrap();
    let [archive, package] = *made.lines().collect::<Vec<_>>().last_chunk().unwrap();
    shell(&format!("tar -xf {archive:?} --strip-components=1 -C {:?}", prefix.path())).ok();
    let program = prefix.path().join("bin/kubestead");
    assert_eq!(kubestead_sys::elf::glibc(&program).unwrap(), None);

    let lab = Lab::up(1, &[]);
    serves(&program).run(&["bundle", "--to", lab.share().join("site.bundle").to_str().unwrap()]).ok();
    fs::copy(package, lab.share().join("kubestead.deb")).unwrap();
    let spec = json!({"version": "1.34", "artifacts": {"source": "bundle", "path": "/share/site.bundle"}, "provider": {"host": {}}});
    let file = json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "one"}, "spec": spec});
    lab.write(0, "/root/cluster.yaml", file.to_string());
    lab.on(0, "dpkg --install /share/kubestead.deb; dpkg --listfiles kubestead | grep man1/kubestead-apply.1.gz").ok();
    // Without a terminal, an age key is made only in a file that the user names.
    let script = "cd /root; export HOME=/root SOPS_AGE_KEY_FILE=/root/age.key
        /usr/bin/kubestead apply --yes; /usr/bin/kubestead kubectl -- get nodes";
    let nodes = lab.on(0, script).ok();
    assert!(nodes.contains(" Ready "), "{nodes}");
    lab.on(0, "dpkg --purge kubestead; systemctl restart kubestead-agent; test ! -e /usr/bin/kubestead").ok();
}

/// It builds the last commit. Cargo leaves out a repository's own configuration there, so the result is not static.
#[test]
#[ignore = "long"]
fn cargo_installs_it_from_git() {
    let _turn = turn();
    let prefix = tempfile::tempdir().unwrap();
    let checkout = fs::canonicalize(CHECKOUT).unwrap();
    let install =
        format!("cargo install --locked --git file://{} --rev $commit --root . kubestead", checkout.display());
    shell(&format!("commit=$(git -C {checkout:?} rev-parse HEAD); cd {:?}; {install}", prefix.path())).ok();
    serves(&prefix.path().join("bin/kubestead"));
}
