//! Other networks and another runtime. The plugins' images cannot be had, so a stand-in chart takes flannel's values and
//! installs a plain bridge. The runtime is a real containerd that the test starts apart.

use std::fs;

use kubestead_testkit::{Cluster, Programs, Servers, Stranger, Suite, eventually, scenario_test, scenarios, workload};
use serde_json::json;

use super::tenants::strangers::{BEHIND, BEHIND_HOST, REMOVE_BEHIND};

const SOCKET: &str = "/run/containerd/containerd.sock";
const CTR: &str = "/share/ctr --namespace";

/// Writes the stand-in chart. Like a real plugin, it writes its CNI configuration onto each host from a pod.
fn write_stand_in(cluster: &Cluster) {
    let ipam = json!({"type": "host-local", "subnet": "{{ .Values.podCidr }}", "dataDir": "/run/stand-in"});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "mtu": "MTU", "ipam": ipam});
    let config = json!({"cniVersion": "1.0.0", "name": "stand-in", "plugins": [bridge]})
        .to_string()
        .replace(r#""MTU""#, "{{ sub .Values.flannel.mtu 50 }}");
    let mut pod = workload::pod(
        "stand-in",
        None,
        &format!("echo '{config}' >/net/.new; busybox mv /net/.new /net/10-stand-in.conflist; exec busybox sleep 1d"),
    );
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "net", "mountPath": "/net"}]);
    pod["spec"]["volumes"] =
        json!([{"name": "net", "hostPath": {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}}]);
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let spec = json!({"selector": {"matchLabels": {"app": "stand-in"}}, "template": {"metadata": {"labels": {"app": "stand-in"}}, "spec": pod["spec"]}});
    cluster.write("stand-in/Chart.yaml", "apiVersion: v2\nname: stand-in\nversion: 1.0.0\n");
    cluster.write(
        "stand-in/templates/pods.yaml",
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "stand-in"}, "spec": spec})
            .to_string(),
    );
}

/// Starts a containerd that uses the busybox image for its sandboxes too, and that runs a container of the host's
/// owner.
fn start_runtime(servers: &Servers) {
    let programs = Programs::of("1.34.3");
    for binary in ["containerd", "containerd-shim-runc-v2", "ctr", "runc"] {
        fs::copy(programs.path(binary), servers.lab.share().join(binary)).unwrap();
    }
    let busybox = fs::read(workload::image().with_file_name("bin/busybox")).unwrap();
    let sandbox = kubestead_sys::image::archive(
        "localhost/their-sandbox:1",
        &[("busybox", &busybox)],
        &json!({"Entrypoint": ["/busybox", "sleep", "1d"]}),
    );
    servers.lab.write(0, "/root/sandbox.tar", sandbox.unwrap());
    servers.lab.write(0, "/root/busybox.tar", fs::read(workload::image()).unwrap());
    let config = "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'localhost/their-sandbox:1'\nrestrict_oom_score_adj = true\n\
        disable_apparmor = true\ncni = {bin_dir = '/opt/cni/bin', conf_dir = '/etc/cni/net.d'}\n";
    servers.lab.write(0, "/etc/containerd/config.toml", config);
    let script = format!(
        "systemd-run --unit=containerd --service-type=notify -p KillMode=process -p Delegate=yes -E PATH=/share:/usr/sbin:/usr/bin /share/containerd
        for image in sandbox busybox; do {CTR} k8s.io images import --local /root/$image.tar; done
        {CTR} theirs images import --local /root/sandbox.tar; {CTR} theirs run --detach --null-io localhost/their-sandbox:1 precious"
    );
    servers.lab.on(0, &script).ok();
}

/// Routes the pod network and the node's second network through the node, and returns what the outside host then
/// reaches.
fn open_to(stranger: &Stranger, cluster: &Cluster, expected: &[&str]) -> Vec<String> {
    let node = cluster.address("cp-1");
    let pod = cluster.kubectl("get pod web -o jsonpath={.status.podIP}").ok();
    stranger.on(&format!("ip route replace {pod} via {node}; ip route replace 198.19.0.0/24 via {node}")).ok();
    let ports = [("api", 6443), ("dns", 53), ("etcd", 2379), ("kubelet", 10250), ("ssh", 22)];
    let places = ports.map(|(name, port)| (name, format!("{node}:{port}")));
    let places = places.into_iter().chain([("pod", format!("{pod}:80")), ("behind", BEHIND_HOST.into())]);
    let targets: Vec<_> = places.map(|(name, place)| (name.into(), place.parse().unwrap())).collect();
    cluster.on("cp-1", BEHIND).ok();
    let reached = stranger.reaches(&targets, expected);
    cluster.on("cp-1", REMOVE_BEHIND).ok();
    reached
}

