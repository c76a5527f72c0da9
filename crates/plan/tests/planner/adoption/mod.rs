//! Adoptions that the real tests cannot have: what is refused, what is carried, and what is shown.

pub mod fixture;

use kubestead_pki::Secrets;
use kubestead_plan::{Action, Plan, adoption, node_spec};
use kubestead_spec::kubeadm::{KUBELET_CONFIG, manifest};
use kubestead_spec::node::Component::{ApiServer, Etcd, Scheduler};
use kubestead_spec::roster::Member;
use kubestead_spec::{PublicKey, layout, yaml};
use serde_json::{Value, json};

use self::fixture::Found;
use crate::world::{outline, release};

/// The old and the new value of a setting, if the plan shows that it differs on a node.
fn shown(plan: &Plan, node: &str, setting: &str) -> Option<[Option<String>; 2]> {
    let step =
        plan.steps().find(|step| step.action() == Action::AdoptNode && step.target().to_string() == node).unwrap();
    step.changes
        .iter()
        .find(|change| change.setting.to_string() == setting)
        .map(|change| [change.old.clone(), change.new.clone()])
}

#[test]
fn a_backup_comes_first_and_nodes_move_one_by_one() {
    let stages = outline(&Found::new().plan().unwrap());
    let last = [
        "back-up a, back-up b, back-up c",
        "publish-objects demo",
        "adopt-node a",
        "adopt-node b",
        "adopt-node c",
        "adopt-node w.example.com",
        "update-secrets secrets.sops.yaml",
    ];
    assert_eq!(stages[stages.len() - last.len()..], last);
}

