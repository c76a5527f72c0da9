//! Reads the host's routes and links.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use kubestead_spec::Cidr;
use kubestead_sys::process;
use serde_json::Value;

pub(super) async fn ip_json(arguments: &[&str]) -> Result<Vec<Value>> {
    let printed = process::run("ip", [&["-json"], arguments].concat()).await?;
    serde_json::from_str(&printed).context("cannot read what `ip` printed")
}

/// Returns every range that the host routes, in any table, with its link. Catch-all routes are left out.
pub(super) async fn routed() -> Result<Vec<(Cidr, String)>> {
    let range = |route: &Value| {
        let destination = route["dst"].as_str()?;
        let range =
            destination.parse().ok().or_else(|| Some(Cidr::around(destination.parse::<Ipv4Addr>().ok()?, 32)))?;
        (range.length() >= 8).then(|| (range, route["dev"].as_str().unwrap_or_default().to_owned()))
    };
    Ok(ip_json(&["-4", "route", "show", "table", "all"]).await?.iter().filter_map(range).collect())
}

/// Returns the links that the default routes use.
pub(super) async fn uplinks() -> Result<Vec<String>> {
    let routes = ip_json(&["-4", "route", "show", "table", "all"]).await?;
    let catch_all =
        routes.iter().filter(|route| route["dst"].as_str().is_some_and(|to| to == "default" || to.ends_with("/1")));
    Ok(catch_all.filter_map(|route| Some(route["dev"].as_str()?.to_owned())).collect())
}