/// A host with its own containerd, and the cluster on it. The cluster is dropped first, while its host still exists.
struct ExternalRuntimeHost {
    cluster: Cluster,
    servers: Servers,
}

scenario_test! { #[ignore = "needs containers"] a_cluster_takes_another_network = own_plugin_suite }

fn own_plugin_suite() -> Suite<Cluster> {
    let set_up = || crate::cluster(json!({"network": {"plugin": "none", "kubeProxy": "iptables"}}));
    scenarios! { Suite::in_turn(set_up) =>
        #[set_up] the_users_own_plugin_is_waited_for_by_nothing,
        kube_proxy_changes_its_mode_and_goes,
    }
}

scenario_test! { #[ignore = "needs containers"] a_cluster_takes_another_runtime = external_runtime_suite }

fn external_runtime_suite() -> Suite<ExternalRuntimeHost> {
    scenarios! { Suite::in_turn(host_with_a_runtime) =>
        #[set_up] a_plugins_chart_and_a_dns_deployment_serve_on_an_external_runtime,
        what_the_pods_depend_on_cannot_change,
        destroy_leaves_the_runtime_and_its_owners_containers,
        #[needs(destroy_leaves_the_runtime_and_its_owners_containers)]
        the_built_in_network_serves_on_it_too,
        #[needs(the_built_in_network_serves_on_it_too)]
        destroy_leaves_no_trace_of_the_built_in_network,
    }
}

fn host_with_a_runtime() -> ExternalRuntimeHost {
    let servers = Servers::up(1, &[]);
    start_runtime(&servers);
    ExternalRuntimeHost { cluster: servers.cluster(crate::program(), 1, 0), servers }
}

fn the_users_own_plugin_is_waited_for_by_nothing(cluster: &mut Cluster) {
    cluster.run(&["apply", "--yes"]).fails(0, &["no network plugin runs on 1 of the nodes"]);
    assert!(cluster.kubectl("get nodes").ok().contains("NotReady"));
    cluster.load_image();
    write_stand_in(cluster);
    let values = json!({"podCidr": "10.244.0.0/24", "flannel": {"mtu": 1500}});
    cluster.edit(json!({"addons": [{"name": "mine", "wait": true, "privileged": true, "helm": {"chart": "stand-in", "values": values}}]}));
    cluster.apply();
    cluster.serve("cp-1", "cp-1");
    cluster.on("cp-1", "iptables -t nat -S KUBE-SERVICES | grep -q default/web; ! nft list table ip kube-proxy; ! ip link show kubestead0").ok();
    assert_eq!(open_to(&cluster.stranger(), cluster, &["api"]), ["api"]);
}

fn kube_proxy_changes_its_mode_and_goes(cluster: &mut Cluster) {
    cluster.on("cp-1", "iptables -N theirs").ok();
    cluster.edit(json!({"network": {"kubeProxy": "off"}}));
    cluster.apply();
    assert!(!cluster.pids().contains_key(&("cp-1".into(), "kube-proxy".into())));
    cluster
        .on(
            "cp-1",
            "iptables -S theirs; [ -z \"$(iptables-save | grep -e KUBE-SERVICES -e KUBE-SVC; pgrep kube-proxy)\" ]",
        )
        .ok();
    cluster.edit(json!({"network": {"kubeProxy": null}}));
    cluster.apply();
    assert_eq!(
        eventually("the Service", || cluster.in_pod("web", "busybox timeout 3 busybox wget -qO- web").result()),
        "served\n"
    );
    cluster.on("cp-1", "nft list table ip kube-proxy").ok();
}

fn a_plugins_chart_and_a_dns_deployment_serve_on_an_external_runtime(
    ExternalRuntimeHost { cluster, servers }: &mut ExternalRuntimeHost,
) {
    cluster.run(&["plan"]).fails(1, &["containerd"]);
    write_stand_in(cluster);
    let network = json!({"podCIDR": "10.77.0.0/24", "plugin": "flannel", "helm": {"chart": "stand-in"}, "dns": {"runAs": "deployment"}, "kubeProxy": "iptables"});
    cluster.edit(json!({"runtime": "external", "runtimeSocket": SOCKET, "network": network}));
    // The runtime has the driver cgroupfs, whichever the host would suggest.
    cluster.edit(json!({"kubelet": {"config": {"cgroupDriver": "cgroupfs"}}}));
    assert!(cluster.apply().contains(&"apply-addon flannel".into()));
    cluster.serve("cp-1", "cp-1");
    assert_eq!(
        cluster
            .in_pod(
                "web",
                "busybox cat /sys/class/net/eth0/mtu; busybox awk '/^nameserver/ {print $2}' /etc/resolv.conf"
            )
            .ok(),
        "1450\n10.96.0.10"
    );
    assert!(cluster.kubectl("get pod web -o jsonpath={.status.podIP}").ok().starts_with("10.77.0."));
    assert_eq!(cluster.helm("list -n kube-flannel --short").ok(), "flannel");
    cluster.kubectl("rollout status -n kube-system deployment/coredns --timeout=240s").ok();
    let components: Vec<String> = cluster.pids().into_keys().map(|(_, component)| component).collect();
    assert!(!components.iter().any(|name| name == "containerd" || name == "coredns"), "{components:?}");
    assert_eq!(cluster.plan(), [""; 0]);
    cluster.run(&["image", "load", "--yes", kubestead_testkit::policy::probe_image().to_str().unwrap()]).ok();
    assert!(servers.lab.on(0, &format!("{CTR} k8s.io images list --quiet")).ok().contains("probe"));
    assert_eq!(open_to(&servers.lab.stranger(), cluster, &["api", "ssh"]), ["api", "ssh"]);
}

fn what_the_pods_depend_on_cannot_change(ExternalRuntimeHost { cluster, .. }: &mut ExternalRuntimeHost) {
    let edit = json!({"network": {"plugin": "calico"}});
    cluster.with_edit(edit, |cluster| {
        cluster.run(&["apply", "--yes"]).fails(2, &["network.plugin is immutable: the cluster has flannel"])
    });
}

fn destroy_leaves_the_runtime_and_its_owners_containers(
    ExternalRuntimeHost { cluster, servers }: &mut ExternalRuntimeHost,
) {
    cluster.run(&["destroy", "--yes"]).ok();
    assert!(servers.lab.on(0, &format!("{CTR} theirs tasks list")).ok().contains("RUNNING"));
    servers.lab.on(0, "systemctl is-active containerd; test -d /etc/cni/net.d").ok();
    let traces = "ls /opt/cni/bin /run/netns /var/lib/kubestead 2>/dev/null | grep -v : || true; pgrep -a 'coredns|kube' || true; iptables-save | grep KUBE || true";
    assert_eq!(servers.lab.on(0, traces).ok(), "");
    assert!(!servers.lab.on(0, "nft list tables").ok().contains("kubestead"));
}

/// The host is a router in this scenario, and the API admits only one other address.
fn the_built_in_network_serves_on_it_too(ExternalRuntimeHost { cluster, servers }: &mut ExternalRuntimeHost) {
    assert_eq!(servers.lab.on(0, "cat /proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv4/ip_forward").ok(), "0");
    cluster.edit(json!({"network": null, "firewall": {"api": ["192.0.2.1/32"]}}));
    cluster.apply();
    cluster.serve("cp-1", "cp-1");
    let address = cluster.kubectl("get pod web -o jsonpath={.status.podIP}").ok();
    assert!(cluster.on("cp-1", "nft list table inet kubestead").ok().contains(&format!("{address} : accept")));
    assert_eq!(open_to(&servers.lab.stranger(), cluster, &["ssh", "behind"]), ["ssh", "behind"]);
}

fn destroy_leaves_no_trace_of_the_built_in_network(runtime_host: &mut ExternalRuntimeHost) {
    destroy_leaves_the_runtime_and_its_owners_containers(runtime_host);
}
