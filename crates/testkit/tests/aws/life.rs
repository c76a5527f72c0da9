//! One cluster, through every change.

use base64::prelude::*;
use kubestead_cloud::Cloud;
use kubestead_spec::ClusterId;
use kubestead_spec::cloud_state::{CloudState, Edit, label};
use kubestead_spec::lock::Arch;
use kubestead_testkit::aws::{Faults, Moto, OTHER_REGION};
use kubestead_testkit::{Suite, scenario_test, scenarios};
use serde_json::json;

use crate::account::{File, assert_fails, changes, name, wait, zone};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g";

scenario_test! { #[ignore = "needs moto"] real_moto_a_cluster_goes_from_nothing_to_nothing = suite }

fn suite() -> Suite<Life> {
    scenarios! { Suite::new(Life::start) =>
        #[set_up] it_is_made,
        what_cannot_be_is_an_obstacle,
        machines_change,
        volumes_outlive_machines,
        the_edge_follows_the_file,
        destroy_leaves_nothing,
    }
}

/// An account with an operator's key pair, and the ID of the cluster that is made there.
struct Life {
    moto: Moto,
    id: ClusterId,
    /// The account's resources from before the cluster.
    baseline: Vec<String>,
}

impl Life {
    fn start() -> Self {
        let moto = Moto::start();
        let baseline = moto.everything();
        let key = BASE64_STANDARD.encode(format!("{KEY} me"));
        moto.ec2("ImportKeyPair", &[("KeyName", "ops"), ("PublicKeyMaterial", &key)]);
        Self { moto, id: ClusterId(kubestead_pki::random()), baseline }
    }

    fn file(&self) -> File<'_> {
        let spec = json!({
            "provider": {"aws": {"sshKeys": ["ops"]}},
            "controlPlane": {"count": 3},
            "pools": [{"name": "w", "count": 2, "volume": {"size": 10}}],
            "firewall": {"api": ["192.0.2.0/24"]},
            "loadBalancer": {"ports": [{"listen": 80, "destination": 30080}]},
        });
        File { id: self.id, ..File::new(&self.moto, spec) }
    }
}

/// Returns the nodes behind a port of the load balancer.
fn targets(moto: &Moto, cloud_state: &CloudState, port: &str) -> Vec<String> {
    let listeners = moto.elb("DescribeListeners", &[("LoadBalancerArn", &cloud_state.balancer.as_ref().unwrap().id)]);
    let listener = listeners.all("Listeners/member").into_iter().find(|own| own.get("Port") == port).unwrap();
    let health = moto.elb("DescribeTargetHealth", &[("TargetGroupArn", listener.search("TargetGroupArn").unwrap())]);
    let ids = health.texts("TargetHealthDescriptions/member/Target/Id");
    cloud_state
        .servers
        .iter()
        .filter(|(_, server)| ids.contains(&&*server.id))
        .map(|(node, _)| node.to_string())
        .collect()
}

/// Returns what a role's security group admits from IP ranges.
fn openings(moto: &Moto, role: &str) -> Vec<String> {
    let groups = moto
        .ec2("DescribeSecurityGroups", &[("Filter.1.Name", "tag:Name"), ("Filter.1.Value.1", &format!("c-{role}"))]);
    let mut open = Vec::new();
    for rule in groups.all("securityGroupInfo/item/ipPermissions/item") {
        let port = format!("{} {}-{}", rule.get("ipProtocol"), rule.get("fromPort"), rule.get("toPort"));
        open.extend(rule.texts("ipRanges/item/cidrIp").iter().map(|range| format!("{port} {range}")));
    }
    open.sort();
    open
}

