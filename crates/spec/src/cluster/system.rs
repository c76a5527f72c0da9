//! What is declared about the nodes' operating system.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use crate::{Interval, Text};

blocks! {
    /// What the agent keeps true of every node's operating system, at each boot too.
    #[serde(default)]
    pub struct System {
        /// Kernel modules to load.
        pub modules: Vec<String>,
        /// Kernel settings, such as `fs.inotify.max_user_instances: 8192`.
        pub sysctls: BTreeMap<String, Text>,
        pub swap: Swap,
        /// Packages to install with apt or dnf, beyond those that a node needs.
        pub packages: Vec<String>,
        /// Name servers for names outside the cluster. The default is each host's real upstreams.
        pub resolvers: Vec<Ipv4Addr>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub proxy: Option<Proxy>,
        /// The limit on installing packages, and on each command of `prepare`.
        pub timeout: Interval,
    }

    #[derive(Default, Copy, Eq)]
    pub enum Swap {
        /// Leave it as it is. Pods do not use it on cgroup v2.
        #[default]
        Keep,
        /// Turn it off, without editing /etc/fstab.
        Disable,
    }

    /// The proxy for image pulls, packages and `prepare`. The cluster's own ranges and names are exempt.
    #[derive(Default)]
    #[serde(default)]
    pub struct Proxy {
        /// Its URL for plain requests.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub http: Option<String>,
        /// Its URL for TLS requests. The default is `http`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub https: Option<String>,
        /// More names, domains and ranges to reach directly.
        pub no_proxy: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub username: Option<String>,
        /// A file with the password, plain or encrypted by sops.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password_file: Option<String>,
    }
}

impl Default for System {
    fn default() -> Self {
        let (modules, sysctls, swap, packages, resolvers, proxy) = Default::default();
        Self { modules, sysctls, swap, packages, resolvers, proxy, timeout: Interval::minutes(15) }
    }
}

impl System {
    /// Returns the fields that would change more than a container's own part of the kernel.
    pub fn kernel_wide(&self) -> Vec<&'static str> {
        let fields = [
            ("modules", !self.modules.is_empty()),
            ("sysctls", self.sysctls.keys().any(|key| !key.starts_with("net.") && !key.starts_with("net/"))),
            ("swap", self.swap == Swap::Disable),
        ];
        fields.into_iter().filter(|(_, set)| *set).map(|(field, _)| field).collect()
    }
}
