//! What a worker's credentials get from the approver, before and after it is revoked.

use std::fs;

use base64::prelude::*;
use kubestead_pki::{Key, SigningRequest};
use kubestead_spec::node::Leaf;
use kubestead_testkit::{Cluster, Output, eventually};
use serde_json::{Value, json};

const CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const SERVING: &str = "kubernetes.io/kubelet-serving";

/// Writes a kubeconfig with one of a node's certificates.
fn copy_credentials(cluster: &Cluster, node: &str, leaf: Leaf, to: &str) {
    let read = |path: String| BASE64_STANDARD.encode(cluster.on(node, &format!("cat {path}")).ok());
    let mut config = cluster.run(&["kubeconfig", "-o", "json"]).json();
    config["users"][0]["user"] =
        json!({"client-certificate-data": read(leaf.cert_path()), "client-key-data": read(leaf.key_path())});
    fs::write(cluster.path(to), config.to_string()).unwrap();
}

/// A copy of a kubelet's credentials, used from this machine.
struct Stolen<'a> {
    cluster: &'a Cluster,
    user: String,
}

impl<'a> Stolen<'a> {
    fn from(cluster: &'a Cluster, node: &str) -> Self {
        copy_credentials(cluster, node, Leaf::KubeletClient, "stolen");
        Self { cluster, user: format!("system:node:{}", cluster.node(node)) }
    }

    fn create(&self, object: Value) -> Output {
        self.cluster
            .kubectl_with(&["--kubeconfig=stolen", "create", "--validate=false", "-f", "-"], &object.to_string())
    }

