//! Edits to a cluster in a cloud.

use kubestead_testkit::{Background, Project, ZONE, eventually, run};
use serde_json::json;

use super::serving::{balancer, public};
use super::{THEIRS, pool};

pub fn records_follow_the_file_wherever_a_run_is_killed(project: &mut Project) {
    project.cloud.call(
        "POST",
        &format!("/zones/{ZONE}/rrsets/www/A/actions/add_records"),
        json!({"records": [{"value": "192.0.2.1"}]}),
    );
    project.cluster.edit(json!({"dns": {"names": ["shop", "*.apps"], "spfName": "mail"}}));
    let ((code, said), kills) = project.kill_after_each_write(&["apply", "--yes"]);
    assert!(code == 0 && kills == 6, "{kills}: {said}");
    assert_eq!(
        [project.records("www", "A"), project.records("shop", "A"), project.records("@", "TXT")],
        [["192.0.2.1".into()], [balancer(project)], [THEIRS.into()]]
    );
    assert!(project.records("mail", "TXT")[0].starts_with("\"v=spf1 ip4:"));
    project.cloud.call("DELETE", &format!("/zones/{ZONE}/rrsets/www/A"), json!(null));
}

pub fn a_worker_takes_another_type_and_a_larger_volume(project: &mut Project) {
    project.cluster.kubectl("delete pod web client --force").ok();
    project.cluster.edit(pool(
        json!({"machineType": "cx33", "volume": {"size": 12, "format": "xfs"}, "rollout": {"maxUnavailable": 2}}),
    ));
    let said = project.cluster.run(&["plan"]).ok();
    let before = project.server("w-1");
    assert!(
        ["machineType: cx23 -> cx33", "size: 10 GB -> 12 GB", "Monthly cost"].iter().all(|words| said.contains(words)),
        "{said}"
    );
    project.cluster.apply();
    let after = project.server("w-1");
    assert_eq!(
        (&after["id"], public(&after), after["server_type"]["name"].as_str()),
        (&before["id"], public(&before), Some("cx33"))
    );
    assert_eq!(
        project
            .cluster
            .on("w-1", "cat /mnt/volume/data; df -BG --output=size /mnt/volume | tail -n1 | tr -dc 0-9")
            .ok(),
        "precious\n12"
    );
}

pub fn a_server_is_claimed_and_a_worker_leaves_its_volume(project: &mut Project) {
    let socket = project.cluster.path("agent");
    let gone = public(&project.server("w-2"));
    let _agent = Background::start(project.cluster.as_user("ssh-agent".as_ref()).args(["-D", "-a", "agent"]));
    project.cluster.environment.insert("SSH_AUTH_SOCK", socket);
    eventually("ssh-agent", || run(project.cluster.as_user("ssh-add".as_ref()).arg("ops"), &[]).result());
    let order = json!({"name": "old.one", "server_type": "cx33", "image": "debian-12", "location": "fsn1", "ssh_keys": ["ops"], "labels": {"team": "a"}});
    let theirs = project.cloud.call("POST", "/servers", order)["server"].take();
    let claim = json!({project.cluster.node("w-3"): "old.one"});
    project.cluster.edit(json!({"provider": {"hetzner": {"claim": claim}}}));
    project.cluster.edit(pool(json!({"count": null, "ids": [1, 3], "volume": {"size": 12, "format": "xfs"}})));
    eventually("the server to boot", || project.cluster.run(&["plan"]).result());
    assert_eq!(project.cluster.plan()[0], "claim-machine w-3");
    let said = project.cluster.run(&["apply", "--yes"]).stderr;
    assert!(said.contains(&format!("host key of {}", project.cluster.node("w-3"))), "{said}");
    assert!(said.contains("This gives up 1 public address") && said.contains("pass --delete Volume/"), "{said}");
    let claimed = project.cloud.all("servers?name=old.one").remove(0);
    assert!(
        claimed["id"] == theirs["id"]
            && claimed["labels"]["team"] == "a"
            && claimed["public_net"]["firewalls"][0].is_object(),
        "{said}"
    );
    project.cluster.serve("w-3", "w-1");
    let mail = project.records("mail", "TXT").remove(0);
    assert!(mail.contains(&format!("{} ", public(&claimed))) && !mail.contains(&format!("{gone} ")), "{mail}");
    assert!(project.names("volumes").iter().eq(["w-1", "w-2", "w-3"]));
    project.cluster.run(&["apply", "--yes", "--delete", &format!("Volume/{}", project.cluster.node("w-2"))]).ok();
    assert!(project.names("volumes").iter().eq(["w-1", "w-3"]));
}
