//! Pod Security on a real cluster.

pub use kubestead_sim::pod_security::{cases, idle_host_deployment};

use crate::{Output, workload};

/// Asserts that the API would admit a privileged pod in this namespace, and would refuse one in `default`.
#[track_caller]
pub fn assert_only_privileged(namespace: &str, kubectl: impl Fn(&str) -> Output) {
    let run = format!("run trial --image={} --privileged --dry-run=server", workload::IMAGE);
    kubectl(&format!("{run} -n {namespace}")).ok();
    kubectl(&format!("{run} -n default")).fails(1, &["violates PodSecurity"]);
}
