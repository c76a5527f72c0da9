//! Checks the DNS zone and the names in it.

use super::faults::Faults;
use crate::Interval;
use crate::cluster::Cluster;
use crate::types::is_dns_name;

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let Some(dns) = &cluster.spec.dns else { return };
    let Some(zone) = cluster.zone() else {
        return faults.add(
            "spec.dns",
            "it is not clear who serves this zone",
            "add `provider: hetzner` or `provider: route53`",
        );
    };
    if !is_dns_name(&zone.name) {
        return faults.add(
            "spec.dns.zone",
            format!("{:?} is not a domain", zone.name),
            "write it in lower case with no last dot, as example.com",
        );
    }
    let api = cluster.api_record().unwrap_or_default();
    let listed = dns.names.iter().enumerate().map(|(index, name)| (format!("names.{index}"), name));
    for (field, name) in
        listed.chain([("api".into(), &api)]).chain(dns.spf_name.iter().map(|name| ("spfName".into(), name)))
    {
        let full = zone.absolute(name);
        let plain = match field.as_str() {
            "api" => full.clone(),
            "spfName" => full.replace('_', "x"),
            _ => full.strip_prefix("*.").unwrap_or(&full).into(),
        };
        let (cause, cure) = match name
            .trim_end_matches('.')
            .strip_suffix(&zone.name)
            .filter(|rest| rest.is_empty() || rest.ends_with('.'))
        {
            Some(rest) => (
                format!("names are relative to the zone, so this would be {full}"),
                format!("write {:?}", rest.strip_suffix('.').unwrap_or("@")),
            ),
            None if !is_dns_name(&plain) => {
                (format!("{full:?} is not a DNS name"), "use lower-case letters, digits, hyphens and dots".into())
            }
            None if field.starts_with("names") && *name == api => {
                (format!("{name} is the API's name"), "give the API another in dns.api".into())
            }
            None => continue,
        };
        faults.add(format!("spec.dns.{field}"), cause, cure);
    }
    if dns.spf_name.is_some() && !dns.spf {
        faults.add("spec.dns.spfName", "there is no SPF record to name", "add `spf: true`");
    }
    if dns.ttl.is_some_and(|ttl| ttl < Interval::minutes(1) || ttl > Interval::hours(24 * 7)) {
        faults.add("spec.dns.ttl", "name servers take no such time", "use 1m to 7d");
    }
}
