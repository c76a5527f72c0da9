//! Reads and edits a public hosted zone in Route 53.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use kubestead_spec::BadInput;
use kubestead_spec::cloud_state::{Record, RecordValue};
use reqwest::Method;
use tokio::sync::OnceCell;

use super::client::{Request, Service, domain};
use super::credentials::variable;
use super::fault::{self, Lost};
use super::query::encode;
use super::records::{self, plain};
use super::wait::{TO_SHOW, Wait};
use super::xml::Element;
use crate::{Environment, Zone};

const VERSION: &str = "2013-04-01";

pub struct Route53 {
    service: Service,
    zone: String,
    id: OnceCell<String>,
}

impl Route53 {
    /// Makes a client for one zone. China and GovCloud each have their own Route 53, which `AWS_REGION` selects.
    pub fn new(zone: &str, environment: &Environment) -> Result<Self> {
        let near =
            variable(environment, "AWS_REGION").or(variable(environment, "AWS_DEFAULT_REGION")).unwrap_or_default();
        let (host, region) = match near {
            _ if near.starts_with("cn-") => ("route53", "cn-northwest-1"),
            _ if near.starts_with("us-gov-") => ("route53.us-gov", "us-gov-west-1"),
            _ => ("route53", "us-east-1"),
        };
        let service = Service::new("route53", "ROUTE_53", &format!("{host}.{}", domain(region)), region, environment)?;
        Ok(Self { service, zone: plain(zone), id: OnceCell::new() })
    }

    async fn get(&self, action: &'static str, path: &str, fields: &[(&str, String)]) -> Result<Element> {
        let query =
            encode(fields.iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (*key, value.as_str())));
        let path = format!("{VERSION}/{path}?{query}");
        self.service
            .send(Request {
                action,
                method: Method::GET,
                path: path.trim_end_matches('?'),
                body: "",
                is_repeatable: true,
            })
            .await
    }

    async fn find(&self) -> Result<String> {
        let name = &self.zone;
        let mut ids = Vec::new();
        let mut next = String::new();
        loop {
            let fields = [("dnsname", format!("{name}.")), ("hostedzoneid", next.clone())];
            let page = self.get("ListHostedZonesByName", "hostedzonesbyname", &fields).await?;
            for zone in page.all("HostedZones/HostedZone") {
                if plain(zone.get("Name")) == *name && zone.get("Config/PrivateZone") != "true" {
                    ids.push(zone.get("Id").trim_start_matches("/hostedzone/").to_owned());
                }
            }
            // The listing continues with the zones whose names sort after this one, and those are not needed.
            if page.get("IsTruncated") != "true" || plain(page.get("NextDNSName")) != *name {
                break;
            }
            ensure!(next != page.get("NextHostedZoneId"), "Route 53 gives the same page of zones again and again");
            next = page.get("NextHostedZoneId").into();
        }
        match &ids[..] {
            [id] => Ok(id.clone()),
            [] => bail!(BadInput::new(
                format!("Route 53 has no public zone {name}"),
                "make it there, or correct dns.zone"
            )),
            _ => bail!(BadInput::new(
                format!("Route 53 has several public zones {name}: {}", ids.join(", ")),
                "delete those that the domain is not delegated to",
            )),
        }
    }

    async fn path(&self) -> Result<String> {
        Ok(format!("hostedzone/{}/rrset", self.id.get_or_try_init(|| self.find()).await?))
    }

    /// Returns all record sets, each with its name relative to the zone.
    async fn sets(&self) -> Result<Vec<(String, Element)>> {
        let path = self.path().await?;
        let mut sets = Vec::new();
        let mut next = Vec::new();
        loop {
            let page = self.get("ListResourceRecordSets", &path, &next).await?;
            for set in page.all("ResourceRecordSets/ResourceRecordSet") {
                let name = plain(set.get("Name"));
                sets.push((name.strip_suffix(&format!(".{}", self.zone)).unwrap_or("@").to_owned(), set.clone()));
            }
            if page.get("IsTruncated") != "true" {
                return Ok(sets);
            }
            let fields =
                [("name", "NextRecordName"), ("type", "NextRecordType"), ("identifier", "NextRecordIdentifier")];
            let last =
                std::mem::replace(&mut next, fields.map(|(key, field)| (key, page.get(field).to_owned())).into());
            ensure!(last != next, "Route 53 gives the same page of records again and again");
        }
    }

    async fn change(&self, changes: Vec<Element>) -> Result<()> {
        let action = "ChangeResourceRecordSets";
        let path = format!("{VERSION}/{}/", self.path().await?);
        let batch =
            Element::branch("", [Element::branch("ChangeBatch", [Element::branch("Changes", changes)])]).content();
        let body = format!(
            "<{action}Request xmlns=\"https://route53.amazonaws.com/doc/{VERSION}/\">{batch}</{action}Request>"
        );
        self.service
            .send(Request { action, method: Method::POST, path: &path, body: &body, is_repeatable: false })
            .await
            .map(drop)
    }
}

fn at<'a>(name: &str, records: &'a BTreeSet<Record>) -> Vec<&'a RecordValue> {
    records.iter().filter(|record| record.name == name).map(|record| &record.value).collect()
}

#[async_trait]
impl Zone for Route53 {
    async fn records(&self) -> Result<BTreeSet<Record>> {
        let mut found = BTreeSet::new();
        for (name, set) in self.sets().await? {
            found.extend(records::values(&set).into_iter().map(|value| Record { name: name.clone(), value }));
        }
        Ok(found)
    }

    /// Sends one batch for each name, so that a name is never empty while its record type changes, and no batch is too
    /// large.
    async fn edit(&self, remove: &BTreeSet<Record>, add: &BTreeSet<Record>, ttl: u32) -> Result<()> {
        let mut sets = self.sets().await?;
        for name in remove.union(add).map(|record| record.name.as_str()).collect::<BTreeSet<_>>() {
            let full = if name == "@" { self.zone.clone() } else { format!("{name}.{}", self.zone) };
            let wait = Wait::start();
            let mut refused = None;
            loop {
                let here: Vec<&Element> = sets.iter().filter(|(own, _)| own == name).map(|(_, set)| set).collect();
                let changes = records::changes(&full, &here, &at(name, remove), &at(name, add), ttl)?;
                if changes.is_empty() {
                    break;
                }
                // If the changes are the same after the sets were read again, the refusal was not caused by another
                // writer.
                if let Some((_, error)) = refused.take_if(|(before, _)| *before == changes) {
                    return Err(error);
                }
                let Err(error) = self.change(changes.clone()).await else { break };
                if fault::code(&error) != "InvalidChangeBatch" && !error.is::<Lost>() {
                    return Err(error);
                }
                wait.pause(TO_SHOW * 2, format!("{full} to change: {error}")).await?;
                refused = (!error.is::<Lost>()).then_some((changes, error));
                sets = self.sets().await?;
            }
        }
        Ok(())
    }
}
