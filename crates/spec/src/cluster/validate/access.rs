//! Checks the API's names, the lifetime of certificates, and the registries.

use std::net::IpAddr;

use super::faults::Faults;
use crate::cluster::Cluster;
use crate::types::is_dns_name;
use crate::{Endpoint, Interval};

/// Kubernetes signs no certificate for a shorter time, and clients reread their certificates only every five minutes.
const LEAST_LIFETIME: Interval = Interval::minutes(10);

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    if cluster.spec.pki.leaf_lifetime < LEAST_LIFETIME {
        let cause = "certificates would end before their holders have read them";
        faults.add("spec.pki.leafLifetime", cause, format!("use at least {LEAST_LIFETIME}"));
    }
    let api = &cluster.spec.api;
    for (index, name) in api.names.iter().enumerate() {
        if name.parse::<IpAddr>().is_err()
            && !is_dns_name(&name.strip_prefix("*.").unwrap_or(name).to_ascii_lowercase())
        {
            let cause = format!("{name:?} is not a DNS name or an address");
            faults.add(format!("spec.api.names.{index}"), cause, "write it with no scheme, port or path");
        }
    }
    if api.certificate.is_some() && api.all_names().iter().all(|name| name.parse::<IpAddr>().is_ok()) {
        let cause = "a certificate is chosen by the name that a client asks for, and there is none";
        faults.add("spec.api.certificate", cause, "add a DNS name to api.names");
    }
    for (host, registry) in &cluster.spec.registries {
        let path = format!("spec.registries.{host}");
        if !host.parse::<Endpoint>().is_ok_and(|endpoint| endpoint.to_string() == *host) {
            let cure = "write it as in an image's name, such as docker.io or registry.example.com:5000";
            faults.add(&path, format!("{host:?} is not a registry's host"), cure);
        }
        if let Some(index) = registry.mirrors.iter().position(|url| Endpoint::of_url(url).is_none()) {
            let cure = "write it as https://host; its login goes under its own host in `registries`";
            faults.add(format!("{path}.mirrors.{index}"), "this is not a plain URL", cure);
        }
        faults.login(&path, &registry.username, &registry.password_file);
    }
}
