//! Installing with real dnf and rpm. The host is Debian with its apt hidden, since no RHEL can be had here.

use kubestead_testkit::{Servers, turn};
use serde_json::json;

#[test]
#[ignore = "long"]
fn a_missing_program_and_a_declared_package_come_from_dnf() {
    let _turn = turn();
    let servers = Servers::up(1, &["dnf", "rpm", "createrepo-c"]);
    let script = r#"rm /usr/bin/apt-get; mkdir -p /srv/repo /etc/yum.repos.d /etc/dnf/vars; cd /srv; echo 1 >/etc/dnf/vars/releasever
        package() { printf 'Name: %s\nVersion: 1\nRelease: 1\nSummary: s\nLicense: none\nAutoReqProv: no\n%%description\n%%install\n%s\n%%files\n%s\n' "$@" >spec
          rpmbuild -bb --quiet --define '_rpmdir /srv/repo' --define '__os_install_post %{nil}' --define '_build_id_links none' spec; }
        package nftables 'install -D /usr/sbin/nft %{buildroot}/usr/sbin/nft' /usr/sbin/nft; rm /usr/sbin/nft
        package greeter 'install -D /dev/null %{buildroot}/opt/greeter' /opt/greeter
        createrepo_c repo; printf '[here]\nbaseurl=file:///srv/repo\ngpgcheck=0\n' >/etc/yum.repos.d/here.repo"#;
    servers.lab.on(0, script).ok();
    let mut cluster = servers.cluster(crate::program(), 1, 0);
    cluster.edit(json!({"system": {"packages": ["greeter"]}}));
    cluster.run(&["apply", "--yes"]).fails(0, &["it lacks nft, which its package manager will install"]);
    servers.lab.on(0, "test -e /opt/greeter; nft list table inet kubestead").ok();
}
