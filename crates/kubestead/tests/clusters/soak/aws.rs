//! A cluster of 1 + 1 from moto, whose instances are test hosts and whose balancer forwards.

use kubestead_testkit::aws::{Moto, REGION};
use kubestead_testkit::{Cluster, Suite, ZONE, eventually, scenario_test, scenarios, shell, workload};
use serde_json::json;

/// A cluster and the AWS stand-in that it runs in. The cluster is dropped first, while its cloud still exists.
struct Account {
    cluster: Cluster,
    moto: Moto,
    zone: String,
    /// The account's resources and the zone's records from before the cluster.
    baseline: (Vec<String>, Vec<String>),
}

impl Account {
    /// Returns each DNS record as its name, its type and its value.
    fn records(&self) -> Vec<String> {
        let sets = self.moto.route53(&format!("{}/rrset", self.zone), "", "");
        let sets = sets.all("ResourceRecordSets/ResourceRecordSet").into_iter();
        let line = |set: &kubestead_testkit::aws::Element| {
            format!(
                "{} {} {}",
                set.get("Name"),
                set.get("Type"),
                set.search("DNSName").or(set.search("Value")).unwrap()
            )
        };
        sets.map(line).collect()
    }

    /// Returns a field of a node's instance that has not been terminated.
    fn instance(&self, suffix: &str, field: &str) -> String {
        let filter = [("Filter.1.Name", "tag:Name"), ("Filter.1.Value.1", &self.cluster.node(suffix))];
        let answer = self.moto.ec2("DescribeInstances", &filter);
        let mut instances = answer.all("reservationSet/item/instancesSet/item").into_iter();
        instances.find(|instance| instance.get("instanceState/name") == "running").unwrap().get(field).into()
    }
}

fn pool(kind: &str, size: u32) -> serde_json::Value {
    json!({"pools": [{"name": "w", "machineType": kind, "volume": {"size": size, "format": "xfs"}}]})
}

scenario_test! { #[ignore = "long"] a_cluster_comes_from_an_empty_account = suite }

fn suite() -> Suite<Account> {
    scenarios! { Suite::in_turn(set_up) =>
        #[set_up] it_serves,
        the_balancer_and_the_names_lead_to_it,
        a_second_apply_only_reads,
        the_worker_changes_and_keeps_its_data,
        destroy_leaves_the_account_as_it_was,
    }
}

fn set_up() -> Account {
    let moto = Moto::with_hosts();
    let spec = json!({
        "provider": {"local": null, "aws": {"region": REGION, "sshKeys": [kubestead_testkit::Project::OWN_LOGIN]}},
        "backup": {"schedule": "off"},
        "loadBalancer": {"ports": [{"listen": 8080, "destination": 30080}]},
        "dns": {"zone": ZONE, "names": ["@", "*.apps"], "spf": true},
    });
    let mut cluster = Cluster::new(crate::program(), spec);
    cluster.edit(pool("t3.medium", 1));
    let variables = moto.variables().into_iter().chain([("SSH_AUTH_SOCK", String::new())]);
    cluster.environment.extend(variables.map(|(name, value)| (name, value.into())));
    let mut account = Account { cluster, zone: moto.make_zone(ZONE), moto, baseline: Default::default() };
    account.baseline = (account.moto.everything(), account.records());
    account
}

fn it_serves(account: &Account) {
    let cluster = &account.cluster;
    cluster.apply();
    cluster.load_image();
    cluster.serve("w-1", "cp-1");
    let node = cluster.kubectl(&format!("get node {} -o json", cluster.node("w-1"))).json();
    assert_eq!(node["spec"]["providerID"], format!("aws:///{REGION}a/{}", account.instance("w-1", "instanceId")));
    assert_eq!(node["status"]["addresses"][0]["address"], account.instance("w-1", "privateIpAddress"));
    assert_eq!(cluster.on("w-1", "echo precious >/mnt/volume/data; sync; findmnt -no FSTYPE /mnt/volume").ok(), "xfs");
}

fn the_balancer_and_the_names_lead_to_it(account: &Account) {
    let cluster = &account.cluster;
    let front = account.moto.balancer_address();
    let records = account.records();
    let balancer = account.moto.elb("DescribeLoadBalancers", &[]).get("LoadBalancers/member/DNSName").to_owned();
    for name in [String::new(), "*.apps.".into(), format!("{}-api.", cluster.name)] {
        assert!(records.contains(&format!("{name}{ZONE}. A {balancer}.")), "{records:?}");
    }
    let sender = format!("ip4:{}", account.instance("w-1", "ipAddress"));
    assert!(records.iter().any(|record| record.contains("TXT \"v=spf1") && record.contains(&sender)), "{records:?}");

    let mut service = workload::service("outside", "web", "NodePort");
    service["spec"]["ports"][0]["nodePort"] = 30080.into();
    cluster.create(&[service]);
    let curl = "curl -fsS --noproxy '*' -m 3";
    assert_eq!(eventually("a page", || shell(&format!("{curl} http://{front}:8080/")).result()), "served\n");
    shell(&format!("{curl} http://{}:30080/", account.instance("w-1", "ipAddress"))).fails(28, &[]);
    cluster.write("ca.crt", cluster.on("cp-1", "cat /etc/kubernetes/pki/ca.crt").ok());
    for name in [balancer, format!("{}-api.{ZONE}", cluster.name)] {
        let trust = format!("--cacert {:?} --connect-to ::{front}:", cluster.path("ca.crt"));
        assert_eq!(shell(&format!("{curl} {trust} https://{name}:6443/readyz")).ok(), "ok");
    }
}

fn a_second_apply_only_reads(account: &Account) {
    account.moto.calls();
    assert_eq!(account.cluster.plan(), [""; 0]);
    assert_eq!(account.cluster.apply(), [""; 0]);
    assert!(account.moto.calls().iter().all(|call| !call.is_change()));
}

fn the_worker_changes_and_keeps_its_data(account: &mut Account) {
    account.cluster.kubectl("delete pod web client --force").ok();
    account.cluster.edit(pool("t3.large", 2));
    account.cluster.apply();
    let old = account.instance("w-1", "instanceId");
    assert_eq!(account.instance("w-1", "instanceType"), "t3.large");
    account.cluster.run(&["replace", "--yes", &account.cluster.node("w-1")]).ok();
    assert_ne!(account.instance("w-1", "instanceId"), old);
    let script = "cat /mnt/volume/data; df --output=size -BG /mnt/volume | tail -1 | tr -d ' '";
    assert_eq!(account.cluster.on("w-1", script).ok(), "precious\n2G");
    assert_eq!(account.cluster.plan(), [""; 0]);
}

fn destroy_leaves_the_account_as_it_was(account: &Account) {
    account.cluster.run(&["destroy", "--yes", "--delete-volumes"]).ok();
    assert_eq!((account.moto.everything(), account.records()), account.baseline);
}