fn it_is_made(life: &Life) {
    let file = life.file();
    let moto = file.moto;
    let blank = file.cloud_state();
    assert_eq!((blank.owner, &blank.obstacles, &blank.operator_keys), (None, &vec![], &vec![KEY.to_owned()]));
    assert!(
        blank.shared_edits.contains(&Edit::new("VPC", None, Some("10.0.0.0/16".into()))),
        "{:?}",
        blank.shared_edits
    );
    assert!(blank.catalogue.types["t3.medium"].available && !blank.balancer_edits.is_empty());
    assert_eq!(changes(moto), [""; 0]);

    wait(file.apply()).unwrap();
    let calls = moto.calls();
    for call in calls.iter().filter(|call| call.action.starts_with("Create") && call.action != "CreateRoute") {
        assert!(call.fields.values().any(|value| *value == file.id.to_string()), "{} has no stamp", call.action);
    }
    let sent = |action: &str, field: &str| {
        let mut values: Vec<&str> =
            calls.iter().filter(|call| call.action == action).map(|call| call.get(field)).collect();
        values.dedup();
        values.join(" ")
    };
    assert_eq!(sent("RunInstances", "ImageId"), "ami-00000131");
    assert_eq!(sent("RunInstances", "MetadataOptions.HttpTokens"), "required");
    assert_eq!(sent("RunInstances", "MetadataOptions.HttpPutResponseHopLimit"), "1");
    assert_eq!(sent("RunInstances", "BlockDeviceMapping.1.Ebs.Encrypted"), "true");
    assert_eq!(sent("CreateVolume", "Encrypted"), "true");
    assert_eq!(sent("CreateTargetGroup", "HealthCheckPath").trim(), "/readyz");
    assert_eq!(sent("ModifyTargetGroupAttributes", "Attributes.member.1.Value"), "false");

    let cloud_state = file.converged();
    assert!(moto.calls().len() <= 30);
    assert_eq!(wait(file.cloud().servers(Some(file.id))).unwrap(), (cloud_state.owner, cloud_state.servers.clone()));
    assert_eq!(moto.calls().len(), 1);
    assert_eq!(cloud_state.servers.values().map(zone).collect::<String>(), "abcab");
    for server in cloud_state.servers.values() {
        assert!(server.running && server.public.unwrap().is_loopback());
        assert!(file.cluster().node_range().contains(server.private.unwrap()));
    }
    assert_eq!(
        (targets(moto, &cloud_state, "6443").len(), targets(moto, &cloud_state, "80")),
        (3, vec!["c-w-1".into(), "c-w-2".into()])
    );
    assert_eq!(openings(moto, "nodes"), ["tcp 22-22 0.0.0.0/0", "tcp 6443-6443 192.0.2.0/24"]);
    assert_eq!(openings(moto, "balancer"), ["tcp 6443-6443 192.0.2.0/24", "tcp 80-80 0.0.0.0/0"]);
    assert!(
        cloud_state.balancer.is_some_and(|own| own.address.unwrap().ends_with(".invalid") && own.alias_zone.is_some())
    );
    assert_eq!(wait(file.cloud().observe(None)).unwrap().owner, Some(file.id));
}

fn what_cannot_be_is_an_obstacle(life: &Life) {
    let file = life.file();
    let moved = file.with(json!({
        "provider": {"aws": {"zones": ["eu-west-1a", "eu-west-1b", "eu-west-1x"], "sshKeys": ["nobody"]}},
        "network": {"nodeCIDR": "10.1.0.0/16"},
        "controlPlane": {"machineType": "t4g.small", "image": "ami-00000131"},
        "pools": [{"name": "w", "count": 2, "volume": {"size": 10}, "machineType": "t2.small", "image": "fedora"}],
    }));
    let cloud_state = moved.cloud_state();
    let paths: Vec<&str> = cloud_state.obstacles.iter().map(|(path, _)| &path["spec.".len()..]).collect();
    let aws = ["provider.aws.zones", "provider.aws.sshKeys.0", "provider.aws.zones.2"];
    assert_eq!(
        paths,
        [&["network.nodeCIDR"][..], &aws, &["controlPlane.image", "pools.0.image", "pools.0.machineType"]].concat()
    );
    assert_eq!(cloud_state.catalogue.types["t4g.small"].arch, Arch::Arm64);
    assert_fails(moved.cloud().prepare(file.id), &["10.0.0.0/16", "cannot change"]);
    file.with(json!({"provider": {"aws": {"region": OTHER_REGION}}}))
        .assert_obstacle("spec.provider.aws.region", "eu-west-1");
    assert_eq!(changes(file.moto), [""; 0]);
}

