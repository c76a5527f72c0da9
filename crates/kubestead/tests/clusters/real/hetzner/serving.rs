//! What one `apply` gives.

use kubestead_testkit::hetzner::Fault;
use kubestead_testkit::{Output, Project, eventually, run, shell, workload};
use serde_json::{Value, json};

use super::THEIRS;

pub fn public(server: &Value) -> String {
    server["public_net"]["ipv4"]["ip"].as_str().unwrap().into()
}

pub fn balancer(project: &Project) -> String {
    public(&project.cloud.all("load_balancers")[0])
}

fn fetch(address: &str, port: u16) -> Output {
    shell(&format!("curl -fsS --noproxy '*' -m 2 http://{address}:{port}/"))
}

pub fn it_comes_up_though_runs_are_killed_and_replies_lost(project: &Project) {
    // While machines boot, and between the two halves of a change of host key.
    assert_eq!(project.kill_after(&["apply", "--yes"], |call| call.path == "/volumes"), None);
    assert_eq!(project.kill_after(&["apply", "--yes"], |call| call.method == "PUT"), None);
    project.make_unreliable();
    project.cluster.apply();
    project.cloud.intercept(|_| Fault::None);
    assert!(project.names("servers").iter().eq(["cp-1", "cp-2", "cp-3", "w-1", "w-2"]));
    project.cluster.load_image();
    project.cluster.serve("w-1", "w-2");
    let server = project.server("w-1");
    let node = project.cluster.kubectl(&format!("get node {} -o json", project.cluster.node("w-1"))).json();
    assert_eq!(
        [&node["spec"]["providerID"], &node["status"]["addresses"][0]["address"]],
        [&json!(format!("hcloud://{}", server["id"])), &server["private_net"][0]["ip"]]
    );
    assert!(server["placement_group"]["servers"].as_array().unwrap().contains(&project.server("w-2")["id"]));
    assert_eq!(
        project.cluster.on("w-1", "echo precious >/mnt/volume/data; findmnt -no FSTYPE /mnt/volume").ok(),
        "xfs"
    );
    assert_eq!(
        [project.records("www", "A"), project.records(&format!("{}-api", project.cluster.name), "A")],
        [[balancer(project)], [balancer(project)]]
    );
    let texts = project.records("@", "TXT");
    assert!(
        texts.len() == 2
            && texts[0] == THEIRS
            && texts[1].matches("ip4:").count() == 5
            && texts[1].contains(&public(&server)),
        "{texts:?}"
    );
}

pub fn the_balancer_forwards_and_the_firewall_filters(project: &Project) {
    let cluster = &project.cluster;
    let front = balancer(project);
    let worker = public(&project.server("w-2"));
    cluster.run(&["kubeconfig", "--to", "user-kubeconfig"]).ok();
    let kubectl = |words: &[&str]| {
        run(
            cluster.as_user(&cluster.locked("kubectl")).env("NO_PROXY", "*").args(["--cache-dir=cache"]).args(words),
            &[],
        )
    };
    assert_eq!(
        kubectl(&["config", "view", "-o", "jsonpath={.clusters[0].cluster.server}"]).ok(),
        format!("https://{front}:6443")
    );
    eventually("the API through the balancer", || kubectl(&["get", "nodes"]).result());
    let services = [30080, 30081].map(|port| {
        let mut service = workload::service(&format!("port-{port}"), "web", "NodePort");
        service["spec"]["ports"][0]["nodePort"] = port.into();
        service
    });
    cluster.create(&services);
    for (address, port) in [(&front, 8080), (&worker, 30080)] {
        assert_eq!(eventually("a page", || fetch(address, port).result()), "served\n");
    }
    cluster.await_on("cp-1", &format!("curl -fsS -m 2 {}:30081", cluster.address("w-2")));
    fetch(&worker, 30081).fails(28, &[]);
    // No node has the balancer's address but in the API's certificate.
    cluster.on("w-1", &format!("! grep -rqF {front} /etc/kubernetes /etc/kubestead /etc/systemd")).ok();
}

