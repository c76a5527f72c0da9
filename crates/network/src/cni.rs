//! The last plugin in the CNI chain. It delays a new pod until the kernel has that pod's rules.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::calls::{self, Call, Claim};

/// This is long enough for a restart of the agent, and within the kubelet's own timeout. After a failure, the kubelet
/// tries again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);
const TRY_AGAIN_LATER: u32 = 11;

/// Returns the IP addresses in a CNI result.
pub(crate) fn addresses(result: &Value) -> Vec<IpAddr> {
    let entries = result["ips"].as_array().into_iter().flatten();
    entries.filter_map(|entry| entry["address"].as_str()?.split('/').next()?.parse().ok()).collect()
}

async fn admit(arguments: &str, result: &Value) -> Result<()> {
    let argument = |name: &str| {
        let value =
            arguments.split(';').find_map(|pair| pair.strip_prefix("K8S_POD_")?.strip_prefix(name)?.strip_prefix('='));
        value.map(String::from).context("this network is only for pods of Kubernetes")
    };
    let claim = Claim {
        namespace: argument("NAMESPACE")?,
        name: argument("NAME")?,
        uid: argument("UID")?,
        addresses: addresses(result),
    };
    let call = Call::Admit(claim);
    let started = Instant::now();
    loop {
        match timeout(WAIT_TIMEOUT, calls::call(&call)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(answer) => return answer.map(drop),
            Err(error) if started.elapsed() >= WAIT_TIMEOUT => {
                return Err(error.context("nothing keeps this node's network"));
            }
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Returns the result or the error that the plugin prints, given `CNI_COMMAND`, `CNI_ARGS` and its configuration.
pub async fn answer(command: &str, arguments: &str, config: &Value) -> Result<Option<Value>, Value> {
    match command {
        "VERSION" => Ok(Some(json!({"cniVersion": "1.0.0", "supportedVersions": ["0.4.0", "1.0.0"]}))),
        "ADD" => admit(arguments, &config["prevResult"]).await.map(|()| Some(config["prevResult"].clone())).map_err(
            |error| {
                let message = format!("the pod's network policies are not in place: {error:#}");
                json!({"cniVersion": config["cniVersion"], "code": TRY_AGAIN_LATER, "msg": message})
            },
        ),
        // Other commands have nothing to do. An address stays blocked, or keeps its last pod's rules, until the next
        // pod claims it.
        _ => Ok(None),
    }
}
