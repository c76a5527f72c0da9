//! Replacing keys while clients are at work.

use std::fs;

use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_protocol::Request;
use kubestead_spec::node::{Authority, Generation, Leaf};
use kubestead_testkit::{Cluster, credential};

use super::{assert_secrets_are_under_the_only_key, legacy_token, status_for, status_for_token};
use crate::real::agent::Agent;
use crate::real::changing::Busy;
use crate::real::five_nodes::{CONTROL_PLANE_NODES, NODES};

const POD_FILES: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Returns whether the API server and etcd accept certificates made from these secrets.
pub fn opens(cluster: &Cluster, secrets: &Secrets) -> [bool; 2] {
    for (file, authority) in [("api", Authority::Kubernetes), ("etcd", Authority::Etcd)] {
        let credential = credential(secrets, authority, Some("system:masters"));
        cluster.feed("cp-1", &format!("cat >/root/{file}.pem"), &(credential.certificate + credential.key.expose()));
    }
    let etcd = |control_plane_node: &&str| {
        let url = format!("https://{}:2379/version", cluster.address(control_plane_node));
        cluster
            .on("cp-1", &format!("curl -sk --noproxy '*' --cert /root/etcd.pem {url} | grep etcdserver"))
            .result()
            .is_ok()
    };
    let control_plane_nodes = CONTROL_PLANE_NODES.iter().filter(|control_plane_node| {
        cluster.nodes().iter().any(|node| node["name"] == cluster.node(control_plane_node))
    });
    [status_for(cluster, "--cert /root/api.pem") == "200", control_plane_nodes.into_iter().any(etcd)]
}

fn pod_file(cluster: &Cluster, name: &str) -> String {
    cluster.in_pod("fetcher", &format!("busybox cat {POD_FILES}/{name}")).ok()
}

pub fn every_key_is_replaced_by_runs_that_are_killed(busy: &mut Busy) {
    let cluster = &busy.cluster;
    let identities = || NODES.map(|node| Agent::of(cluster, node).report().identity);
    let leaf_keys = || [Leaf::EtcdPeer, Leaf::ApiServer, Leaf::KubeProxy].map(|leaf| cluster.leaf("cp-2", leaf).key);
    let old = cluster.secrets();
    let stale = fs::read(cluster.path("secrets.sops.yaml")).unwrap();
    let old_identities = identities();
    let old_keys = leaf_keys();
    let tokens = [legacy_token(cluster), pod_file(cluster, "token"), cluster.kubectl("create token default").ok()];
    assert_eq!(
        (opens(cluster, &old), tokens.each_ref().map(|token| status_for_token(cluster, token))),
        ([true; 2], ["200"; 3].map(String::from))
    );
    cluster.feed("cp-1", "cat >/root/cached-ca.crt", &pod_file(cluster, "ca.crt"));
    let phase = || cluster.secrets().phase(KeyKind::Authorities);

    let off = cluster.node("w-2");
    cluster.kubectl(&format!("drain {off} --timeout=240s")).ok();
    cluster.power("stop", &["w-2"]);
    cluster.start(&["rotate", "all", "--yes"]).await_line(&format!("{}: reconfigure-node done", cluster.node("cp-1")));
    cluster.run(&["rotate", "all", "--yes"]).fails(1, &["the old keys stay", &off]);
    assert_eq!((phase(), opens(cluster, &old)), (Some(Phase::Trust), [true; 2]));

    // Plain `apply` starts that node and goes on.
    let mut run = cluster.start(&["apply", "--yes"]);
    assert!(run.await_line("may have cached the old CA").contains("deployment default/three"));
    run.await_line(&format!("{}: reconfigure-node ...", cluster.node("cp-2")));
    drop(run);
    assert_eq!(phase(), Some(Phase::Switch));
    cluster.start(&["apply", "--yes"]).await_line("for pods to read their new tokens");
    assert!(pod_file(cluster, "token") != tokens[1] && status_for_token(cluster, &tokens[1]) == "200");
    cluster
        .start(&["rotate", "all", "--now", "--yes"])
        .await_line(&format!("{}: reconfigure-node ...", cluster.node("cp-2")));
    assert_eq!(phase(), None);
    cluster.apply();
    cluster.kubectl(&format!("uncordon {off}")).ok();

    let new = cluster.secrets();
    assert_eq!([opens(cluster, &old), opens(cluster, &new)], [[false; 2], [true; 2]]);
    assert_eq!(tokens.map(|token| status_for_token(cluster, &token)), ["401"; 3]);
    assert_eq!(
        [legacy_token(cluster), pod_file(cluster, "token")].map(|token| status_for_token(cluster, &token)),
        ["200"; 2]
    );
    assert_secrets_are_under_the_only_key(cluster);
    assert!(
        identities().iter().all(|key| !old_identities.contains(key))
            && leaf_keys().iter().all(|key| !old_keys.contains(key))
    );
    let extension = cluster.kubectl("-n kube-system get configmap extension-apiserver-authentication -o json").json();
    assert_eq!(extension["data"]["client-ca-file"], new.trust(Authority::Kubernetes));
    // A client that knows only the old CA still knows the server.
    cluster.on("cp-1", "curl -fsS --noproxy '*' --cacert /root/cached-ca.crt https://127.0.0.1:6443/readyz").ok();

    let mut agent = Agent::of(cluster, "w-1");
    let running = agent.report().generation.unwrap();
    let forged = Generation {
        number: 99,
        replaces: Some(running.number),
        health_timeout: "1m".parse().unwrap(),
        no_return: false,
        spec: running.spec,
    };
    assert!(
        agent
            .call(Request::PutGeneration(old.sign(&forged).unwrap()))
            .unwrap_err()
            .to_string()
            .contains("not signed by a key")
    );
    drop(agent);
    fs::create_dir(cluster.path("clone"))
        .and_then(|()| fs::write(cluster.path("clone/secrets.sops.yaml"), stale))
        .unwrap();
    fs::copy(cluster.path("cluster.yaml"), cluster.path("clone/cluster.yaml")).unwrap();
    cluster.run(&["-f", "clone/cluster.yaml", "apply", "--yes"]).fails(1, &["is stale"]);

    // What the old signing key has left on a node's disk still opens there.
    cluster.on("w-1", "systemctl restart kubestead-agent").ok();
    assert_eq!(cluster.plan(), [""; 0]);
    busy.assert_unharmed();
}
