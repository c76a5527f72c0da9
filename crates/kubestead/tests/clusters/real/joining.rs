//! Machines that are in no file join a pool, by real cloud-init. The one control-plane node is reached over SSH.

use std::fs;

use kubestead_testkit::machines::CLOUD_PACKAGES;
use kubestead_testkit::{Cluster, Output, Servers, Suite, eventually, prefetch, scenario_test, scenarios, workload};
use serde_json::{Value, json};

/// The hosts that join come after the control-plane host.
const FIRST: usize = 1;
const SECOND: usize = 2;

struct JoiningHosts {
    cluster: Cluster,
    servers: Servers,
}

fn pools(web: Value) -> Value {
    let mut pool = json!({"name": "web", "hosts": [], "allowJoin": true, "prepare": ["echo hunter2 >/root/prepared"]});
    pool.as_object_mut().unwrap().extend(web.as_object().unwrap().clone());
    json!({"pools": [pool, {"name": "other", "hosts": [], "allowJoin": true}, {"name": "closed", "hosts": []}]})
}

impl JoiningHosts {
    fn token(&self, pool: &str, lifetime: &str) -> String {
        self.cluster.run(&["token", "create", pool, "--yes", "--lifetime", lifetime]).ok()
    }

    /// Runs the agent's command by hand, with the invitation in a cloud-init document.
    fn join(&self, host: usize, document: &str, arguments: &str) -> Output {
        let document = kubestead_spec::yaml::parse(document).unwrap();
        let first = &document.entry("write_files").unwrap().1.items()[0];
        self.servers.lab.write(host, "/root/invitation", first.entry("content").unwrap().1.text().unwrap());
        self.servers.lab.on(host, &format!("/share/kubestead agent --invitation /root/invitation {arguments}"))
    }

    fn node(&self, name: &str) -> Option<Value> {
        self.cluster.nodes().into_iter().find(|node| node["name"] == name)
    }

    fn serve(&self, server: &str, client: &str) {
        self.cluster.load_image();
        self.cluster.kubectl("delete pod web client --ignore-not-found --force").ok();
        workload::serve(server, client, |arguments, input| self.cluster.kubectl_with(arguments, input));
    }

    fn wipe(&self, host: usize) {
        self.servers
            .lab
            .on(host, &format!("/share/kubestead agent wipe --yes {}", self.cluster.secrets().cluster_id))
            .ok();
    }
}

