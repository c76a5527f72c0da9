//! Hosts that the real tests cannot have, as made-up surveys.

use std::net::Ipv4Addr;

use kubestead_plan::{Action, Change, Machine, MachineState, Setting, preflight};
use kubestead_spec::survey::{Firewall, Port, Survey};

use crate::world::{World, cluster};

const ONE: &str = "provider: {ssh: {}}, controlPlane: {hosts: [{address: a}]}";

pub fn server(addresses: &[(&str, &str)]) -> Survey {
    let address = |text: &str| text.parse::<Ipv4Addr>().unwrap();
    let routes =
        addresses.iter().map(|(own, link)| (kubestead_spec::Cidr::around(address(own), 24), (*link).to_owned()));
    Survey {
        system: "Linux".into(),
        kernel: "6.12.9-amd64".into(),
        machine: std::env::consts::ARCH.into(),
        systemd: Some(257),
        glibc: Some((2, 36)),
        cgroup_controllers: ["cpu", "cpuset", "memory", "pids"].map(Into::into).into(),
        programs: ["nft", "iptables", "mount", "sha256sum", "bash"].map(Into::into).into(),
        addresses: addresses.iter().map(|(own, _)| address(own)).collect(),
        login_address: Some(address(addresses[0].0)),
        routes: routes.chain([("0.0.0.0/0".parse().unwrap(), addresses[0].1.into())]).collect(),
        ..Survey::default()
    }
}

/// Returns the planner's refusal as an error, or else the plan's notes.
fn verdict(rest: &str, change: impl FnOnce(&mut Survey)) -> Result<String, String> {
    let mut world = World::new(&format!("{ONE}, {rest}"));
    let mut survey = server(&[("192.0.2.7", "eth0")]);
    change(&mut survey);
    let machine =
        Machine { survey: Some(survey.into()), ..Machine::new(Some([192, 0, 2, 7].into()), MachineState::Blank) };
    world.observed.machines.insert("demo-cp-1".parse().unwrap(), machine);
    world.plan().map(|plan| plan.notes.join("\n")).map_err(|refusal| refusal.to_string())
}

#[test]
fn each_unfit_host_is_refused_with_its_cure() {
    assert_eq!(verdict("", |_| {}), Ok(String::new()));
    assert_eq!(
        verdict("", |host| host.listeners = [(Port::Udp(53), [127, 0, 0, 53].into())].into()),
        Ok(String::new())
    );
    type Case = (&'static str, fn(&mut Survey), &'static str);
    let cases: [Case; 13] = [
        ("", |host| host.systemd = None, "systemd is not its init system"),
        ("", |host| host.machine = "riscv64".into(), "riscv64 is not supported"),
        ("", |host| _ = host.cgroup_controllers.remove("memory"), "cgroup_enable=memory"),
        ("", |host| host.selinux_enforcing = true, "setenforce 0"),
        ("", |host| host.noexec = true, "noexec"),
        ("", |host| host.free_mib = Some(900), "900 MiB free"),
        ("", |host| host.clock_ahead = -200, "3 min behind"),
        ("", |host| drop(host.routes.pop()), "no default route"),
        ("", |host| host.forward_rules = vec!["-P FORWARD DROP".into()], "iptables drops what it forwards"),
        ("", |host| host.listeners = [(Port::Udp(53), Ipv4Addr::UNSPECIFIED)].into(), "in use: 53/udp"),
        ("", |host| _ = host.programs.remove("nft"), "it lacks nft, and has neither apt nor dnf"),
        ("artifacts: {source: packages}", |_| {}, "it has glibc 2.36"),
        ("system: {swap: disable}", |host| host.shared_kernel = true, "a kernel that is not its own"),
    ];
    for (rest, change, words) in cases {
        let verdict = verdict(rest, change);
        assert!(verdict.as_ref().is_err_and(|refusal| refusal.contains(words)), "{words}: {verdict:?}");
    }
}

#[test]
fn a_firewall_and_an_undeclared_proxy_are_named_in_the_plan() {
    let notes = verdict("", |host| (host.firewall, host.uses_proxy) = (Some(Firewall::Firewalld), true)).unwrap();
    assert!(
        [
            "for node in 192.0.2.7/32;",
            "source address=$node port port=6443 protocol=tcp",
            "--add-source=10.244.0.0/16",
            "system.proxy"
        ]
        .iter()
        .all(|words| notes.contains(words)),
        "{notes}"
    );
}

