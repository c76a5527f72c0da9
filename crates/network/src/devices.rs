//! The names of the links that the agent makes.

/// The VXLAN device that carries pods' traffic between nodes that do not share a link.
pub const OVERLAY: &str = "kubestead0";
pub const WIREGUARD: &str = "kubestead-wg";

/// The host's end of the [check pod](crate::check_pod)'s link. Rules know the links of pods by the prefix `veth`.
pub const CHECK_POD: &str = "vethkubestead";