fn machines_change(life: &Life) {
    let file = life.file();
    let moto = file.moto;
    let cloud = file.cloud();
    let id = file.id;
    let server = wait(cloud.observe(Some(id))).unwrap().servers[&name("c-cp-2")].clone();
    moto.ec2("CreateTags", &[("ResourceId.1", &server.id), ("Tag.1.Key", "team"), ("Tag.1.Value", "a&b")]);
    let mut labels = server.labels.clone();
    labels.retain(|key, _| key != label::UNOPENED && key != label::CLUSTER);
    labels.insert(format!("{}0", label::HOST_KEY), "ab".into());
    let labels = wait(cloud.relabel(&server, &labels)).unwrap().labels;
    assert_eq!(changes(moto), ["CreateTags", "DeleteTags"]);
    assert_eq!(
        (&*labels["team"], &labels[label::CLUSTER], labels.get(label::UNOPENED)),
        ("a&b", &id.to_string(), None)
    );

    moto.set_faults(Faults { sold_out: ["m5.large".into()].into(), ..Faults::default() });
    wait(cloud.stop(&server, true)).unwrap();
    assert_fails(cloud.resize(&server, "m5.large"), &["runs as t3.medium again", "choose another machineType"]);
    wait(cloud.stop(&server, false)).unwrap();
    let resized = wait(cloud.resize(&server, "t3.large")).unwrap();
    assert_eq!((&*resized.kind, resized.running, &resized.id), ("t3.large", true, &server.id));
    let order = kubestead_cloud::Order { kind: "m5.large".into(), ..file.order("c-cp-2-next") };
    assert!(
        !assert_fails(cloud.create(id, &order), &["c-cp-2-next", "InsufficientInstanceCapacity"]).contains("canary")
    );
    moto.set_faults(Faults::default());

    let stand_in = wait(cloud.create(id, &order)).unwrap();
    assert_eq!(zone(&stand_in), zone(&server));
    let protect =
        |on| moto.ec2("ModifyInstanceAttribute", &[("InstanceId", &stand_in.id), ("DisableApiTermination.Value", on)]);
    protect("true");
    let cloud_state = file.cloud_state();
    assert!(
        targets(moto, &cloud_state, "6443").contains(&"c-cp-2-next".into())
            && cloud_state.servers[&order.node].protected
    );
    assert_fails(cloud.delete(id, &stand_in), &["lift the protection"]);
    protect("false");
    moto.ec2("CreateTags", &[("ResourceId.1", &stand_in.id), ("Tag.1.Key", label::NODE), ("Tag.1.Value", "c-cp-2")]);
    assert_fails(cloud.observe(Some(id)), &[&stand_in.id, &server.id]);
    wait(cloud.delete(id, &stand_in)).unwrap();
}

fn volumes_outlive_machines(life: &Life) {
    let file = life.file();
    let moto = file.moto;
    let cloud = file.cloud();
    let id = file.id;
    let node = name("c-w-2");
    let cloud_state = wait(cloud.observe(Some(id))).unwrap();
    let old = &cloud_state.servers[&node];
    let volume = &cloud_state.volumes[&node];
    assert_eq!(volume.device, format!("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol{}", &volume.id[4..]));
    assert_fails(cloud.keep_volume(id, &node, &cloud_state.servers[&name("c-cp-2")], 10), &["is attached to", &old.id]);
    let doom =
        [("BlockDeviceMapping.1.DeviceName", "/dev/sdf"), ("BlockDeviceMapping.1.Ebs.DeleteOnTermination", "true")];
    moto.ec2("ModifyInstanceAttribute", &[("InstanceId", &old.id), doom[0], doom[1]]);
    wait(cloud.delete(id, old)).unwrap();

    // As the pool's only node, it would go to the first zone.
    let cloud = file.with(json!({"pools": [{"name": "w", "ids": [2], "volume": {"size": 20}}]})).cloud();
    let new = wait(cloud.create(id, &file.order("c-w-2"))).unwrap();
    assert!(new.id != old.id && zone(&new) == 'b');
    let kept = wait(cloud.keep_volume(id, &node, &new, 20)).unwrap();
    assert_eq!((&kept.id, kept.size, kept.server.as_ref()), (&volume.id, 20, Some(&new.id)));
    moto.calls();
    assert_eq!(wait(cloud.keep_volume(id, &node, &new, 10)).unwrap(), kept);
    wait(cloud.delete_volume(id, &kept)).unwrap();
    wait(cloud.delete_volume(id, &kept)).unwrap();
    assert_eq!(changes(moto), ["DetachVolume", "DeleteVolume"]);
}