#[test]
fn the_address_is_declared_or_beyond_doubt() {
    let chosen = |rest: &str, survey: &Survey, recorded: Option<&str>| {
        let cluster = cluster(rest);
        let found =
            preflight::address(&cluster, &cluster.nodes()[0], survey, recorded.map(|address| address.parse().unwrap()));
        found.map_or_else(|why| why.cure, |address| address.to_string())
    };
    let cloud = server(&[("192.0.2.7", "eth0"), ("10.0.0.2", "eth1")]);
    assert_eq!(chosen(ONE, &cloud, None), "10.0.0.2");
    assert_eq!(chosen(ONE, &cloud, Some("192.0.2.7")), "192.0.2.7");
    assert_eq!(chosen(&format!("{ONE}, network: {{nodeCIDR: 192.0.2.0/24}}"), &cloud, Some("10.0.0.2")), "192.0.2.7");
    assert_eq!(chosen(ONE, &server(&[("192.0.2.7", "eth0"), ("172.17.0.1", "docker0")]), None), "192.0.2.7");
    let mut two = server(&[("192.168.56.3", "eth1"), ("10.0.2.15", "eth0")]);
    assert_eq!(chosen(ONE, &two, None), "192.168.56.3");
    two.login_address = None;
    assert!(chosen(ONE, &two, None).contains("set network.nodeCIDR"));
    assert_eq!(chosen("provider: {host: {}}", &two, None), "192.168.56.3");
}

#[test]
fn the_ways_to_try_grow_with_the_hosts_and_no_faster() {
    let count = |workers: u8| {
        let hosts: Vec<String> = (0..workers).map(|host| format!("{{address: w{host}}}")).collect();
        let mut world = World::new(&format!("{ONE}, pools: [{{name: w, hosts: [{}]}}]", hosts.join(", ")));
        for (number, node) in (1..).zip(world.desired.cluster.nodes()) {
            let survey = Some(server(&[("192.0.2.7", "eth0")]).into());
            world.observed.machines.insert(
                node.name,
                Machine { survey, ..Machine::new(Some([192, 0, 2, number].into()), MachineState::Blank) },
            );
        }
        preflight::paths(&world.desired.cluster, &world.observed, false).len()
    };
    assert_eq!([1, 100, 200].map(count), [6, 798, 1598]);
}

#[test]
fn a_build_that_is_not_static_needs_its_glibc_on_the_host() {
    let mut world = World::new(ONE);
    let survey = Some(server(&[("192.0.2.7", "eth0")]).into());
    let machine = Machine { survey, ..Machine::new(Some([192, 0, 2, 7].into()), MachineState::Blank) };
    world.observed.machines.insert("demo-cp-1".parse().unwrap(), machine);
    let mut needing = |minor| {
        world.desired.agents_glibc = world.desired.agents.keys().map(|arch| (*arch, (2, minor))).collect();
        world.plan().map(drop).map_err(|refusal| refusal.to_string())
    };
    assert_eq!(needing(36), Ok(()));
    assert!(needing(39).is_err_and(|refusal| refusal.contains("is not static and needs 2.39") && refusal.contains("scripts/build")));
}

/// The fingerprint is what `ssh-keygen -l` prints for this key.
#[test]
fn the_plan_shows_the_fingerprint_of_each_key_that_is_not_pinned_yet() {
    const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIMapdokPk3S+YjEhesdMchrU3sN11f/75DZ/pW3xkv5J";
    const SHOWN: &str = "ssh-ed25519 SHA256:QW170dQNShaguZdHwLQRFsMsMw6FZs8LHimuO4sVL44";
    let (mut world, node) = (World::new(ONE), crate::world::name("demo-cp-1"));
    let survey = Survey { host_keys: vec![KEY.into()], ..server(&[("192.0.2.7", "eth0")]) };
    let machine =
        Machine { survey: Some(survey.into()), ..Machine::new(Some([192, 0, 2, 7].into()), MachineState::Blank) };
    world.observed.machines.insert(node.clone(), machine);
    let shown = |world: &World| {
        world.plan().unwrap().steps().find(|step| step.action() == Action::PinHostKeys).unwrap().changes.clone()
    };
    assert_eq!(shown(&world), [Change::live(Setting::other("host key of demo-cp-1 at a"), None, Some(SHOWN.into()))]);
    world.desired.lock.host_keys.insert(node, vec![KEY.into()]);
    assert_eq!(shown(&world), []);
}