    fn ask(&self, name: &str, signer: &str, (user, group): (&str, &str), serves: &[&str], usage: &str) {
        let serves: Vec<String> = serves.iter().map(ToString::to_string).collect();
        let pem = SigningRequest::make(&Key::generate().unwrap(), user, group, &serves).unwrap();
        let spec = json!({"signerName": signer, "request": BASE64_STANDARD.encode(pem), "usages": ["digital signature", usage]});
        self.create(json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": name}, "spec": spec})).ok();
    }

    fn status(&self, name: &str) -> Value {
        self.cluster.kubectl(&format!("get csr {name} -o json")).json()["status"].take()
    }

    #[track_caller]
    fn assert_denied(&self, name: &str, words: &str) {
        let verdict = eventually("a verdict", || {
            Some(self.status(name)["conditions"][0].take()).filter(Value::is_object).ok_or("none yet".into())
        });
        assert!(
            verdict["type"] == "Denied" && verdict["message"].as_str().unwrap().contains(words),
            "{name}: {verdict}"
        );
    }
}

pub fn a_worker_gets_no_certificate_but_its_own(cluster: &Cluster) {
    let stolen = Stolen::from(cluster, "w-2");
    let own = (stolen.user.as_str(), "system:nodes");
    let other = format!("system:node:{}", cluster.node("w-1"));
    let name = cluster.node("w-2");
    let address = cluster.address("w-2");
    let theirs = cluster.address("cp-1");
    stolen.ask("a-other-signer", "example.com/theirs", own, &[], "client auth");
    stolen.ask("a-any-client", "kubernetes.io/kube-apiserver-client", own, &[], "client auth");
    // Since 1.32, admission refuses a request in another node's name before the approver could.
    let pem =
        BASE64_STANDARD.encode(SigningRequest::make(&Key::generate().unwrap(), &other, "system:nodes", &[]).unwrap());
    let spec = json!({"signerName": CLIENT, "request": pem, "usages": ["digital signature", "client auth"]});
    let request = json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": "by-admin"}, "spec": spec});
    stolen.create(request.clone()).fails(1, &["Forbidden"]);
    cluster.kubectl_with(&["create", "-f", "-"], &request.to_string()).ok();

    stolen.ask("group", CLIENT, (own.0, "kubestead:admins"), &[], "client auth");
    stolen.ask("client-name", CLIENT, own, &[&name], "client auth");
    stolen.ask("usage", CLIENT, own, &[], "server auth");
    stolen.ask("name", SERVING, own, &[&name, "kubernetes.default"], "server auth");
    stolen.ask("address", SERVING, own, &[&address, &theirs], "server auth");
    stolen.ask("join", "kubestead.dev/join", ("intruder", "w"), &[&address], "client auth");
    stolen.ask("z-good", SERVING, own, &[&name, &address], "server auth");
    eventually("the good one's certificate", || {
        stolen.status("z-good")["certificate"].as_str().map(drop).ok_or("none yet".into())
    });
    let denials = [
        ("by-admin", "is not a node"),
        ("group", "only group"),
        ("client-name", "may not name"),
        ("usage", "usages"),
        ("name", "may not name kubernetes.default"),
        ("address", &format!("may not name {theirs}")),
        ("join", "not for the pool w"),
    ];
    denials.into_iter().for_each(|(name, words)| stolen.assert_denied(name, words));
    assert_eq!(["a-other-signer", "a-any-client"].map(|name| stolen.status(name)), [json!({}), json!({})]);

    let as_node = |words: &str| cluster.kubectl(&format!("--kubeconfig=stolen {words}"));
    as_node("certificate approve a-any-client").fails(1, &["Forbidden"]);
    as_node("get secret canary").fails(1, &["Forbidden"]);
    as_node("-n kube-system get secrets").fails(1, &["Forbidden"]);
    as_node("-n kubestead-system get configmap applied").fails(1, &["Forbidden"]);
    // It may edit the list of what is ours, but the agents must not take its word for it.
    let managed = || {
        cluster.kubectl(&format!("get node {name} -o jsonpath={{.metadata.annotations.kubestead\\.dev/managed}}")).ok()
    };
    let before = managed();
    cluster.kubectl(&format!("taint node {name} quarantine:PreferNoSchedule")).ok();
    as_node(&format!(r#"annotate node {name} --overwrite kubestead.dev/managed={{"labels":[],"taints":["quarantine:PreferNoSchedule"]}}"#)).ok();
    eventually("the list to be put back", || {
        Some(managed()).filter(|now| *now == before).ok_or("it is the kubelet's".into())
    });
    cluster.kubectl(&format!("taint node {name} quarantine-")).ok();

    let config = as_node("-n kubestead-system get configmap pool-w -o yaml").ok();
    assert!(config.contains("template-") && !config.contains("PRIVATE KEY"));
}

pub fn a_revoked_node_loses_its_rights_and_stays_out(cluster: &mut Cluster) {
    let node = cluster.node("gpu-1");
    let stolen = Stolen::from(cluster, "gpu-1");
    cluster.run(&["revoke", "--yes", &cluster.node("cp-1")]).fails(2, &["only workers"]);
    cluster.kubectl(&format!("--kubeconfig=stolen annotate node {node} kubestead.dev/managed-")).ok();
    copy_credentials(cluster, "gpu-1", Leaf::KubeProxy, "proxy");
    copy_credentials(cluster, "gpu-1", Leaf::CoreDns, "dns");
    let reads = ["--kubeconfig=proxy get pods -A", "--kubeconfig=proxy get nodes", "--kubeconfig=dns get services -A"];
    for words in reads {
        cluster.kubectl(words).ok();
    }
    let pinned = json!({"spec": {"nodeName": node}}).to_string();
    cluster.kubectl(&format!("run left-behind --image=absent.test/image --overrides={pinned}")).ok();
    let said = cluster.run(&["revoke", "--yes", &node]).ok();
    cluster.kubectl("get pod left-behind").fails(1, &["NotFound"]);
    for words in reads {
        cluster.kubectl(words).fails(1, &["Forbidden"]);
    }
    let until: jiff::Timestamp = cluster.status()["revoked"][0]["until"].as_str().unwrap().parse().unwrap();
    assert!(said.contains(&format!("until {until}")) && said.contains("rotating the CA"), "{said}");
    assert!(until >= cluster.leaf("gpu-1", Leaf::KubeletClient).not_after);

    // An API server takes a moment to load a policy.
    let register = |dry| {
        let object = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}).to_string();
        cluster.kubectl_with(&["--kubeconfig=stolen", "create", "--validate=false", dry, "-f", "-"], &object)
    };
    eventually("the ban", || {
        Some(register("--dry-run=server")).filter(|said| said.code != Some(0)).ok_or("it may register".into())
    });
    register("--dry-run=none").fails(1, &["this node has been revoked"]);
    let pem = SigningRequest::make(&Key::generate().unwrap(), &stolen.user, "system:nodes", &[]).unwrap();
    let spec = json!({"signerName": CLIENT, "request": BASE64_STANDARD.encode(pem), "usages": ["digital signature", "client auth"]});
    stolen
        .create(json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": "after"}, "spec": spec}))
        .fails(1, &["this node has been revoked"]);
    cluster.on("gpu-1", "rm -r /var/lib/kubelet/pki; systemctl restart kubestead-agent").ok();
    cluster.await_on("gpu-1", "journalctl -u kubestead-agent | grep 'may have been revoked'");
    cluster.kubectl(&format!("get node {node}")).fails(1, &["NotFound"]);

    let identity = || cluster.await_on("gpu-1", "cat /var/lib/kubestead/identity.json");
    let old = identity();
    let renew = "systemctl stop kubestead-agent; cd /var/lib/kubestead; rm identity.json copy.json; systemctl start kubestead-agent";
    cluster.on("gpu-1", renew).ok();
    assert!(identity() != old, "the host must show a new identity");
    cluster.run(&["apply", "--yes"]).fails(1, &["has been revoked", "take it out of the file", "does not come back"]);
    cluster.kubectl(&format!("get node {node}")).fails(1, &["NotFound"]);
    cluster.edit(json!({"pools": [{"name": "w", "count": 2}]}));
    let mut steps = cluster.apply();
    assert_eq!(steps.extract_if(.., |step| step.starts_with("update-roster")).count(), super::NODES.len());
    assert_eq!(steps, ["delete-machine gpu-1", "publish-objects cluster"]);
    cluster.kubectl("-n kubestead-system get configmap pool-gpu").fails(1, &["NotFound"]);
    assert_eq!(cluster.status()["healthy"], true);
}
