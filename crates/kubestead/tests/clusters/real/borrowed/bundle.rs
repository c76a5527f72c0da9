//! Installing from a bundle, where nothing can be downloaded.

use std::fs;

use base64::prelude::*;
use kubestead_spec::yaml;
use kubestead_testkit::{run, workload};
use serde_json::json;

use super::site::PASSWORD;
use super::{GATE, HOSTS, Site};

/// Its file, and the image that it has from the registry.
fn bundle(site: &Site) -> (std::path::PathBuf, String) {
    (site.servers.lab.share().join("site.bundle"), format!("{}:5000/web:1", site.servers.address(GATE)))
}

pub fn it_is_packed_with_images(site: &mut Site) {
    let (bundle, pulled) = bundle(site);
    let gate = site.servers.address(GATE);
    let cluster = &mut site.cluster;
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

/// The same hosts and keys again, now from a machine that has no cache, and hosts that take only the gate's logins.
pub fn a_bundle_installs_through_a_jump_host_as_a_sudo_user(site: &mut Site) {
    let (bundle, pulled) = bundle(site);
    let gate = site.servers.address(GATE);
    let cluster = &mut site.cluster;
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("cache"));
    let mut config = format!("Host gate\n HostName {gate}\n User root\n StrictHostKeyChecking accept-new\n");
    for host in HOSTS {
        let address = site.servers.lab.addresses[host];
        config += &format!("Host server%{host}\n HostName {address}\n ProxyJump gate\n");
        let port = if host == 2 { "Port 22\nPort 2222\n" } else { "" };
        site.servers.lab.write(host, "/etc/ssh/sshd_config.d/gate.conf", format!("{port}AllowUsers ops@{gate}\n"));
        site.servers.restart_sshd(host);
    }
    config += &format!(
        "Host *\n IdentityFile {}\n UserKnownHostsFile {}\n",
        site.servers.key().display(),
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
        site.on(host, "rm /etc/ssh/sshd_config.d/gate.conf");
        site.servers.restart_sshd(host);
    }
    fs::remove_file(site.cluster.path("secrets.sops.yaml")).unwrap();
    site.assert_pristine();
}

/// Inside a test host, as a user who has sudo, and who needs none for kubectl.
pub fn this_host_becomes_the_cluster(site: &Site) {
    let lab = &site.servers.lab;
    let share = site.servers.lab.share();
    run(std::process::Command::new("cp").arg(&site.cluster.program).arg(workload::image()).arg(&share), &[]).ok();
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
    assert_eq!(kubestead(&["status", "-o", "json"], "").json()["nodes"][0]["address"], site.servers.address(1));
    assert_eq!(kubestead(&["exec", "one-cp-1", "--", "id", "-u"], "").ok(), "0");

    site.on(1, "mv /etc/sudoers.d/ops /srv");
    workload::serve("one-cp-1", "one-cp-1", |arguments, input| {
        kubestead(&[&["kubectl", "--"], arguments].concat(), input)
    });
    assert!(kubestead(&["kubeconfig"], "").ok().contains(&site.servers.address(1)));
    kubestead(&["apply", "--yes"], "").fails(1, &["needs root"]);
    site.on(1, "mv /srv/ops /etc/sudoers.d");
    kubestead(&["destroy", "--yes"], "").ok();
    site.assert_pristine();
}