pub fn the_first_host_key_is_worth_nothing_afterwards(project: &Project) {
    let cluster = &project.cluster;
    let server = project.server("w-2");
    let data = project.cloud.user_data(&cluster.node("w-2"));
    assert_eq!(data.matches("BEGIN").count(), 1, "{data}");
    let labels = server["labels"].as_object().unwrap();
    assert!(
        labels.keys().filter(|key| key.contains("host-key")).count() == 2
            && !labels.contains_key("kubestead.dev/unopened")
    );
    let login = format!(
        "ssh -F /dev/null -i {:?} -oBatchMode=yes -oUserKnownHostsFile=/dev/null -oStrictHostKeyChecking=no root@{}",
        cluster.path("ops"),
        public(&server)
    );
    assert_eq!(shell(&format!("{login} 'cd /etc/ssh; echo ssh_host_*key'")).ok(), "ssh_host_ed25519_key");

    // Whoever has read the user data poses as the machine.
    let first = kubestead_spec::yaml::parse(&data)
        .unwrap()
        .entry("ssh_keys")
        .unwrap()
        .1
        .entry("ecdsa_private")
        .unwrap()
        .1
        .text()
        .unwrap()
        .to_owned();
    let swap = |script: &str| {
        project
            .cloud
            .on(
                &cluster.node("w-2"),
                &format!("cd /etc/ssh; umask 077; {script}; systemctl reset-failed; systemctl restart ssh"),
            )
            .ok()
    };
    swap(&format!("mv ssh_host_ed25519_key own; echo '{first}' >ssh_host_ecdsa_key"));
    cluster.on("w-2", "true").fails(1, &["does not show the host key that its labels name"]);
    swap("mv own ssh_host_ed25519_key; rm ssh_host_ecdsa_key");
}

pub fn a_second_apply_only_reads(project: &Project) {
    project.cloud.clear_calls();
    assert_eq!(project.cluster.apply(), [""; 0]);
    let applying = project.cloud.calls().len();
    project.cluster.plan();
    // The benchmark counts those of a plan, since its hundred servers have no hosts.
    assert_eq!((project.writes(), project.cloud.calls().len()), (vec![], 2 * applying));
    project.cloud.clear_calls();
    project.cluster.kubectl("get nodes").ok();
    assert_eq!(project.cloud.calls().len(), 1);
}

pub fn real_ansible_reads_the_inventory(project: &Project) {
    let cluster = &project.cluster;
    let server = project.server("w-1");
    cluster.write("inventory.yaml", cluster.run(&["export", "inventory"]).ok());
    let mut ansible = cluster.as_user("ansible-inventory".as_ref());
    let read = run(
        ansible.env("ANSIBLE_HOME", cluster.path("ansible")).env("LC_ALL", "C.UTF-8").args([
            "-i",
            "inventory.yaml",
            "--list",
        ]),
        &[],
    )
    .json();
    let [control_plane_nodes, workers] = [&["cp-1", "cp-2", "cp-3"][..], &["w-1", "w-2"]]
        .map(|nodes| json!(nodes.iter().map(|node| cluster.node(node)).collect::<Vec<_>>()));
    assert_eq!(
        ["kube_control_plane", "etcd", "kube_node", "pool_w"].map(|group| &read[group]["hosts"]),
        [&control_plane_nodes, &control_plane_nodes, &workers, &workers]
    );
    assert!(read["k8s_cluster"]["children"].as_array().unwrap().contains(&json!("kube_node")));
    let own = json!({"ansible_host": public(&server), "ansible_user": "root", "ip": server["private_net"][0]["ip"]});
    assert_eq!(read["_meta"]["hostvars"][cluster.node("w-1")], own);
    let export = cluster.run(&["export", "inventory", "-o", "json"]).json();
    assert_eq!(
        [&export["nodes"][3]["id"], &export["nodes"][3]["volumeId"], &export["loadBalancer"]["address"]],
        [&json!(server["id"].to_string()), &json!(server["volumes"][0].to_string()), &json!(balancer(project))]
    );
}
