//! The fields for clouds and DNS.

use kubestead_spec::cluster::{self, Cluster};
use kubestead_spec::{Problems, SshKey, yaml};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcH";

fn load(provider: &str, fields: &str) -> Result<Cluster, Problems> {
    let text = format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{version: 1.34, provider: {{{provider}}}, {fields}}}"
    );
    cluster::load("cluster.yaml", text.as_bytes()).map(|loaded| loaded.cluster)
}

#[test]
fn every_field_survives_being_written_and_read() {
    let fields = "protected: true, controlPlane: {machineType: cx23, image: 123}, pools: [{name: w, volume: {size: 50, format: xfs}}], \
        firewall: {ssh: [192.0.2.0/24], ports: [{port: 25}, {port: 30000-32767, protocol: udp, from: [198.51.100.0/24]}]}, \
        loadBalancer: {ports: [{name: https, protocol: tcp, listen: 443, destination: 31773}]}, dns: {zone: example.com, names: ['@', '*.apps'], spf: true}";
    let cluster = load(
        &format!("hetzner: {{networkId: 123, sshKeys: [ops, '{KEY} me@desk'], claim: {{demo-w-1: old.1}}}}"),
        fields,
    )
    .unwrap();
    assert_eq!(cluster.spec.provider.ssh_keys(), [SshKey::Named("ops".into()), SshKey::Public(KEY.into())]);
    assert_eq!(
        cluster.spec.firewall.openings().iter().map(|open| open.port.to_string()).collect::<Vec<_>>(),
        ["22", "6443", "25", "30000-32767"]
    );
    for text in [yaml::to_string(&cluster), serde_json::to_string(&cluster).unwrap()] {
        assert_eq!(cluster::load("", text.as_bytes()).unwrap().cluster, cluster);
    }
    let ports = load("hetzner: {}", "loadBalancer: {}").unwrap().spec.load_balancer.unwrap().ports;
    assert_eq!(ports.iter().map(|port| (port.listen, port.destination())).collect::<Vec<_>>(), [(80, 80), (443, 443)]);
}

#[test]
fn what_no_cloud_would_do_is_refused_with_the_reason() {
    let hetzner = "hetzner: {}";
    for (provider, fields, words) in [
        (hetzner, "controlPlane: {volume: {size: 10}}", "etcd stays on the local disk: it waits for every write"),
        (hetzner, "pools: [{name: w, volume: {size: 5}}]", "use 10 to 10240"),
        (hetzner, "pools: [{name: w, volume: {size: 10, path: /var/lib/kubelet}}]", "could hide what a node needs"),
        (hetzner, "pools: [{name: w, volume: {size: 10, path: /mnt/../etc}}]", "could hide what a node needs"),
        (hetzner, "pools: [{name: w, volume: {size: 10, path: ''}}]", "could hide what a node needs"),
        (hetzner, "pools: [{name: w, count: 100}]", "takes 100 servers"),
        (hetzner, "loadBalancer: {}, firewall: {api: [192.0.2.0/24]}", "would open the API past firewall.api"),
        (hetzner, "loadBalancer: {ports: [{listen: 6443}]}", "listens on 6443 already"),
        (hetzner, "loadBalancer: {ports: [{listen: 53, protocol: udp}]}", "no UDP"),
        (hetzner, "firewall: {ssh: []}", "reaches the machines by SSH"),
        (hetzner, "firewall: {ports: [{port: 9-1}]}", "is not a port"),
        (hetzner, "network: {podCIDR: 10.0.0.0/12}", "set network.nodeCIDR"),
        (hetzner, "network: {routing: direct}", "passes no packets"),
        (hetzner, "dns: {zone: example.com, names: [www.example.com.]}", "write \"www\""),
        (hetzner, "dns: {zone: Example.com.}", "lower case"),
        ("hetzner: {claim: {demo-cp1: a}}", "", "did you mean demo-cp-1?"),
        ("hetzner: {sshKeys: ['ssh-ed25519 AAAAC3Nza']}", "", "damaged"),
        ("aws: {region: eu-central-1, zones: [us-east-1a]}", "", "does not start with eu-central-1"),
        ("aws: {region: eu-central-1}", "addons: [{preset: hetzner-csi}]", "needs the provider `hetzner`"),
        ("local: {}", "controlPlane: {machineType: cx23}", "is for the providers"),
        ("local: {}", "dns: {zone: example.com}", "add `provider: hetzner`"),
    ] {
        let said = load(provider, fields).unwrap_err().to_string();
        assert!(said.contains(words), "{fields}: {said}");
    }
}
