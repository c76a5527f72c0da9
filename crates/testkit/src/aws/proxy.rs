//! Forwards each request to moto, and injects faults on the way there and back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use kubestead_cloud::aws::Element;

use super::hosts::Hosts;
use super::http::{Fields, Request, ask_moto, decode, encode};
use super::server::Server;
use super::{KEYS, OTHER_REGION, REGION};

/// This page lists the IAM actions that users are told to allow. The proxy denies any other action.
const DOCS: &str = include_str!("../../../../docs/aws.md");

#[derive(Clone, Debug)]
pub struct Call {
    pub region: String,
    pub service: String,
    pub action: String,
    pub fields: Fields,
    /// The request's path, which only Route 53 uses.
    pub path: String,
    pub body: String,
}

/// An error reply, as its HTTP status, its error code and its message.
pub type Refusal = (u16, &'static str, String);

#[derive(Default)]
pub struct Faults {
    pub pages_of_one: bool,
    /// A new resource is left out of this many listings.
    pub lag: u32,
    pub sold_out: BTreeSet<String>,
    /// This hook runs before each call, and may refuse the call.
    pub before: Option<Hook<Option<Refusal>>>,
    /// This hook runs after each call that has succeeded. If it returns false, the call's answer is lost.
    pub after: Option<Hook<bool>>,
}

pub type Hook<T> = Box<dyn FnMut(&Call) -> T + Send>;

pub struct Proxy {
    pub server: Server,
    pub faults: Faults,
    pub calls: Vec<Call>,
    pub hosts: Option<Hosts>,
    /// The request and the answer for each client token, keyed by the zone or subnet and the token.
    pub(super) tokens: BTreeMap<(String, String), (Fields, Element)>,
    /// The public keys by name, which are kept here because moto does not return them.
    pub(super) public_keys: Fields,
    /// The IDs of new resources, each with the number of listings that will still omit it.
    hidden: BTreeMap<String, u32>,
}

impl Call {
    pub fn new(service: &str, action: &str, fields: &[(&str, &str)]) -> Self {
        let version = if service == "ec2" { "2016-11-15" } else { "2015-12-01" };
        let fields = fields.iter().copied().chain([("Action", action), ("Version", version)]);
        let fields = fields.map(|(key, value)| (key.into(), value.into())).collect();
        let region = REGION.into();
        let service = service.into();
        let action = action.into();
        Self { region, service, action, fields, path: "/".into(), body: String::new() }
    }

    pub fn get(&self, field: &str) -> &str {
        self.fields.get(field).map_or("", String::as_str)
    }

    pub fn is_change(&self) -> bool {
        !self.action.starts_with("Describe") && !self.action.starts_with("List")
    }

    fn read(request: &Request, region: String, service: String) -> Self {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let fields = decode(if service == "route53" { query } else { &request.body });
        let action = match fields.get("Action") {
            Some(action) => action,
            None if path.ends_with("hostedzonesbyname") => "ListHostedZonesByName",
            None if request.method == "GET" => "ListResourceRecordSets",
            None => "ChangeResourceRecordSets",
        };
        let body = if service == "route53" { request.body.clone() } else { String::new() };
        Self { region, service, action: action.into(), path: path.into(), body, fields }
    }
}

pub fn walk(element: &mut Element, visit: &mut impl FnMut(&mut Element)) {
    visit(element);
    element.children.iter_mut().for_each(|child| walk(child, visit));
}

/// Returns the element that holds a listing's entries.
fn entries(answer: &mut Element) -> Option<&mut Element> {
    let is_list = |list: &Element| list.children.first().is_some_and(|first| matches!(&*first.name, "item" | "member"));
    answer.children.iter_mut().find(|child| is_list(child))
}

/// Cuts a listing down to the one entry that the call's pagination token names.
fn turn_page(call: &Call, answer: &mut Element) {
    let (asked, given) = if call.service == "ec2" { ("NextToken", "nextToken") } else { ("Marker", "NextMarker") };
    let content = match answer.children.iter().position(|child| child.name.ends_with("Result")) {
        Some(index) => &mut answer.children[index],
        None => answer,
    };
    content.children.retain(|child| child.name != given);
    let Some(list) = entries(content) else { return };
    let page = call.get(asked).parse().unwrap_or(0);
    let total = list.children.len();
    list.children = list.children.drain(..).skip(page).take(1).collect();
    content.children.extend((page + 1 < total).then(|| Element::leaf(given, page + 1)));
}

impl Proxy {
    pub fn new(hosts: Option<Hosts>) -> Self {
        let (faults, calls, tokens, public_keys, hidden) = Default::default();
        Self { server: Server::start(), faults, calls, hosts, tokens, public_keys, hidden }
    }

    /// Replaces the public addresses and DNS names that moto invents, because they belong to somebody on the internet.
    fn disarm(&self, answer: &mut Element) {
        walk(answer, &mut |parent| {
            let host = self.hosts.as_ref().and_then(|hosts| hosts.address(parent.get("instanceId")));
            for field in &mut parent.children {
                match (field.name.as_str(), field.text.parse::<Ipv4Addr>()) {
                    (_, Ok(address)) if !address.is_private() && field.name.to_lowercase().contains("ip") => {
                        field.text =
                            host.unwrap_or(Ipv4Addr::from(u32::from(address) & 0xff_ffff | 127 << 24)).to_string()
                    }
                    ("dnsName" | "publicDnsName" | "DNSName", _) => {
                        field.text = field.text.replace("amazonaws.com", "invalid")
                    }
                    _ => {}
                }
            }
        });
    }

    /// Sends a call to moto and returns the answer, without the proxy's extra checks and faults.
    pub(super) fn forward(&self, call: &Call) -> Result<Element, (u16, String)> {
        let port = self.server.port;
        let scope = [&*call.region, &*call.service];
        let mut fields = call.fields.clone();
        fields.retain(|key, _| key != "NextToken" && key != "Marker");
        let (status, text) = match call.service.as_str() {
            "route53" if call.body.is_empty() => {
                ask_moto(port, scope, "GET", &format!("{}?{}", call.path, encode(&fields)), "")
            }
            "route53" => {
                // Moto takes the two spellings of a wildcard for two names, and may miss a deletion in the same batch.
                let body = call.body.replace("<Name>\\052", "<Name>*").replace(">CREATE<", ">UPSERT<");
                ask_moto(port, scope, "POST", &call.path, &body)
            }
            _ => ask_moto(port, scope, "POST", "/", &encode(&fields)),
        };
        let mut answer = Element::parse(&text).ok().filter(|_| status < 300).ok_or((status, text))?;
        self.disarm(&mut answer);
        Ok(answer)
    }

    /// Answers a call as AWS would when nothing goes wrong: with the extra checks, and without injected faults.
    pub(super) fn perform(&mut self, call: &Call) -> Result<Element, (u16, String)> {
        if let Some(earlier) = self.replay(call).map_err(refusal)? {
            return Ok(earlier);
        }
        self.check(call).map_err(refusal)?;
        let mut answer = self.forward(call)?;
        if let Some(mut hosts) = self.hosts.take() {
            hosts.follow(self, call, &answer);
            self.hosts = Some(hosts);
        }
        self.complete(call, &mut answer);
        if call.action == "DescribeRegions" {
            // Moto takes a second to set up each region, so only two are listed.
            entries(&mut answer)
                .unwrap()
                .children
                .retain(|region| [REGION, OTHER_REGION].contains(&region.get("regionName")));
        }
        Ok(answer)
    }

    fn lag(&mut self, call: &Call, answer: &mut Element) {
        let kind = call.action.trim_start_matches("Create").trim_start_matches("Describe").trim_end_matches('s');
        let field = match kind {
            "RunInstance" | "Instance" => "instanceId".into(),
            "SecurityGroup" => "groupId".into(),
            _ => format!("{}{}Id", kind[..1].to_lowercase(), &kind[1..]),
        };
        if call.action.starts_with("Create") || call.action == "RunInstances" {
            self.hidden.extend(answer.search(&field).map(|id| (id.to_owned(), self.faults.lag)));
        } else if let Some(list) = entries(answer).filter(|_| !call.is_change()) {
            list.children.retain(|entry| {
                let left = entry.search(&field).and_then(|id| self.hidden.get_mut(id)).filter(|left| **left > 0);
                left.map(|left| *left -= 1).is_none()
            });
        }
    }

    fn admit(&mut self, call: &Call) -> Result<(), Refusal> {
        let listed = DOCS.lines().filter(|line| line.starts_with(&format!("| `{}` |", call.service)));
        if !listed.flat_map(|line| line.split([' ', ','])).any(|word| word == call.action) {
            return Err((403, "UnauthorizedOperation", format!("docs/aws.md does not list {}", call.action)));
        }
        self.faults.before.as_mut().and_then(|hook| hook(call)).map_or(Ok(()), Err)
    }

    /// Returns the status and the body of the answer to a request, or `None` if the answer is to be lost.
    pub fn answer(&mut self, request: &Request) -> Option<(u16, String)> {
        let Some([_, region, service]) = request.signer(KEYS[1]).filter(|[key, ..]| key == KEYS[0]) else {
            return Some(refusal((403, "SignatureDoesNotMatch", format!("The request was {:?}", request.headers))));
        };
        let mut call = Call::read(request, region, service);
        self.calls.push(call.clone());
        let is_paged = self.faults.pages_of_one && !call.is_change();
        if is_paged && call.service == "route53" {
            call.fields.insert("maxitems".into(), "1".into());
        }
        let mut answer = match self.admit(&call).map_err(refusal).and_then(|()| self.perform(&call)) {
            Ok(answer) => answer,
            Err(refused) if !call.is_change() => return Some(refused),
            Err((status, text)) => {
                let (_, code) = text.split_once("<Code>").unwrap_or(("", &text));
                eprintln!("   {} is refused: {}", call.action, code.split('<').next().unwrap());
                return Some((status, text));
            }
        };
        self.lag(&call, &mut answer);
        if is_paged
            && call.service != "route53"
            && call.action != "DescribeTags"
            && !call.action.ends_with("Attributes")
        {
            turn_page(&call, &mut answer);
        }
        let is_delivered = self.faults.after.as_mut().is_none_or(|hook| hook(&call));
        is_delivered.then(|| (200, Element::branch("", [answer]).content()))
    }
}

fn refusal((status, code, message): Refusal) -> (u16, String) {
    let error = Element::branch("Error", [Element::leaf("Code", code), Element::leaf("Message", message)]);
    (status, format!("<Response><Errors>{}</Errors></Response>", Element::branch("", [error]).content()))
}
