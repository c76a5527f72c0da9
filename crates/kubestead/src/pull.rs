//! The command `kubestead agent pull`, which runs pull mode on a host.

use anyhow::Result;
use kubestead_unattended::pull::{Holds, Options};

use crate::arguments::{Global, Pull};

pub fn run(global: &Global, pull: Pull) -> Result<()> {
    let Pull { secrets, token, kubeconfig_group, servers, name, address, own_units, .. } = pull;
    let holds = secrets.map(Holds::Secrets).or(token.map(Holds::Token)).unwrap_or(Holds::OwnSecrets);
    let file = std::path::absolute(&global.file)?;
    let wait_timeout = global.timeout.duration();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    runtime.block_on(kubestead_unattended::pull::run(Options {
        file,
        holds,
        own_units,
        kubeconfig_group,
        name,
        address,
        servers,
        wait_timeout,
    }))
}