fn the_edge_follows_the_file(life: &Life) {
    let file = life.file();
    let moto = file.moto;
    let id = file.id;
    let changed = file.with(json!({
        "controlPlane": {"runWorkloads": true},
        "firewall": {"ssh": ["198.51.100.0/24"], "ports": [{"port": "30000-30010", "protocol": "udp"}]},
        "loadBalancer": {"api": false, "ports": [{"listen": 80, "destination": 31080}, {"listen": 53, "protocol": "udp"}]},
    }));
    let cloud = changed.cloud();
    let edits = wait(cloud.observe(Some(id))).unwrap().shared_edits;
    assert!(
        edits.len() == 3 && edits[2] == Edit::new("firewall", Some("tcp 22 from 0.0.0.0/0".into()), None),
        "{edits:?}"
    );
    wait(cloud.prepare(id)).unwrap();
    wait(cloud.keep_balancer(id)).unwrap();
    assert_eq!(targets(moto, &changed.converged(), "80").len(), 5);
    assert_eq!(
        openings(moto, "nodes"),
        ["tcp 22-22 198.51.100.0/24", "tcp 6443-6443 192.0.2.0/24", "udp 30000-30010 0.0.0.0/0"]
    );
    assert_eq!(openings(moto, "balancer"), ["tcp 80-80 0.0.0.0/0", "udp 53-53 0.0.0.0/0"]);

    let apart = changed.with(json!({"controlPlane": {"runWorkloads": false}}));
    wait(apart.cloud().keep_balancer(id)).unwrap();
    assert_eq!(targets(moto, &apart.converged(), "53"), ["c-w-1", "c-w-2"]);

    let cloud_state = apart.cloud_state();
    let vpc = cloud_state.network_id.unwrap();
    let group =
        moto.elb("CreateTargetGroup", &[("Name", "theirs"), ("Protocol", "TCP"), ("Port", "25"), ("VpcId", &vpc)]);
    let group = group.search("TargetGroupArn").unwrap();
    let balancer = &cloud_state.balancer.unwrap().id;
    let forward = [("DefaultActions.member.1.Type", "forward"), ("DefaultActions.member.1.TargetGroupArn", group)];
    let fields = [("LoadBalancerArn", &**balancer), ("Protocol", "TCP"), ("Port", "25"), forward[0], forward[1]];
    let listener = moto.elb("CreateListener", &fields);
    assert_fails(
        changed.with(json!({"loadBalancer": null})).cloud().keep_balancer(id),
        &["else's listener on port 25"],
    );
    let cloud_state = apart.cloud_state();
    assert_eq!((cloud_state.balancer_edits.len(), cloud_state.undeletable.len()), (0, 1));
    moto.elb("DeleteListener", &[("ListenerArn", listener.search("ListenerArn").unwrap())]);
    moto.elb("DeleteTargetGroup", &[("TargetGroupArn", group)]);

    let without = changed.with(json!({"loadBalancer": null}));
    assert_eq!(wait(without.cloud().keep_balancer(id)).unwrap(), None);
    assert!(!moto.everything().iter().any(|id| id.contains('/')));
    moto.calls();
    without.converged();
    assert!(moto.calls().iter().all(|call| call.service == "ec2"));
}

fn destroy_leaves_nothing(life: &Life) {
    let file = life.file();
    wait(file.destroy()).unwrap();
    assert_eq!(life.moto.everything(), life.baseline);
    assert_eq!(file.cloud_state().owner, None);
}
