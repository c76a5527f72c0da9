//! The NixOS module, evaluated by real Nix.

use kubestead_testkit::{Cluster, Output, nix};
use serde_json::{Value, json};

fn system(given: &str) -> Output {
    let names = "kubestead kubernetes etcd containerd runc cni-plugins coredns cri-tools kubernetes-helm".split(' ');
    let package = |name: &str| (name.into(), json!({"version": "1.34.3", "path": format!("/nix/store/0-{name}")}));
    nix::system(&names.map(package).collect(), &format!("{{ enable = true; {given} }}"))
}

fn file<'a>(system: &'a Value, path: &str) -> &'a str {
    system["files"][path].as_str().unwrap()
}

#[test]
#[ignore = "needs Nix"]
fn real_nix_gives_each_role_a_valid_file_and_only_its_own_credentials() {
    let hosts = r#"map (n: { name = "m${n}"; address = "192.0.2.${n}"; }) [ "1" "2" "3" ]"#;
    let several = format!(
        r#"roles = [ "master" ]; secretsFile = "/run/s %"; ageKeyFile = "/run/k"; settings.controlPlane.hosts = {hosts};"#
    );
    for (given, flags, runs_pods) in [
        (r#"roles = [ "master" "node" ];"#, r#""--make-secrets" "--kubeconfig-group=kubestead""#, true),
        (
            r#"roles = [ "node" ]; masterAddress = "m.test";"#,
            r#""--token=/var/lib/kubestead-token" "--server=m.test""#,
            true,
        ),
        (&several, r#""--secrets=/run/s %%" "--kubeconfig-group=kubestead""#, false),
    ] {
        let system = system(given).json();
        let user = Cluster::new(env!("CARGO_BIN_EXE_kubestead"), json!({}));
        user.write("cluster.yaml", file(&system, "/etc/kubestead/cluster.yaml"));
        let spec = user.run(&["validate", "-o", "json"]).json()["spec"].take();
        assert_eq!(spec["controlPlane"]["runWorkloads"], runs_pods);
        assert_eq!(spec["artifacts"]["packages"]["helm"]["path"], "/nix/store/0-kubernetes-helm/bin");
        let unit = file(&system, "/etc/systemd/system/kubestead-pull.service");
        assert!(unit.contains(&format!("cluster.yaml\" {flags}\n")), "{unit}");
        let is_master = given.contains("\"master\"");
        assert_eq!(system["firewall"]["allowedTCPPorts"].as_array().unwrap().contains(&json!(6443)), is_master);
        assert_eq!(system["groups"] == json!(["kubestead"]), is_master);
        assert_eq!(system["version"], env!("CARGO_PKG_VERSION"));
    }
}

#[test]
#[ignore = "needs Nix"]
fn real_nix_refuses_a_secret_in_the_store_and_a_host_that_could_not_work() {
    let worker = r#"roles = [ "node" ]; masterAddress = "m";"#;
    for (given, words) in [
        (String::new(), "there is no role"),
        (r#"roles = [ "node" ];"#.into(), "Set masterAddress"),
        (r#"roles = [ "master" ]; secretsFile = "/run/s";"#.into(), "ageKeyFile"),
        (format!(r#"{worker} secretsFile = "/run/s"; ageKeyFile = "/run/k";"#), "must not hold"),
        (format!("{worker} tokenFile = ./token;"), "tokenFile is not of its type"),
        (format!(r#"{worker} tokenFile = "/nix/store/0-token";"#), "could read tokenFile"),
        (format!(r#"{worker} settings.registries."r.test".passwordFile = ./password;"#), "could read passwordFile"),
        (format!("{worker} settings.addons = [ {{ helm.passwordFile = ./password; }} ];"), "could read passwordFile"),
    ] {
        system(&given).fails(1, &[words]);
    }
}
