//! Sets up hosts that are as awkward as real ones: they have two links, a small MTU, a DNS stub and a login that prints
//! text, and they reach images only through a proxy.

use std::fs;

use kubestead_testkit::{Cluster, Servers, eventually, run, workload};
use serde_json::json;

use super::{BorrowedHosts, GATE, HOSTS};

/// The packages for the registry and the proxy.
pub const GATE_PACKAGES: &[&str] = &["docker-registry", "apache2-utils", "tinyproxy"];
pub const PASSWORD: &str = r#"can'ary "$HOME" 100%"#;
pub const PROXY_PASSWORD: &str = "proxy-canary";
pub const ODD: &str = r#"it's "$HOME" 50% `id` \n"#;

/// Returns a host's address on the second link, which exists only inside the hosts.
pub fn private_address(host: usize) -> String {
    format!("198.18.7.{}", 10 + host)
}

fn make_awkward(servers: &Servers, host: usize) {
    let peers: String = HOSTS
        .map(|peer| format!("bridge fdb append 00:00:00:00:00:00 dev lan dst {}\n", servers.address(peer)))
        .concat();
    let script = format!(
        "ip link add lan address 02:00:00:00:07:0{host} mtu 1300 up type vxlan id 7 dstport 4789\n{peers}ip address add {}/24 dev lan
        umount /etc/resolv.conf; echo nameserver 127.0.0.53 >/etc/resolv.conf
        mkdir -p /run/systemd/resolve; echo nameserver {} >/run/systemd/resolve/resolv.conf",
        private_address(host),
        servers.address(GATE)
    );
    servers.lab.write(host, "/etc/awkward", script);
    let unit = "[Unit]\nBefore=ssh.service\n[Service]\nType=oneshot\nExecStart=sh -e /etc/awkward\n[Install]\nWantedBy=multi-user.target\n";
    servers.lab.write(host, "/etc/systemd/system/awkward.service", unit);
    servers.lab.write(host, "/root/.bashrc", "printf 'Welcome, with no newline'\n");
    // These files belong to the host's owner, and Kubestead must leave them all in place.
    for path in
        ["/etc/containerd/config.toml", "/var/lib/containerd/image", "/etc/kubernetes/notes", "/usr/local/bin/etcdctl"]
    {
        servers.lab.write(host, path, "theirs\n");
    }
    let script = "systemctl disable --now docker-registry tinyproxy; systemctl enable --now awkward
        iptables -N theirs; echo 'deb [trusted=yes] file:/share/apt ./' >/etc/apt/sources.list; rm -f /etc/apt/sources.list.d/*
        useradd -m ops -p '*'; cp -r /root/.ssh /home/ops; chown -R ops /home/ops; echo 'ops ALL=NOPASSWD: ALL' >/etc/sudoers.d/ops";
    servers.lab.on(host, script).ok();
}

/// Makes a root CA with an intermediate for the cluster, and another CA for the API's wildcard name and the registry.
fn make_certificates(cluster: &Cluster, gate: &str) {
    let script = r#"new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90 -subj "/CN=$name" -keyout "$name.key" -out "$name.crt" "$@" 2>&1; }
        leaf() { new "$1" -CA "$2.crt" -CAkey "$2.key" -addext basicConstraints=CA:false -addext "subjectAltName=DNS:$3"; }
        new root; new intermediate -CA root.crt -CAkey root.key; cat root.crt >>intermediate.crt
        new public; leaf wildcard public '*.example.test'; leaf registry public "registry.test,IP:$0"
        new stranger -CA root.crt -CAkey root.key -addext basicConstraints=CA:false -subj /O=system:masters/CN=stranger"#;
    run(cluster.as_user("sh".as_ref()).args(["-ec", script, gate]), &[]).ok();
}

/// Starts the registry and the proxy. Only the proxy can resolve the registry's name.
fn open_gate(servers: &Servers, cluster: &Cluster) {
    let lab = &servers.lab;
    for file in ["registry.crt", "registry.key"] {
        lab.write(GATE, &format!("/etc/docker/registry/{file}"), fs::read(cluster.path(file)).unwrap());
    }
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "/var/lib/docker-registry"}},
        "http": {"addr": ":5000", "tls": {"certificate": "/etc/docker/registry/registry.crt", "key": "/etc/docker/registry/registry.key"}},
        "auth": {"htpasswd": {"realm": "test", "path": "/etc/docker/registry/users"}},
    });
    lab.write(GATE, "/etc/docker/registry/config.yml", config.to_string());
    lab.feed(GATE, &["htpasswd", "-Bbc", "/etc/docker/registry/users", "puller", PASSWORD], &[]).ok();
    let proxy = format!(
        "User tinyproxy\nPort 8888\nPidFile \"/run/tinyproxy/tinyproxy.pid\"\nBasicAuth nodes {PROXY_PASSWORD}\n"
    );
    lab.write(GATE, "/etc/tinyproxy/tinyproxy.conf", proxy);
    let script = "echo 127.0.0.1 registry.test >>/etc/hosts; rm /etc/ssh/sshd_config.d/test.conf; systemctl restart docker-registry tinyproxy ssh";
    lab.on(GATE, script).ok();
    let from = format!("docker-archive:{}", workload::image().display());
    let to = format!("docker://{}:5000/web:1", servers.address(GATE));
    let login = format!("--dest-creds=puller:{PASSWORD}");
    eventually("the registry", || {
        run(cluster.as_user("skopeo".as_ref()).args(["copy", "--dest-tls-verify=false", &login, &from, &to]), &[])
            .result()
    });
}

/// Makes an apt repository with one package, `greeter`.
fn publish_package(servers: &Servers) {
    let script = r#"mkdir -p "$0/apt" greeter/DEBIAN; chmod 755 greeter/DEBIAN "$0"
        printf 'Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >greeter/DEBIAN/control
        dpkg-deb --build greeter "$0/apt/greeter.deb"
        cd "$0/apt"; { dpkg-deb --field greeter.deb; echo "Filename: ./greeter.deb"; echo "Size: $(stat -c %s greeter.deb)"; echo "SHA256: $(sha256sum <greeter.deb | cut -c-64)"; } >Packages"#;
    let scratch = tempfile::tempdir().unwrap();
    run(std::process::Command::new("sh").current_dir(&scratch).args(["-ec", script]).arg(servers.lab.share()), &[])
        .ok();
}

pub fn build() -> BorrowedHosts {
    let servers = Servers::up(4, GATE_PACKAGES);
    let mut cluster = servers.cluster(crate::program(), 1, 2);
    HOSTS.into_iter().for_each(|host| make_awkward(&servers, host));
    make_certificates(&cluster, &servers.address(GATE));
    open_gate(&servers, &cluster);
    publish_package(&servers);

    let key = r#"my $key's 100%"#;
    fs::copy(servers.key(), cluster.path(key)).unwrap();
    fs::write(cluster.path("password"), format!("{PASSWORD}\r\n")).unwrap();
    fs::write(cluster.path("proxy-password"), PROXY_PASSWORD).unwrap();
    cluster.edit(json!({
        "provider": {"ssh": {"keyFile": key}},
        "network": {"nodeCIDR": "198.18.7.0/24"},
        "api": {"names": ["k8s.example.test", "other.test"], "certificate": {"certFile": "wildcard.crt", "keyFile": "wildcard.key", "caFile": "public.crt"}},
        "pki": {"ca": {"certFile": "intermediate.crt", "keyFile": "intermediate.key"}},
        "controlPlane": {"apiServer": {"flags": {"audit-log-maxage": 7, "external-hostname": "other.test"}}, "controllerManager": {"flags": {"cluster-name": ODD}}},
        "registries": {
            "images.test": {"mirrors": ["https://registry.test:5000"]},
            "registry.test:5000": {"caFile": "public.crt", "username": "puller", "passwordFile": "password"},
        },
        "system": {
            "sysctls": {"net.ipv4.ip_local_port_range": "33000\t60000"},
            "packages": ["greeter"],
            "proxy": {"http": format!("http://{}:8888", servers.address(GATE)), "username": "nodes", "passwordFile": "proxy-password"},
        },
    }));
    let mut hosts = BorrowedHosts { cluster, servers, pristine: Vec::new() };
    hosts.pristine = hosts.traces();
    hosts
}
