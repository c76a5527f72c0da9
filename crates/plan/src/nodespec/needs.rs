//! What a node needs before it can run a spec: programs on its host, and an agent for its architecture.

use kubestead_spec::Diagnostic;
use kubestead_spec::lock::Arch;

/// Returns the programs and libraries that a node needs from its host.
pub(crate) fn needs(minor: u16, debian_builds: bool) -> Vec<&'static str> {
    // iptables is for the portmap plugin. On Debian it also brings /etc/protocols, without which kube-proxy cannot read
    // its own rules back from nft. kube-proxy has not needed conntrack since 1.32.
    let needs = [
        ("nft", true),
        ("iptables", true),
        ("mount", true),
        ("conntrack", minor < 32),
        ("libseccomp.so.2", debian_builds),
    ];
    needs.into_iter().filter(|(_, needed)| *needed).map(|(name, _)| name).collect()
}

pub(crate) fn no_agent(arch: Arch) -> Diagnostic {
    Diagnostic::new(
        format!("its architecture is {arch}, and this kubestead is for {}", Arch::OURS),
        format!("build this release of kubestead for {arch}, and name that file in artifacts.agents.{arch}"),
    )
}
