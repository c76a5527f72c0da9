//! Measures the facts of the host.

use std::fs;
use std::net::IpAddr;

use kubestead_spec::facts::Facts;
use kubestead_spec::lock::Arch;
use rustix::fs::Access;
use rustix::process::Resource;
use rustix::thread::CapabilitySet;

use crate::Root;

pub(crate) fn measure(root: &Root, mtu: Option<u32>) -> Facts {
    let memory = rustix::system::sysinfo();
    let capabilities = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    // In a container, the host controls the resource limits and the OOM score, whatever the capabilities say.
    let shared_kernel = rustix::fs::access(root.at("/proc/sys/kernel/pid_max"), Access::WRITE_OK).is_err();
    Facts {
        arch: Arch::OURS,
        cgroup_v2: root.at("/sys/fs/cgroup/cgroup.controllers").exists(),
        may_raise_limits: capabilities.contains(CapabilitySet::SYS_RESOURCE) && !shared_kernel,
        max_open_files: rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX),
        shared_kernel,
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count()),
        memory_mib: (memory.totalram * u64::from(memory.mem_unit)) >> 20,
        mtu,
        resolvers: resolvers(root),
    }
}

fn resolvers(root: &Root) -> Vec<IpAddr> {
    kubestead_sys::resolver::upstreams(|path| fs::read_to_string(root.at(path)).ok())
}
