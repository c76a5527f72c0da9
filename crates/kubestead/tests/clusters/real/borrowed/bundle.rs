//! Installing from a bundle, where nothing can be downloaded.

use std::fs;

use base64::prelude::*;
use kubestead_spec::yaml;
use kubestead_testkit::{run, workload};
use serde_json::json;

use super::set_up::PASSWORD;
use super::{BorrowedHosts, GATE, HOSTS};

/// Returns the bundle's path, and the name of the image that it has from the registry.
fn bundle(hosts: &BorrowedHosts) -> (std::path::PathBuf, String) {
    (hosts.servers.lab.share().join("site.bundle"), format!("{}:5000/web:1", hosts.servers.address(GATE)))
}

pub fn it_is_packed_with_images(hosts: &mut BorrowedHosts) {
    let (bundle, pulled) = bundle(hosts);
    let gate = hosts.servers.address(GATE);
    let cluster = &mut hosts.cluster;
    let login = BASE64_STANDARD.encode(format!("puller:{PASSWORD}"));
    fs::write(cluster.path("auth.json"), json!({"auths": {format!("{gate}:5000"): {"auth": login}}}).to_string())
        .unwrap();
    cluster
        .environment
        .extend([("SSL_CERT_FILE", cluster.path("public.crt")), ("REGISTRY_AUTH_FILE", cluster.path("auth.json"))]);
    let mut pack = cluster.command(&["bundle", "-o", "json", "--image", &format!("docker://{pulled}"), "--image"]);
    let packed = run(pack.arg(workload::image()).arg("--to").arg(&bundle), &[]).json();
    assert_eq!(packed["images"], json!([pulled, workload::IMAGE]));
}

/// Installs on the same hosts with the same keys again. This time the user's machine has no cache, and the hosts accept
/// logins only from the jump host.
pub fn a_bundle_installs_through_a_jump_host_as_a_sudo_user(hosts: &mut BorrowedHosts) {
    let (bundle, pulled) = bundle(hosts);
    let gate = hosts.servers.address(GATE);
    let cluster = &mut hosts.cluster;
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("cache"));
    let mut config = format!("Host gate\n HostName {gate}\n User root\n StrictHostKeyChecking accept-new\n");
    for host in HOSTS {
        let address = hosts.servers.lab.addresses[host];
        config += &format!("Host server%{host}\n HostName {address}\n ProxyJump gate\n");
        let port = if host == 2 { "Port 22\nPort 2222\n" } else { "" };
        hosts.servers.lab.write(host, "/etc/ssh/sshd_config.d/gate.conf", format!("{port}AllowUsers ops@{gate}\n"));
        hosts.servers.restart_sshd(host);
    }
    config += &format!(
        "Host *\n IdentityFile {}\n UserKnownHostsFile {}\n",
        hosts.servers.key().display(),
        cluster.path("known_hosts").display()
    );
    fs::write(cluster.path("ssh_config"), config).unwrap();
    let workers = json!([{"address": "server%1"}, {"address": "server%2", "port": 2222, "name": cluster.node("far")}]);
    cluster.edit(json!({
        "artifacts": {"source": "bundle", "path": bundle},
        "provider": {"ssh": {"user": "ops", "keyFile": null}},
        "controlPlane": {"hosts": [{"address": "server%0"}]},
        "pools": [{"name": "w", "hosts": workers}],
        "system": null, "prepare": null, "registries": null,
    }));
    cluster.apply();
    cluster.serve("w-1", "far");
    assert!(cluster.on("far", &format!("ctr images list name=={pulled}")).ok().contains("pinned"));
    assert_eq!(cluster.plan(), [""; 0]);
    cluster.run(&["destroy", "--yes"]).ok();
    for host in HOSTS {
        hosts.on(host, "rm /etc/ssh/sshd_config.d/gate.conf");
        hosts.servers.restart_sshd(host);
    }
    fs::remove_file(hosts.cluster.path("secrets.sops.yaml")).unwrap();
    hosts.assert_pristine();
}

/// Runs Kubestead inside a test host, as a user who has sudo and does not need it for kubectl.
pub fn this_host_becomes_the_cluster(hosts: &BorrowedHosts) {
    let lab = &hosts.servers.lab;
    let share = hosts.servers.lab.share();
    run(std::process::Command::new("cp").arg(&hosts.cluster.program).arg(workload::image()).arg(&share), &[]).ok();
    let spec = json!({"version": "1.34", "artifacts": {"source": "bundle", "path": "/share/site.bundle"}, "provider": {"host": {}}});
    lab.write(
        1,
        "/home/ops/cluster.yaml",
        yaml::to_string(
            &json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "one"}, "spec": spec}),
        ),
    );
    let kubestead = |arguments: &[&str], input: &str| {
        let as_user = [
            "runuser",
            "-u",
            "ops",
            "--",
            "env",
            "-C",
            "/home/ops",
            "HOME=/home/ops",
            "SOPS_AGE_KEY_FILE=/home/ops/age.key",
            "/share/kubestead",
        ];
        lab.feed(1, &[&as_user, arguments].concat(), input.as_bytes())
    };
    kubestead(&["apply", "--yes"], "").ok();
    assert_eq!(kubestead(&["status", "-o", "json"], "").json()["nodes"][0]["address"], hosts.servers.address(1));
    assert_eq!(kubestead(&["exec", "one-cp-1", "--", "id", "-u"], "").ok(), "0");

    hosts.on(1, "mv /etc/sudoers.d/ops /srv");
    workload::serve("one-cp-1", "one-cp-1", |arguments, input| {
        kubestead(&[&["kubectl", "--"], arguments].concat(), input)
    });
    assert!(kubestead(&["kubeconfig"], "").ok().contains(&hosts.servers.address(1)));
    kubestead(&["apply", "--yes"], "").fails(1, &["needs root"]);
    hosts.on(1, "mv /srv/ops /etc/sudoers.d");
    kubestead(&["destroy", "--yes"], "").ok();
    hosts.assert_pristine();
}
