//! Hetzner's own client, as a check on the stand-in that does not share its reading of the description.

use std::process::Command;

use kubestead_testkit::hetzner::Hetzner;
use kubestead_testkit::{run, shell};
use serde_json::json;

#[test]
#[ignore = "needs hcloud"]
fn real_hcloud_makes_changes_and_deletes_resources() {
    let api = Hetzner::start();
    let home = tempfile::tempdir().unwrap();
    let hcloud = |line: &str| {
        let mut command = Command::new("hcloud");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home.path());
        command.env("HCLOUD_ENDPOINT", api.endpoint()).env("HCLOUD_TOKEN", api.token()).current_dir(home.path());
        run(command.args(["--poll-interval", "20ms"]).args(line.split(' ')), &[])
    };
    let all = |lines: &[&str]| lines.iter().for_each(|line| drop(hcloud(line).ok()));
    let empty = api.snapshot();
    shell(&format!("ssh-keygen -qt ed25519 -N '' -f {:?}", home.path().join("key"))).ok();
    all(&[
        "ssh-key create --name key --public-key-from-file key.pub",
        "network create --name net --ip-range 10.0.0.0/16",
        "network add-subnet net --type cloud --network-zone eu-central --ip-range 10.0.1.0/24",
        "firewall create --name wall",
        "firewall add-rule wall --direction in --protocol tcp --port 22 --source-ips 192.0.2.0/24",
        "placement-group create --name group --type spread",
        "server create --name a --type cx23 --image debian-13 --location fsn1 --ssh-key key --network net \
         --firewall wall --placement-group group --label role=web",
        "server create --name b --type cx23 --image debian-13 --location fsn1",
        "server poweroff b",
        "server change-type b cx33",
        "volume create --name data --size 10 --server a",
        "volume resize data --size 20",
        "load-balancer create --name front --type lb11 --location fsn1",
        "load-balancer attach-to-network front --network net",
        "load-balancer add-service front --protocol tcp --listen-port 6443 --destination-port 6443",
        "load-balancer add-target front --label-selector role=web --use-private-ip",
    ]);
    api.set_page_size(1);
    assert_eq!(hcloud("server list -o noheader -o columns=name").ok(), "a\nb");
    assert_eq!(hcloud("server list -l role=web -o noheader -o columns=name").ok(), "a");
    assert!(hcloud("server describe a").ok().contains("10.0.1.1"));
    assert_eq!(hcloud("server describe b -o json").json()["server_type"]["name"], "cx33");
    assert_eq!(hcloud("volume describe data -o json").json()["size"], json!(20));
    assert!(hcloud("load-balancer describe front").ok().contains("role=web"));
    hcloud("firewall delete wall").fails(1, &["resource_in_use"]);
    all(&[
        "load-balancer delete front",
        "volume detach data",
        "volume delete data",
        "server delete a",
        "server delete b",
    ]);
    // This client does not wait for a deletion.
    kubestead_testkit::eventually("the servers to go", || {
        api.all("servers").pop().map_or(Ok(()), |it| Err(it.to_string()))
    });
    all(&["firewall delete wall", "placement-group delete group", "network delete net", "ssh-key delete key"]);
    assert_eq!(api.snapshot(), empty);

    // The client is older than the description, and the real API is more lenient than either.
    let known = [
        "the parameter page is unknown",
        "body.gateway is unknown",
        "against type: \"string\"",
        "body.health_check is missing",
        "body.proxyprotocol is missing",
    ];
    let mut violations = api.take_violations();
    violations.retain(|found| found.contains(": reply") || !known.iter().any(|words| found.ends_with(words)));
    assert_eq!(violations, [""; 0]);
}
