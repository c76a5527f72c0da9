//! The client for each cloud and each zone, with the credentials of this process's environment.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use kubestead_cloud::aws::{Aws, Route53};
use kubestead_cloud::hetzner::{self, Hetzner, HetznerZone};
use kubestead_cloud::{Cloud, Environment, Zone};
use kubestead_spec::cluster::{Cluster, DnsProvider, Provider, ZoneId};

static GIVEN: OnceLock<Environment> = OnceLock::new();

/// Parses `NAME=value` lines. An error gives the line's number, and never quotes its content.
pub fn credentials(text: &str) -> Result<Environment> {
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let variable = |(number, line): (u32, &str)| {
        let parts = line
            .strip_prefix("export ")
            .unwrap_or(line)
            .split_once('=')
            .map(|(name, value)| (name.trim(), value.trim()));
        let Some((name, value)) = parts.filter(|(name, _)| name.starts_with("HCLOUD_") || name.starts_with("AWS_"))
        else {
            bail!("line {number} is not like HCLOUD_TOKEN=... or AWS_ACCESS_KEY_ID=...")
        };
        let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
        Ok((name.to_owned(), unquoted.unwrap_or(value).to_owned()))
    };
    lines.map(variable).collect()
}

/// Uses these variables instead of the process's environment for cloud credentials, until the process exits.
pub fn use_credentials(given: Environment) {
    GIVEN.get_or_init(|| given);
}

fn environment() -> Environment {
    if let Some(given) = GIVEN.get() {
        return given.clone();
    }
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

/// Returns the process's one Hetzner client. Machines and DNS share it because they share one rate limit.
fn hetzner_client() -> Result<Arc<hetzner::Client>> {
    static CLIENT: OnceLock<Arc<hetzner::Client>> = OnceLock::new();
    let client = CLIENT.get().cloned().map_or_else(|| hetzner::Client::new(&environment()).map(Arc::new), Ok)?;
    Ok(CLIENT.get_or_init(|| client).clone())
}

pub(crate) fn cloud(cluster: &Cluster) -> Result<Box<dyn Cloud>> {
    Ok(match &cluster.spec.provider {
        Provider::Hetzner(settings) => Box::new(Hetzner::new(cluster, settings, hetzner_client()?)),
        Provider::Aws(_) => Box::new(Aws::new(cluster, &environment())?),
        Provider::Local(_) | Provider::Host(_) | Provider::Ssh(_) | Provider::Pull(_) => {
            bail!("the machines are not from a cloud")
        }
    })
}

pub fn zone(id: &ZoneId) -> Result<Box<dyn Zone>> {
    Ok(match id.provider {
        DnsProvider::Hetzner => Box::new(HetznerZone { client: hetzner_client()?, name: id.name.clone() }),
        DnsProvider::Route53 => Box::new(Route53::new(&id.name, &environment())?),
    })
}
