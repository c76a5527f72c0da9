//! What a cluster's users may do: the level of Pod Security, and external IPs on Services.

use std::fmt;

/// This flag of the API server names the file that configures its admission plugins.
pub const ADMISSION_CONFIG_FLAG: &str = "admission-control-config-file";
/// This admission plugin denies every new external IP.
pub const DENY_EXTERNAL_IPS: &str = "DenyServiceExternalIPs";

blocks! {
    /// A level of the Pod Security Standards. Each is stricter than the one before.
    #[derive(Default, Copy, Eq, PartialOrd, Ord)]
    pub enum PodSecurity {
        /// Every pod is admitted.
        Privileged,
        /// No pod gets the host's files, namespaces or ports, or more than the usual capabilities.
        #[default]
        Baseline,
        /// Every pod must also run as another user than root, and drop its capabilities.
        Restricted,
    }
}

impl fmt::Display for PodSecurity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Privileged => "privileged",
            Self::Baseline => "baseline",
            Self::Restricted => "restricted",
        })
    }
}