scenario_test! { #[ignore = "needs containers"] machines_join_a_pool = suite }

fn suite() -> Suite<JoiningHosts> {
    scenarios! { Suite::in_turn(set_up).prefetching(prefetch::cloud_servers) =>
        a_binary_that_no_other_node_has_is_put_right,
        a_machine_joins_by_cloud_init,
        #[long] #[needs(a_machine_joins_by_cloud_init)]
        a_machine_that_may_not_join_waits_and_says_why,
        #[needs(a_machine_joins_by_cloud_init)]
        a_machine_joins_by_hand,
        #[needs(a_machine_joins_by_hand)]
        joined_nodes_follow_their_pool_and_outlast_its_config_map,
        #[long] #[needs(a_machine_joins_by_hand)]
        a_machine_that_has_gone_leaves_with_its_node,
    }
}

fn set_up() -> JoiningHosts {
    // Only cloud-init is needed, but with the packages of a cloud's servers the root file system is built once for both.
    let servers = Servers::up(3, CLOUD_PACKAGES);
    fs::create_dir_all(servers.lab.share()).unwrap();
    fs::copy(crate::program(), servers.lab.share().join("kubestead")).unwrap();
    let mut cluster = servers.cluster(crate::program(), 1, 0);
    fs::write(cluster.path("password"), "swordfish\n").unwrap();
    cluster.edit(json!({"registries": {"registry.test": {"username": "me", "passwordFile": "password"}}}));
    cluster.edit(pools(json!({"labels": {"node-role.kubernetes.io/web": ""}})));
    cluster.apply();
    JoiningHosts { cluster, servers }
}

fn a_binary_that_no_other_node_has_is_put_right(JoiningHosts { cluster, .. }: &JoiningHosts) {
    let pids = cluster.pids();
    let sums = "cd /var/lib/kubestead/bin; sha256sum runc kube-scheduler kubestead";
    let before = cluster.on("cp-1", sums).ok();
    cluster.on("cp-1", "cd /var/lib/kubestead/bin; : >runc; rm $(readlink kube-scheduler kubestead)").ok();
    eventually("the binaries", || {
        cluster.on("cp-1", sums).result().and_then(|now| if now.trim() == before { Ok(()) } else { Err(now) })
    });
    cluster.await_healthy();
    assert_eq!(cluster.restarted_since(&pids), [""; 0]);
}

fn a_machine_joins_by_cloud_init(hosts: &JoiningHosts) {
    let JoiningHosts { cluster, servers } = hosts;
    let document = hosts.token("web", "1h");
    let published = cluster.kubectl("-n kubestead-system get configmap pool-web -o yaml").ok();
    assert!(
        ["swordfish", "hunter2", "PRIVATE KEY"]
            .iter()
            .all(|secret| !published.contains(secret) && !document.contains(secret))
    );

    // cloud-init reads its seed from the disk, and contacts no metadata address.
    let seed = "/var/lib/cloud/seed/nocloud";
    let settings = "datasource_list: [NoCloud]\nnetwork: {config: disabled}\npreserve_hostname: true\n\
        cloud_init_modules: [write_files]\ncloud_config_modules: [runcmd]\ncloud_final_modules: [scripts_user]\n";
    servers.lab.write(FIRST, "/etc/cloud/cloud.cfg.d/99-test.cfg", settings);
    servers.lab.write(FIRST, &format!("{seed}/meta-data"), "instance-id: first\n");
    servers.lab.write(FIRST, &format!("{seed}/user-data"), document + "\n");
    servers
        .lab
        .on(
            FIRST,
            &format!("cloud-init schema --config-file {seed}/user-data; rm /etc/cloud/cloud-init.disabled; sync"),
        )
        .ok();
    servers.lab.cut_power(FIRST);
    servers.restore_power(FIRST);
    servers
        .lab
        .on(FIRST, "cloud-init status --wait || [ $? = 2 ] || { cat /var/log/cloud-init-output.log; false; }")
        .ok();

    let status = cluster.await_healthy();
    let node = &status["nodes"][1];
    assert_eq!(
        json!([node["name"], node["pool"], node["joined"], node["address"]]),
        json!(["host1", "web", true, servers.address(FIRST)])
    );
    assert_eq!(cluster.kubectl("get nodes -l node-role.kubernetes.io/web -o name").ok(), "node/host1");
    let on_node = "cat /root/prepared; grep -c swordfish /etc/kubestead/containerd.toml; [ ! -e /run/kubestead-join ]; [ ! -e /var/lib/kubestead/join.json ]";
    assert_eq!(servers.lab.on(FIRST, on_node).ok(), "hunter2\n1");
    hosts.serve("host1", &cluster.node("cp-1"));
    assert!(
        cluster
            .kubectl("exec web -- busybox cat /etc/resolv.conf")
            .ok()
            .contains(&format!("nameserver {}", servers.address(FIRST)))
    );
    assert_eq!(cluster.apply(), [""; 0]);
    assert!(cluster.run(&["logs", "host1", "agent"]).ok().contains("joined the pool web"));
    cluster.run(&["exec", "host1", "--", "true"]).fails(2, &["no login"]);
}

fn a_machine_that_may_not_join_waits_and_says_why(hosts: &JoiningHosts) {
    let cluster = &hosts.cluster;
    let lab = &hosts.servers.lab;
    cluster.run(&["token", "create", "closed", "--yes"]).fails(2, &["allowJoin"]);
    cluster.run(&["token", "create", "webb", "--yes"]).fails(2, &["did you mean web?"]);
    let expired = hosts.token("web", "1s");
    let others = hosts.token("other", "1h");
    let good = hosts.token("web", "1h");

    lab.write(SECOND, "/etc/kubernetes/kubelet.conf", "theirs");
    hosts.join(SECOND, &good, "--bootstrap-config-name pool-web").fails(1, &["this host is in use", "kubelet.conf"]);
    lab.on(SECOND, "[ ! -e /var/lib/kubestead ]; rm -r /etc/kubernetes").ok();

    // Copies of the ConfigMap in another namespace: a damaged one, and one that was edited.
    let mut config = cluster.kubectl("-n kubestead-system get configmap pool-web -o json").json();
    let key = config["data"].as_object().unwrap().keys().find(|key| key.starts_with("template")).unwrap().clone();
    let template = config["data"][&key].as_str().unwrap().to_owned();
    for (name, text) in [
        ("whole", template.clone()),
        ("cut", template[..99].into()),
        ("edited", template.replace("Webhook", "AlwaysAllow")),
    ] {
        config["metadata"] = json!({"name": name});
        config["data"][&key] = text.into();
        cluster.kubectl_with(&["create", "-f", "-"], &config.to_string()).ok();
    }
    cluster.kubectl("create role copies --verb=get --resource=configmaps").ok();
    cluster.kubectl("create rolebinding copies --role=copies --group=system:bootstrappers:kubestead").ok();

    let copy = |name: &str| format!("--bootstrap-config-namespace default --bootstrap-config-name {name}");
    let web = |more: &str| format!("--bootstrap-config-name pool-web {more}");
    let control_plane_node = hosts.servers.address(0);
    let cases = [
        (&others, web(""), "another pool's"),
        (&others, copy("whole"), "the token is not for the pool web"),
        (&expired, web(""), "has expired"),
        (&good, copy("absent"), "it does not exist"),
        (&good, copy("cut"), "is damaged"),
        (&good, copy("edited"), "not signed by a key of this cluster"),
        (&good, web("--name kubernetes"), "the name kubernetes is taken"),
        (&good, web("--name host1"), "another node is named host1"),
        (&good, web("--address 10.96.0.1"), "cannot have the address"),
        (&good, web(&format!("--address {control_plane_node}")), "cannot reach the agent"),
    ];
    for (document, arguments, words) in cases {
        eventually(words, || {
            let said = hosts
                .join(SECOND, document, &format!("{arguments} --timeout 2s"))
                .fails(1, &["the agent goes on trying"])
                .stderr;
            if said.contains(words) { Ok(()) } else { Err(said) }
        });
    }
    assert_eq!(
        lab.on(SECOND, "ls /etc/systemd/system | grep kubestead; [ ! -e /etc/kubernetes ]").ok(),
        "kubestead-agent.service"
    );
    assert_eq!(cluster.nodes().len(), 2);

    hosts.join(SECOND, &good, &copy("whole")).ok();
}

/// Joins a machine with the agent's command, unless it has already joined in an earlier scenario.
fn a_machine_joins_by_hand(hosts: &JoiningHosts) {
    let cluster = &hosts.cluster;
    if hosts.node("host2").is_none() {
        hosts
            .join(SECOND, &hosts.token("other", "1h"), "--bootstrap-config-name pool-web --timeout 2s")
            .fails(1, &["the agent goes on trying"]);
        hosts.join(SECOND, &hosts.token("web", "1h"), "--bootstrap-config-name pool-web").ok();
    }
    hosts.serve("host2", "host1");
    let tokens = cluster.run(&["token", "list", "-o", "json"]).json();
    for token in tokens["tokens"].as_array().unwrap().iter().filter(|token| token["pool"] == "other") {
        cluster.run(&["token", "delete", "--yes", token["id"].as_str().unwrap()]).ok();
    }
    assert!(!cluster.run(&["token", "list"]).ok().contains("other"));
}

fn joined_nodes_follow_their_pool_and_outlast_its_config_map(hosts: &mut JoiningHosts) {
    hosts.cluster.edit(pools(json!({"labels": {"tier": "web"}, "kubelet": {"config": {"maxPods": 42}}})));
    let JoiningHosts { cluster, servers } = &*hosts;
    assert_eq!(
        cluster.apply(),
        [
            "publish-objects cluster",
            "drain-node host1",
            "reconfigure-node host1",
            "uncordon-node host1",
            "drain-node host2",
            "reconfigure-node host2",
            "uncordon-node host2"
        ]
    );
    eventually("the kubelets to report", || {
        let pods =
            cluster.kubectl("get nodes -l tier=web,!node-role.kubernetes.io/web -o jsonpath={..capacity.pods}").ok();
        if pods == "42 42" { Ok(()) } else { Err(pods) }
    });

    cluster.kubectl("-n kubestead-system delete configmap pool-web").ok();
    servers.lab.cut_power(SECOND);
    assert_eq!(hosts.node("host2").unwrap()["healthy"], false);
    servers.restore_power(SECOND);
    assert_eq!(cluster.await_healthy()["nodes"][2]["generation"], 2);
    assert_eq!(cluster.apply(), ["publish-objects cluster"]);

    // If the machine still answers, its deleted Node is simply registered again.
    cluster.kubectl("delete node host2").ok();
    eventually("the Node", || cluster.kubectl("get node host2").result());
    cluster.await_healthy();
    hosts.cluster.with_edit(json!({"pools": []}), |cluster| {
        cluster.run(&["apply", "--yes"]).fails(2, &["has joined the pool web"])
    });
}

fn a_machine_that_has_gone_leaves_with_its_node(hosts: &JoiningHosts) {
    let cluster = &hosts.cluster;
    let lab = &hosts.servers.lab;
    lab.cut_power(SECOND);
    assert_eq!(cluster.apply(), [""; 0], "`apply` neither waits for it nor removes it");
    assert!(hosts.node("host2").is_some());
    cluster.kubectl("delete node host2").ok();
    eventually("it to leave", || hosts.node("host2").map_or(Ok(()), |node| Err(node.to_string())));
    assert_eq!(cluster.status()["revoked"][0]["name"], "host2");
    eventually("its DNS endpoint and routes to go", || {
        Some(cluster.plan()).filter(Vec::is_empty).ok_or("they are there".into())
    });

    // The host may join again as a new machine of the same name.
    hosts.servers.restore_power(SECOND);
    hosts.wipe(SECOND);
    lab.on(SECOND, "[ ! -e /var/lib/kubestead ]; [ ! -e /etc/kubernetes ]").ok();
    hosts.join(SECOND, &hosts.token("other", "1h"), "--bootstrap-config-name pool-other").ok();
    assert_eq!(cluster.await_healthy()["nodes"][2]["pool"], "other");
    assert_eq!(cluster.kubectl("get pods --field-selector=spec.nodeName=host2 -o name").ok(), "", "it inherits no pod");
    hosts.serve("host2", "host1");
    assert_eq!(cluster.plan(), [""; 0]);
    cluster.run(&["destroy", "--yes"]).fails(0, &["host1", "joined by a token"]);
}
