//! Pull mode: three control-plane hosts and a worker find each other, and follow their files.

mod hosts;

pub use hosts::{Hosts, IN_FORCE, await_said, explain};
use kubestead_testkit::{Suite, eventually, scenario_test, scenarios};
use serde_json::json;

const WORKER: usize = 3;

scenario_test! { #[ignore = "needs containers"] hosts_make_a_cluster_with_no_apply = suite }

fn suite() -> Suite<Hosts> {
    scenarios! { Suite::in_turn(|| Hosts::new(3, 1, "1.34.3")) =>
        #[set_up] nothing_is_founded_until_the_last_host_answers,
        the_worker_has_joined_with_only_a_token,
        #[needs(the_worker_has_joined_with_only_a_token)]
        a_run_with_nothing_to_do_changes_nothing,
        #[needs(the_worker_has_joined_with_only_a_token)]
        an_edit_is_rolled_out_once_every_host_has_it,
    }
}

fn nothing_is_founded_until_the_last_host_answers(hosts: &Hosts) {
    hosts.lab.start(WORKER);
    hosts.lab.start(2);
    hosts.boot(0, "the same files: host1 does not answer");
    hosts.await_said(2, "the same files: host1 does not answer");
    assert!(hosts.is_blank(0) && hosts.is_blank(2));
    hosts.lab.start(1);
    hosts.await_said(0, IN_FORCE);
}

fn the_worker_has_joined_with_only_a_token(hosts: &Hosts) {
    hosts.await_said(WORKER, "the node is healthy");
    hosts.serve(WORKER, 1);
    assert_eq!(hosts.cluster.await_healthy()["nodes"].as_array().unwrap().len(), 4);
    let keys = "/etc/kubernetes/pki/ca.key /etc/kubestead/signing.key /etc/kubestead/secrets.json /var/lib/kubestead/pull/host.json";
    hosts.lab.on(0, &format!("ls {keys}")).ok();
    assert_eq!(hosts.lab.on(WORKER, &format!("ls {keys}")).stdout, "");
    // A control-plane host has the secrets without their file.
    assert_eq!(hosts.lab.on(0, "/share/kubestead credential").json()["kind"], "ExecCredential");
    hosts.cluster.run(&["apply", "--yes"]).fails(2, &["give each control-plane host the new file"]);
    hosts.cluster.run(&["destroy", "--yes"]).fails(2, &["agent wipe"]);
}

fn a_run_with_nothing_to_do_changes_nothing(hosts: &Hosts) {
    let restart = || {
        hosts.lab.on(0, "systemctl restart kubestead-pull").ok();
        hosts.await_said(0, IN_FORCE);
    };
    // The worker's arrival calls for a run too.
    restart();
    let versions =
        || hosts.kubectl("get configmaps,secrets,clusterrolebindings -A -o jsonpath={..resourceVersion}").ok();
    let pids = hosts.cluster.pids();
    let before = versions();
    hosts.lab.on(0, "touch /run/mark").ok();
    restart();
    // That one only tells the other hosts what this one waits for.
    let written = "find /var/lib/kubestead /etc/kubestead /etc/kubernetes /etc/systemd -type f -newer /run/mark \
        ! -name standing.json ! -name turn ! -path '*/backups/*'";
    assert_eq!(hosts.lab.on(0, written).ok(), "");
    assert_eq!((hosts.cluster.restarted_since(&pids), versions()), (Vec::new(), before));
}

fn an_edit_is_rolled_out_once_every_host_has_it(hosts: &mut Hosts) {
    let pids = hosts.cluster.pids();
    hosts.cluster.edit(json!({"controlPlane": {"scheduler": {"flags": {"v": "2"}}}}));
    hosts.hand_out([0, 1]);
    hosts.await_said(0, "the same files: host2 has other files");
    assert!(hosts.cluster.status()["warnings"].to_string().contains("host2 has other files"));
    assert_eq!(hosts.cluster.restarted_since(&pids), [""; 0]);

    hosts.hand_out([2]);

    let has_flag = "grep -q -e --v=2 /proc/$(systemctl show -P MainPID kubestead-kube-scheduler)/cmdline";
    (0..3).for_each(|host| drop(eventually("the flag", || hosts.lab.on(host, has_flag).result())));
    hosts.await_said(0, IN_FORCE);
    assert_eq!(
        hosts.cluster.restarted_since(&pids),
        ["host0 kube-scheduler", "host1 kube-scheduler", "host2 kube-scheduler"]
    );
    let order = hosts
        .lab
        .on(0, "journalctl -q -o cat -u kubestead-pull | grep -o '^ *INFO reconfigure-node host.' | grep -o host.")
        .ok();
    assert_eq!(order, "host1\nhost2\nhost0", "its own node goes last");
}
