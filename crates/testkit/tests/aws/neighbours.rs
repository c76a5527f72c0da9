//! What others have in the same account.

use kubestead_cloud::Cloud;
use kubestead_spec::cloud_state::{Server, label};
use kubestead_testkit::aws::Moto;
use serde_json::json;

use crate::account::{File, assert_fails, changes, name, wait, zone};

fn subnet(moto: &Moto, vpc: &str, range: &str, zone: &str) -> String {
    let fields = [("VpcId", vpc), ("CidrBlock", range), ("AvailabilityZone", &format!("eu-west-1{zone}"))];
    moto.ec2("CreateSubnet", &fields).get("subnet/subnetId").into()
}

/// Makes a resource that has all of the cluster's tags except its ID.
fn look_alike(moto: &Moto, subnet: &str) -> String {
    let fields = [("ImageId", "ami-00000131"), ("MinCount", "1"), ("MaxCount", "1"), ("SubnetId", subnet)];
    let id = moto.ec2("RunInstances", &fields).get("instancesSet/item/instanceId").to_owned();
    for (key, value) in [("Name", "c-w-1"), (label::NODE, "c-w-1"), (label::CLUSTER_NAME, "c")] {
        moto.ec2("CreateTags", &[("ResourceId.1", &id), ("Tag.1.Key", key), ("Tag.1.Value", value)]);
    }
    id
}

#[track_caller]
fn assert_untouched(moto: &Moto, theirs: &[String]) {
    for call in moto.calls().iter().filter(|call| call.is_change()) {
        assert!(!call.fields.values().any(|value| theirs.iter().any(|id| value.ends_with(id))), "{call:?}");
    }
}

pub fn look_alikes_stay(moto: &Moto) {
    let spec = json!({"provider": {"aws": {"zones": ["eu-west-1a"]}}, "pools": [{"name": "w", "volume": {"size": 1}}]});
    let twin = File::new(moto, spec.clone());
    let file = File::new(moto, spec);
    wait(twin.apply()).unwrap();
    let theirs = twin.cloud_state();
    let before = moto.everything();
    moto.calls();

    assert_eq!(file.cloud_state().owner, Some(twin.id));
    wait(file.apply()).unwrap();
    let cloud = file.cloud();
    let id = file.id;
    let node = name("c-w-1");
    let cloud_state = wait(cloud.observe(Some(id))).unwrap();
    let server = &theirs.servers[&node];
    let volume = &theirs.volumes[&node];
    let vpc = cloud_state.network_id.as_ref().unwrap();
    let disguised = Server { id: server.id.clone(), ..cloud_state.servers[&node].clone() };
    assert_fails(cloud.delete(id, &disguised), &["left alone"]);
    assert_fails(cloud.stop(&disguised, false), &["left alone"]);
    assert_fails(cloud.relabel(server, &server.labels), &["left alone"]);
    assert_fails(cloud.delete_volume(id, volume), &["left alone"]);
    assert_fails(cloud.release(id), &["is still there"]);

    let lodging = subnet(moto, vpc, "10.0.255.0/24", "a");
    let lodger = look_alike(moto, &lodging);
    let balancer = format!("ks-{}-c", id.short());
    let made =
        moto.elb("CreateLoadBalancer", &[("Name", &balancer), ("Type", "network"), ("Subnets.member.1", &lodging)]);
    let balanced = file.with(json!({"loadBalancer": {}}));
    balanced.assert_obstacle("spec.loadBalancer", "not this cluster's");
    assert_fails(balanced.cloud().keep_balancer(id), &[&balancer]);
    assert_fails(balanced.destroy(), &[&lodger, &lodging]);
    let held = file.cloud_state();
    assert!(held.servers.is_empty() && held.shared_edits.is_empty() && held.undeletable.len() == 2, "{held:?}");

    moto.elb("DeleteLoadBalancer", &[("LoadBalancerArn", made.search("LoadBalancerArn").unwrap())]);
    moto.ec2("TerminateInstances", &[("InstanceId.1", &lodger)]);
    moto.ec2("DeleteSubnet", &[("SubnetId", &lodging)]);
    wait(file.destroy()).unwrap();
    assert_untouched(moto, &[&before[..], &[lodger, lodging, balancer]].concat());
    assert_eq!((moto.everything(), twin.cloud_state()), (before, theirs));
    wait(twin.destroy()).unwrap();
}

pub fn borrowed_subnets_stay(moto: &Moto) {
    let vpc = |range| moto.ec2("CreateVpc", &[("CidrBlock", range)]).get("vpc/vpcId").to_owned();
    let home = vpc("172.20.0.0/16");
    let other = vpc("10.244.0.0/16");
    let subnets = [subnet(moto, &home, "172.20.1.0/24", "b"), subnet(moto, &home, "172.20.2.0/24", "c")];
    let stray = subnet(moto, &other, "10.244.1.0/24", "a");
    look_alike(moto, &subnets[0]);
    let before = moto.everything();
    let file = File::new(moto, json!({"pools": [{"name": "w", "count": 2}], "loadBalancer": {"ports": []}}));
    let using = |ids: &[&str]| file.with(json!({"provider": {"aws": {"subnetIds": ids}}}));

    let wrong = using(&[&subnets[0], "subnet-0123", &stray]).cloud_state().obstacles;
    let causes: Vec<String> = wrong.iter().map(|(path, invalid)| format!("{path} {}", invalid.cause)).collect();
    let wanted = ["1 eu-west-1 has no subnet", "another VPC", "overlaps network.podCIDR"];
    assert!(causes.len() == 3 && causes.iter().zip(wanted).all(|(cause, part)| cause.contains(part)), "{causes:?}");

    moto.calls();
    wait(using(&[&subnets[0]]).with(json!({"pools": [{"name": "w"}]})).apply()).unwrap();
    let both = using(&[&subnets[0], &subnets[1]]);
    wait(both.apply()).unwrap();
    let cloud_state = both.converged();
    assert_eq!(
        (cloud_state.network_id, cloud_state.servers.values().map(zone).collect::<String>()),
        (Some(home), "bbc".into())
    );
    using(&[&subnets[0]]).assert_obstacle("spec.provider.aws.subnetIds", "c-w-2 is in subnet-");
    file.assert_obstacle("spec.provider.aws.subnetIds", "cannot move");
    wait(both.destroy()).unwrap();
    let actions = changes(moto);
    assert!(
        !actions
            .iter()
            .any(|action| ["Vpc", "Subnet", "Route", "Gateway", "Tags"].iter().any(|kind| action.contains(kind))
                && action != "SetSubnets"),
        "{actions:?}"
    );
    assert_eq!(moto.everything(), before);
}