#[test]
fn what_cannot_be_carried_is_refused_with_its_cause() {
    fn remove(found: &mut Found, path: &str) {
        found.readings[1].files.remove(path).unwrap();
    }
    type Case = (&'static str, fn(&mut Found));
    let cases: [Case; 22] = [
        ("b: it uses an external etcd", |found| remove(found, &manifest(Etcd))),
        ("external etcd, at https://db:2379", |found| found.flag(0, ApiServer, "etcd-servers", "https://db:2379")),
        ("b: it has an external CA", |found| remove(found, "/etc/kubernetes/pki/ca.key")),
        ("etcd/ca.key does not exist", |found| remove(found, "/etc/kubernetes/pki/etcd/ca.key")),
        ("not one pair of keys", |found| remove(found, "/etc/kubernetes/pki/sa.pub")),
        ("differ from the rest", |found| found.readings[2] = Found::new().readings.remove(2)),
        ("w.example.com: it trusts another", |found| found.readings[3] = Found::new().readings.remove(3)),
        ("KMS", |found| found.encrypt(json!([{"resources": ["secrets"], "providers": [{"kms": {"name": "x"}}]}]))),
        ("--data-dir=/data", |found| found.flag(0, Etcd, "data-dir", "/data")),
        ("--secure-port=443", |found| found.flag(0, ApiServer, "secure-port", "443")),
        ("IPv6", |found| found.flag(0, ApiServer, "service-cluster-ip-range", "10.32.0.0/16,fd00::/108")),
        ("is not containerd", |found| {
            found.readings[3].kubelet = Some(vec!["--container-runtime-endpoint=unix:///run/crio/crio.sock".into()])
        }),
        ("kubelet.service does not run", |found| found.readings[3].kubelet = None),
        ("not Ready", |found| found.node("c").edit(|node| node["status"]["conditions"][0]["status"] = "False".into())),
        ("1.33.4 and 1.34.3", |found| {
            found.node("c").edit(|node| node["status"]["nodeInfo"]["kubeletVersion"] = "v1.33.4".into())
        }),
        ("the Node stray", |found| _ = found.node("stray")),
        ("is a learner", |found| found.world.observed.etcd.as_mut().unwrap()[2].learner = true),
        ("the cluster runs Kubernetes 1.34.3", |found| found.file["spec"]["version"] = "1.33.4".into()),
        ("by network.plugin", |found| found.file["spec"]["network"] = json!({"plugin": "builtin"})),
        ("the cluster has 10.32.0.0/16", |found| {
            found.file["spec"]["network"] = json!({"serviceCIDR": "10.96.0.0/12"})
        }),
        ("cgroupDriver is cgroupfs, and would be systemd", |found| {
            found.file["spec"]["runtime"] = "external".into();
            found.file["spec"]["runtimeSocket"] = "/run/containerd/containerd.sock".into();
            found.file["spec"]["kubelet"] = json!({"config": {"cgroupDriver": "systemd"}})
        }),
        ("would evict", |found| {
            found.file["spec"]["pools"][0]["taints"] = json!([{"key": "k", "effect": "NoExecute"}])
        }),
    ];
    let missed = cases.into_iter().filter_map(|(words, change)| {
        let mut found = Found::new();
        change(&mut found);
        let verdict = found.plan().map(drop).map_err(|refusal| refusal.to_string());
        (!verdict.as_ref().is_err_and(|refusal| refusal.contains(words))).then_some((words, verdict))
    });
    assert_eq!(missed.collect::<Vec<_>>(), []);
}

#[test]
fn the_clusters_own_settings_go_into_the_file_and_the_rest_is_shown() {
    let mut found = Found::new();
    (0..3).for_each(|host| found.flag(host, ApiServer, "event-ttl", "2h"));
    found.flag(1, Scheduler, "v", "4");
    found.flag(0, ApiServer, "audit-log-maxage", "7");
    found.edit(3, KUBELET_CONFIG, |config| config["maxPods"] = 200.into());
    found.edit(0, &manifest(ApiServer), |pod| {
        pod["spec"]["containers"][0]["env"] = json!([{"name": "HTTP_PROXY", "value": "canary"}])
    });
    found.file["spec"]["controlPlane"]["apiServer"] = json!({"flags": {"audit-log-maxage": 90}});
    let plan = found.plan().unwrap();
    let spec = &found.file["spec"];

    assert_eq!(spec["controlPlane"]["apiServer"]["flags"], json!({"audit-log-maxage": 90, "event-ttl": "2h"}));
    assert_eq!(spec["nodes"], json!({"b": {"scheduler": {"flags": {"v": "4"}}}}));
    assert_eq!(spec["controlPlane"]["controllerManager"]["flags"]["terminated-pod-gc-threshold"], "12500");
    assert_eq!(spec["pools"][0]["kubelet"]["config"]["maxPods"], 200);
    assert_eq!(
        [&spec["network"]["podCIDR"], &spec["network"]["dnsAddress"], &spec["api"]["names"][0]],
        ["10.200.0.0/16", "10.32.0.10", "k8s.example.com"]
    );

    let some = |text: &str| Some(text.to_owned());
    assert_eq!(shown(&plan, "a", "apiServer.flags.audit-log-maxage"), Some([some("7"), some("90")]));
    assert_eq!(shown(&plan, "a", "apiServer.flags.profiling"), Some([None, some("false")]));
    assert_eq!(shown(&plan, "a", "controllerManager.flags.allocate-node-cidrs"), Some([some("true"), None]));
    assert_eq!(shown(&plan, "a", "apiServer variable HTTP_PROXY"), Some([some("set"), None]));
    assert_eq!(shown(&plan, "a", "binary etcd"), Some([some("3.5.21"), some("3.5.32")]));
    for (node, setting) in
        [("a", "apiServer.flags.event-ttl"), ("b", "scheduler.flags.v"), ("w.example.com", "kubelet.config.maxPods")]
    {
        assert_eq!(shown(&plan, node, setting), None, "{setting}");
    }
    let changes: Vec<_> = plan.steps().flat_map(|step| &step.changes).collect();
    assert!(
        changes.iter().all(|change| !change.setting.to_string().ends_with("pod range") && change.old != some("canary")),
        "{changes:?}"
    );
}

#[test]
fn the_domain_and_a_flag_with_several_values_are_carried() {
    let issuer = "https://kubernetes.default.svc.corp.test";
    let with_domain = || {
        let mut found = Found::new();
        (0..3).for_each(|host| found.edit(host, KUBELET_CONFIG, |config| config["clusterDomain"] = "corp.test".into()));
        (0..3).for_each(|host| found.flag(host, ApiServer, "service-account-issuer", issuer));
        found.readings[3].kubelet = Some(vec!["--cluster-domain=corp.test".into()]);
        found
    };
    let mut found = with_domain();
    let plan = found.plan().unwrap();
    assert_eq!(found.file["spec"]["network"]["domain"], "corp.test");
    assert_eq!(found.file.to_string().matches("corp.test").count(), 1, "{}", found.file);
    assert_eq!(shown(&plan, "w.example.com", "kubelet.config.clusterDomain"), None);

    let mut found = with_domain();
    found.file["spec"]["network"] = json!({"domain": "other.test"});
    assert!(
        found.plan().unwrap_err().to_string().contains("network.domain is other.test, and the cluster has corp.test")
    );

    let repeat = |found: &mut Found, word: &str| {
        for host in 0..3 {
            found.edit(host, &manifest(ApiServer), |pod| {
                pod["spec"]["containers"][0]["command"].as_array_mut().unwrap().push(word.into())
            });
        }
    };
    let mut found = with_domain();
    repeat(&mut found, "--service-account-issuer=former");
    found.plan().unwrap();
    assert_eq!(
        found.file["spec"]["controlPlane"]["apiServer"]["flags"]["service-account-issuer"],
        json!([issuer, "former"])
    );
    repeat(&mut found, "--etcd-servers=https://db:2379");
    assert!(found.plan().unwrap_err().to_string().contains("--etcd-servers with several values"));
}

#[test]
fn etcd_is_never_downgraded_and_takes_no_new_minor_before_the_end() {
    let ours = release("1.34.3".parse().unwrap());
    for (theirs, during, after) in
        [("3.5.21", false, false), ("3.5.40", true, true), ("3.6.5", true, true), ("3.4.30", true, false)]
    {
        let mut found = Found { etcd: theirs, ..Found::new() };
        let refusal = found.plan().err().map(|refusal| refusal.to_string());
        assert_eq!(refusal.is_some_and(|text| text.contains("has the older 3.5.32")), after, "{theirs}");
        let secrets = found.world.desired.secrets.unwrap();
        assert_eq!(adoption::etcd_instead(&secrets, &ours), during.then_some(theirs));
        assert_eq!(adoption::etcd_instead(&secrets.with_adoption_finished(), &ours), after.then_some(theirs));
    }
}

#[test]
fn no_other_plan_is_made_before_the_adoption_is_finished() {
    let mut found = Found::new();
    assert!(found.world.plan().unwrap_err().to_string().contains("run `kubestead adopt`"));
    found.plan().unwrap();
    assert!(found.world.plan().unwrap_err().to_string().contains("the adoption is not finished"));
}

#[test]
fn our_key_writes_only_once_no_api_server_of_kubeadms_must_read() {
    let mut found = Found::new();
    let theirs = json!({"aescbc": {"keys": [{"name": "old", "secret": "canary"}]}});
    found.encrypt(json!([{"resources": ["secrets", "configmaps"], "providers": [theirs]}]));
    assert!(!format!("{:?}", found.plan().unwrap()).contains("canary"));
    let entries = |secrets: Secrets| {
        let desired = kubestead_plan::Desired { secrets: Some(secrets), ..found.world.desired.clone() };
        let member = Member::new(None, [192, 0, 2, 10].into(), Member::no_range(), PublicKey(String::new()));
        let spec = node_spec(&desired, &desired.lock.releases[0], &desired.cluster.nodes()[0], &member).unwrap();
        let config: Value = yaml::typed(&yaml::parse(spec.file(layout::ENCRYPTION).unwrap()).unwrap()).unwrap();
        let kind = |provider: &Value| provider.as_object().unwrap().keys().next().unwrap().clone();
        let entry = |entry: &Value| {
            json!([entry["resources"], entry["providers"].as_array().unwrap().iter().map(kind).collect::<Vec<_>>()])
        };
        config["resources"].as_array().unwrap().iter().map(entry).collect::<Value>()
    };
    let secrets = found.world.desired.secrets.clone().unwrap();
    let maps = json!([["configmaps"], ["aescbc"]]);
    assert_eq!(
        entries(secrets.with_adoption_finished()),
        json!([[["secrets"], ["secretbox", "aescbc", "identity"]], maps])
    );
    assert_eq!(entries(secrets), json!([[["secrets"], ["aescbc", "identity", "secretbox"]], maps]));
}

#[test]
fn running_workloads_get_their_labels_and_none_of_the_strict_defaults() {
    let mut found = Found::new();
    let namespaces = &mut found.world.observed.api.as_mut().unwrap().namespaces;
    namespaces.objects.insert("tools".into(), Default::default());
    namespaces.needs.add("Deployment", "tools", &kubestead_sim::pod_security::idle_host_deployment("tools"), 34);
    let plan = found.plan().unwrap();
    let published = plan.steps().find(|step| step.action() == Action::PublishObjects).unwrap();
    assert!(published.changes.iter().any(|change| change.setting.to_string() == "Pod Security of the namespace tools"));
    assert!(shown(&plan, "a", "apiServer.flags.admission-control-config-file").is_some());
    for setting in [
        "kubelet.config.podPidsLimit",
        "kubelet.config.seccompDefault",
        "apiServer.flags.service-account-extend-token-expiration",
    ] {
        assert_eq!(shown(&plan, "a", setting), None, "{setting}");
    }
}
