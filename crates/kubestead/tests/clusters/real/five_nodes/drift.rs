//! Damage to a running node, and its repair.

use std::fs;

use kubestead_testkit::{Cluster, eventually};
use serde_json::json;

use super::traffic::await_served;
use crate::real::agent::Agent;

/// Every file that the agent keeps, one on each line.
const MANAGED: &str = "find /etc/kubestead /etc/kubernetes /etc/systemd/system/kubestead-* /usr/local/bin /var/lib/kubelet/pki \
    /var/lib/kubestead/*.json /var/lib/kubestead/*.env /var/lib/kubestead/generations -type f | sort";

#[track_caller]
fn await_repair(cluster: &Cluster, node: &str, words: &str) {
    let selector = format!("--field-selector=reason=Repaired,involvedObject.name={}", cluster.node(node));
    eventually(&format!("an Event that says {words:?}"), || {
        let events = cluster.kubectl(&format!("get events {selector} -o jsonpath={{.items[*].message}}")).result()?;
        if events.contains(words) { Ok(()) } else { Err(events) }
    });
}

fn journal(cluster: &Cluster, node: &str) -> String {
    cluster.run(&["logs", &cluster.node(node), "agent"]).ok()
}

pub fn what_is_damaged_is_put_right_and_nothing_else_restarts(cluster: &Cluster) {
    let repairs =
        |node| journal(cluster, node).lines().filter(|line| line.contains("repair:")).collect::<Vec<_>>().join("\n");
    assert_eq!(["cp-1", "w-2"].map(repairs), [""; 2], "a node that nobody has touched");
    let state = "cd /etc; for file in kubestead/kubelet.json kubestead/Corefile kubernetes/kubelet.conf kubernetes/pki/ca.crt \
        kubernetes/pki/coredns.key /var/lib/kubestead/bin/runc /var/lib/kubestead/bin/ptp /var/lib/kubestead/bin/kubelet \
        systemd/system/multi-user.target.wants/kubestead-kubelet.service; do sha256sum <$file; stat -Lc '%a %U' $file; done";
    let before = cluster.on("w-2", state).ok();
    let pids = cluster.pids();
    let damage = r#"cd /etc; rm kubestead/kubelet.json; echo '# mine' >>kubestead/Corefile; chown nobody kubernetes/kubelet.conf
        rm kubernetes/pki/ca.crt; mkdir kubernetes/pki/ca.crt; chmod 644 kubernetes/pki/coredns.key
        systemctl disable kubestead-kubelet; cd /var/lib/kubestead/bin; rm ptp "$(readlink kubelet)"
        runc=$(readlink runc); cp -p runc ../new; printf x | dd of=../new bs=1 seek=999 conv=notrunc; touch -r runc ../new; mv ../new $runc"#;
    cluster.on("w-2", damage).ok();
    eventually("the files", || {
        cluster.on("w-2", state).result().and_then(|now| if now.trim() == before { Ok(()) } else { Err(now) })
    });
    for words in ["wrote /etc/kubestead/kubelet.json", "stored the binary runc", "certificate coredns"] {
        await_repair(cluster, "w-2", words);
        assert!(repairs("w-2").contains(words));
    }
    assert_eq!(cluster.restarted_since(&pids), [""; 0]);
    assert_eq!(cluster.metric("w-2", r#"repairs_total{kind="binary"}"#), 2);
    assert!(cluster.kubectl(&format!("describe node {}", cluster.node("w-2"))).ok().contains("Repaired"));

    // The same again is counted.
    cluster.on("w-2", "rm /etc/kubestead/kubelet.json").ok();
    eventually("a count of two", || {
        let events = cluster.kubectl("get events --field-selector=reason=Repaired -o json").json();
        let twice =
            |event: &&serde_json::Value| event["count"] == 2 && event["message"] == "wrote /etc/kubestead/kubelet.json";
        events["items"].as_array().unwrap().iter().find(twice).map(drop).ok_or("none yet".into())
    });
}

pub fn a_unit_that_is_stopped_or_masked_comes_back(cluster: &Cluster) {
    let pids = cluster.pids();
    // systemctl masks no unit whose file is in the way.
    let mask = |unit| {
        format!(
            "ln -sf /dev/null /etc/systemd/system/kubestead-{unit}.service; systemctl daemon-reload; systemctl stop kubestead-{unit}"
        )
    };
    cluster.on("w-1", &format!("systemctl stop kubestead-coredns; {}", mask("kube-proxy"))).ok();
    cluster.on("w-2", &mask("agent")).ok();
    cluster.on("cp-2", " systemctl mask --runtime --now kubestead-kube-scheduler").ok();
    // Only systemd's watchdog notices this one.
    let hung = cluster.on("cp-3", "pid=$(systemctl show -P MainPID kubestead-agent); kill -STOP $pid; echo $pid").ok();

    for (node, words) in [
        ("w-1", "started coredns"),
        ("w-1", "started kube-proxy"),
        ("w-2", "started the agent"),
        ("cp-2", "started kube-scheduler"),
    ] {
        await_repair(cluster, node, words);
    }
    cluster.await_on("cp-3", &format!("[ ! -e /proc/{hung} ]"));
    cluster.await_healthy();
    assert_eq!(
        cluster.restarted_since(&pids),
        ["cp-2 kube-scheduler", "cp-3 agent", "w-1 coredns", "w-1 kube-proxy", "w-2 agent"]
    );
    assert_eq!(cluster.metric("w-1", r#"restarts_total{component="coredns"}"#), 1);
    assert_eq!(
        cluster.on("w-2", "systemctl is-enabled kubestead-agent; curl -fsS 127.0.0.1:6448/healthz").ok(),
        "enabled\nok"
    );
}

pub fn lost_routes_and_tables_come_back(cluster: &Cluster) {
    let pids = cluster.pids();
    let web = cluster.kubectl("get pod web -o jsonpath={.status.podIP}").ok();
    let routes = cluster.on("w-1", "ip route").ok();
    cluster
        .on(
            "w-1",
            &format!(
                "ip route del {web}; ip route flush dev kubestead0; nft flush chain inet kubestead-firewall input"
            ),
        )
        .ok();
    cluster.on("w-2", "ip link del kubestead0; nft flush ruleset").ok();
    await_repair(cluster, "w-1", &format!("set the route to the pod at {web}"));
    await_repair(cluster, "w-1", "loaded the nftables table");
    await_repair(cluster, "w-2", "restarted kube-proxy: its nftables table was lost");
    await_served(cluster);
    assert_eq!(cluster.on("w-1", "ip route").ok().replace(" proto static", ""), routes.replace(" proto static", ""));
    cluster.await_healthy();
    assert_eq!(cluster.restarted_since(&pids), ["w-2 kube-proxy"]);
}

/// Asking for a report starts a pass, which saves waiting for one each time.
pub fn every_managed_file_can_be_emptied(cluster: &Cluster) {
    let pids = cluster.pids();
    let mut agent = Agent::of(cluster, "cp-2");
    let files = cluster.on("cp-2", MANAGED).ok();
    assert!(files.lines().count() > 60, "{files}");
    for file in files.lines() {
        // The kubelet's get a new name.
        let name = file
            .split_once("-20")
            .filter(|_| file.contains("kubelet/pki"))
            .map_or(file.into(), |(start, _)| format!("{start}-current.pem"));
        let before = cluster.on("cp-2", &format!("sha256sum {name}; : >{name}")).ok();
        agent.report();
        assert_eq!(cluster.on("cp-2", &format!("sha256sum {name}")).ok(), before);
    }
    cluster.await_healthy();
    assert_eq!(cluster.restarted_since(&pids), ["cp-2 kube-proxy"], "it exits by itself when its file is written");
}

pub fn files_that_a_power_cut_has_emptied_are_rebuilt(cluster: &Cluster) {
    // Something must be left to start from: the agent's unit, and the copy of its records.
    let files = ["cp-2", "w-2"]
        .map(|node| (node, cluster.on(node, &format!("{MANAGED} | grep -v -e kubestead-agent -e copy.json")).ok()));
    cluster.power("stop", &["cp-2", "w-2"]);
    for (node, files) in files {
        files.lines().for_each(|file| fs::write(cluster.on_disk(node, file), "").unwrap());
    }
    cluster.power("start", &["cp-2", "w-2"]);
    cluster.await_healthy();
    await_served(cluster);
    await_repair(cluster, "w-2", "wrote /var/lib/kubestead/identity.json");
    assert_eq!(cluster.plan(), [""; 0]);
}

pub fn a_pause_leaves_the_node_to_the_operator(cluster: &mut Cluster) {
    let node = cluster.node("w-1");
    let pids = cluster.pids();
    cluster.run(&["pause", &node]).fails(2, &["--yes"]);
    cluster.run(&["pause", "--yes", &node]).ok();
    let by_hand = "echo '# mine' >>/etc/kubestead/Corefile; systemctl restart kubestead-coredns; systemctl stop kubestead-kube-proxy; \
        systemctl restart kubestead-agent";
    cluster.on("w-1", by_hand).ok();
    let status = cluster.nodes().into_iter().find(|other| other["name"] == node).unwrap();
    assert!(status["paused"] == true && status["waiting"].to_string().contains("kube-proxy is stopped"), "{status:#}");
    assert!(cluster.run(&["status"]).ok().contains("not healthy, paused"));
    cluster.run(&["apply"]).fails(0, &["is paused"]);
    let edit = json!({"pools": [{"name": "w", "count": 2, "kubelet": {"config": {"maxPods": 50}}}]});
    cluster.with_edit(edit, |cluster| cluster.run(&["apply", "--yes"]).fails(1, &["is paused", "kubestead resume"]));
    cluster.on("w-1", "grep mine /etc/kubestead/Corefile; ! systemctl is-active kubestead-kube-proxy").ok();
    assert_eq!(cluster.metric("w-1", "paused"), 1);

    let edited = cluster.pids();
    cluster.run(&["resume", "--yes", &node]).ok();
    cluster.await_healthy();
    cluster.on("w-1", "! grep mine /etc/kubestead/Corefile").ok();
    // CoreDNS had read the edit. The kubelet had no part in it.
    assert_eq!(cluster.restarted_since(&edited), ["w-1 coredns", "w-1 kube-proxy"]);
    assert_eq!(cluster.restarted_since(&pids), ["w-1 agent", "w-1 coredns", "w-1 kube-proxy"]);
}

/// The nodes' disk is this machine's, so small ones are mounted where the writes go.
pub fn a_full_disk_tears_nothing(cluster: &mut Cluster) {
    let pids = cluster.pids();
    let node = cluster.node("w-1");
    let folders = "/etc/kubestead /var/lib/kubestead/generations";
    cluster.run(&["pause", "--yes", &node]).ok();
    let fill = format!(
        "for folder in {folders}; do mkdir /run/small; mount -t tmpfs -o size=256k tmpfs /run/small; cp -a $folder/. /run/small
        mount --bind /run/small $folder; umount /run/small; rmdir /run/small; cat /dev/zero >$folder/ballast || true; done
        printf X | dd of=/etc/kubestead/kubelet.json conv=notrunc; find {folders} -type f | sort | xargs sha256sum"
    );
    let before = cluster.on("w-1", &fill).ok();
    cluster.run(&["resume", "--yes", &node]).ok();
    assert!(
        cluster.run(&["status"]).ok().contains("cannot write /etc/kubestead/kubelet.json: No space left on device")
    );
    cluster
        .on(
            "w-1",
            "[ $(curl -s -o /dev/null -w %{http_code} 127.0.0.1:6448/healthz) = 503 ]; curl -f 127.0.0.1:6448/livez",
        )
        .ok();
    let edit = json!({"pools": [{"name": "w", "count": 2, "kubelet": {"config": {"maxPods": 50}}}]});
    cluster.with_edit(edit, |cluster| cluster.run(&["apply", "--yes"]).fails(1, &["No space left on device"]));
    assert_eq!(cluster.on("w-1", &format!("find {folders} -type f | sort | xargs sha256sum")).ok(), before);
    await_served(cluster);

    cluster.on("w-1", "rm /etc/kubestead/ballast").ok();
    cluster.await_on("w-1", "head -c1 /etc/kubestead/kubelet.json | grep {");
    cluster.on("w-1", &format!("umount --lazy {folders}")).ok();
    cluster.apply();
    assert_eq!(cluster.restarted_since(&pids), [""; 0]);
}

pub fn node_objects_follow_the_file_between_runs(cluster: &mut Cluster) {
    let labels = json!({"node-role.kubernetes.io/web": ""});
    let taints = json!([{"key": "ours", "effect": "PreferNoSchedule"}]);
    let (node, role) = (cluster.node("w-1"), "node-role.kubernetes.io/web");
    cluster.with_edit(json!({"pools": [{"name": "w", "count": 2, "labels": labels, "taints": taints}]}), |cluster| {
        cluster.kubectl(&format!("taint node {node} theirs:PreferNoSchedule")).ok();
        cluster.apply();
        cluster.kubectl(&format!("label node {node} {role}-")).ok();
        cluster.kubectl(&format!("taint node {node} ours-")).ok();
        cluster.kubectl(&format!("delete node {}", cluster.node("cp-3"))).ok();
        eventually("the agents to write the Nodes", || {
            Some(cluster.plan()).filter(Vec::is_empty).ok_or("they differ".into())
        });
        assert_eq!(
            cluster.kubectl(&format!("get nodes -l {role},theirs -o jsonpath={{..taints[*].key}}")).ok(),
            "theirs ours"
        );
        cluster.await_healthy();
    });
    cluster.apply();
    assert_eq!(cluster.kubectl(&format!("get nodes -l !{role},theirs -o jsonpath={{..taints[*].key}}")).ok(), "theirs");
}

pub fn built_in_objects_are_restored_between_runs(cluster: &Cluster) {
    // Server-side apply alone cannot undo an edit of a port's number.
    let edit = json!([{"op": "replace", "path": "/spec/ports/0/port", "value": 54}]);
    cluster.kubectl(&format!("patch -n kube-system service kube-dns --type=json -p {edit}")).ok();
    cluster.kubectl("delete -n kube-system endpointslice/kube-dns-0 clusterrolebinding/kubestead:agents").ok();
    eventually("the Events of the repairs", || {
        let selector = "--field-selector=reason=Repaired";
        let events = cluster.kubectl(&format!("get events {selector} -o jsonpath={{.items[*].message}}")).result()?;
        let titles =
            ["Service kube-system/kube-dns", "EndpointSlice kube-system/kube-dns-0", "Binding kubestead:agents"];
        if titles.iter().all(|title| events.contains(title)) { Ok(()) } else { Err(events) }
    });
    assert_eq!(cluster.plan(), [""; 0]);
}
