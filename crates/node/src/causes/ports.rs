//! Finds who listens on a port that a component needs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::Path;

use kubestead_protocol::{Fault, FaultKind};
use kubestead_spec::node::Component;
use kubestead_spec::ports::{LISTENERS, kernel_socket};
use kubestead_spec::survey::Port;
use kubestead_sys::files;

use crate::Root;

/// The kubelet has a folder `NAMESPACE_NAME_UID` here for each pod.
const POD_LOGS: &str = "/var/log/pods";
/// The states that a listening socket has in the kernel's tables.
const TCP_LISTENING: &str = "0A";
const UDP_UNCONNECTED: &str = "07";

/// Returns the port and the inode of each socket that is in the component's way.
fn clashing_sockets(root: &Root, component: Component, node: Ipv4Addr) -> Vec<(Port, String)> {
    let mut found = Vec::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        let is_tcp = table.starts_with("tcp");
        let Ok(file) = File::open(root.at("/proc/net").join(table)) else { continue };
        // A busy host's tables are long, so they are read line by line.
        for line in BufReader::new(file).lines().map_while(Result::ok) {
            let fields: Vec<&str> = line.split_whitespace().collect();
            let [_, local, _, state, _, _, _, _, _, inode, ..] = fields[..] else { continue };
            let Some((number, address)) = kernel_socket(local) else { continue };
            let (port, listening) =
                if is_tcp { (Port::Tcp(number), TCP_LISTENING) } else { (Port::Udp(number), UDP_UNCONNECTED) };
            let mut needed = LISTENERS.iter().filter(|listener| listener.component == component);
            if state == listening && needed.any(|listener| listener.clashes_with((port, address), node)) {
                found.push((port, inode.to_owned()));
            }
        }
    }
    found
}

/// Returns the PID of a process that has the socket open. systemd comes last, since it shares sockets with services.
fn holder(root: &Root, inode: &str) -> Option<u32> {
    let socket = format!("socket:[{inode}]");
    let holds = |pid: &u32| {
        let open = fs::read_dir(root.at(format!("/proc/{pid}/fd"))).into_iter().flatten().flatten();
        open.filter_map(|entry| fs::read_link(entry.path()).ok()).any(|target| target == Path::new(&socket))
    };
    let mut pids: Vec<u32> = files::list(&root.at("/proc")).ok()?.iter().filter_map(|name| name.parse().ok()).collect();
    pids.sort_by_key(|pid| (*pid == 1, *pid));
    pids.into_iter().find(holds)
}

/// Returns the pod whose UID is in a process's cgroups. systemd's driver writes the UID with underscores.
fn pod(root: &Root, cgroups: &str) -> Option<String> {
    let cgroups = cgroups.replace('_', "-");
    files::list(&root.at(POD_LOGS)).ok()?.iter().find_map(|folder| {
        let (name, uid) = folder.rsplit_once('_')?;
        cgroups.contains(&format!("pod{uid}")).then(|| name.replacen('_', "/", 1))
    })
}

/// Returns who a process is, and how to get rid of it. Returns `None` for one of our own units.
fn describe(root: &Root, pid: u32) -> Option<(String, String)> {
    let program = root.read(&format!("/proc/{pid}/comm")).ok()?.trim().to_owned();
    let cgroups = root.read(&format!("/proc/{pid}/cgroup")).ok()?;
    if let Some(pod) = pod(root, &cgroups) {
        let cure = "give that pod another port, or take it off the host's network";
        return Some((format!("the pod {pod}"), cure.into()));
    }
    let unit = cgroups.split(['/', '\n']).find(|part| part.ends_with(".service") && !part.starts_with("user@"));
    match unit {
        Some(unit) if Component::ALL.iter().any(|component| component.unit() == unit) => None,
        Some(unit) => Some((
            format!("the process {program} of the unit {unit}"),
            format!("give it another port, or run `systemctl disable --now {unit}`"),
        )),
        None if pid == 1 => {
            Some(("a socket unit of systemd".into(), "stop the unit that `systemctl list-sockets` shows on it".into()))
        }
        None => Some((format!("the process {program} with the PID {pid}"), "end it, or give it another port".into())),
    }
}

/// Returns a fault for each of the component's ports that another program has taken. This blocks while it reads /proc.
pub(super) fn taken(root: &Root, component: Component, node: Ipv4Addr) -> Vec<Fault> {
    let fault = |(port, inode): (Port, String)| {
        let (who, cure) = describe(root, holder(root, &inode)?)?;
        let cause = format!("{who} has taken the port {port}, which {component} needs");
        Some(Fault { kind: FaultKind::PortTaken, component: Some(component), cause, cure })
    };
    let mut faults: Vec<Fault> = clashing_sockets(root, component, node).into_iter().filter_map(fault).collect();
    faults.dedup();
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_and_a_pod_are_named_but_not_our_own_unit_or_a_stub_on_loopback() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let write = |path: &str, text: &str| files::write(&root.at(path), text, files::PUBLIC).unwrap();
        let socket = |local: &str, state: &str, inode: u32| format!("0: {local} 0:0 {state} 0:0 0:0 0 0 0 {inode} 1\n");
        let tcp = [socket("00000000:280A", "0A", 11), socket("0100007F:2808", "0A", 12), socket("0:280A", "01", 13)];
        write("/proc/net/tcp", &tcp.concat());
        write("/proc/net/udp", &(socket("3500007F:0035", "07", 11) + &socket("070200C0:0035", "07", 13)));
        write("/var/log/pods/web_dns-0_12-34/0.log", "");
        for (pid, cgroup) in [
            (11, "system.slice/squatter.service"),
            (12, "system.slice/kubestead-kubelet.service"),
            (13, "kubepods.slice/kubepods-pod12_34.slice/a.scope"),
        ] {
            write(&format!("/proc/{pid}/comm"), "nc\n");
            write(&format!("/proc/{pid}/cgroup"), &format!("0::/{cgroup}\n"));
            fs::create_dir(root.at(format!("/proc/{pid}/fd"))).unwrap();
            std::os::unix::fs::symlink(format!("socket:[{pid}]"), root.at(format!("/proc/{pid}/fd/3"))).unwrap();
        }
        let causes = |component| -> Vec<String> {
            taken(&root, component, Ipv4Addr::new(192, 0, 2, 7)).into_iter().map(|fault| fault.cause).collect()
        };
        assert_eq!(
            causes(Component::Kubelet),
            ["the process nc of the unit squatter.service has taken the port 10250/tcp, which kubelet needs"]
        );
        assert_eq!(causes(Component::CoreDns), ["the pod web/dns-0 has taken the port 53/udp, which coredns needs"]);
    }
}
