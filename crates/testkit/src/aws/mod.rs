//! A stand-in for AWS on loopback: real moto, behind a proxy that makes it strict and injects faults.

mod hosts;
mod http;
mod proxy;
mod server;
mod strict;

use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use kubestead_cloud::Environment;
pub use kubestead_cloud::aws::Element;

use self::hosts::Hosts;
use self::http::Request;
use self::proxy::Proxy;
pub use self::proxy::{Call, Faults};
use crate::machines::lock;

pub const REGION: &str = "eu-west-1";
/// The only other one that the account has.
pub const OTHER_REGION: &str = "eu-north-1";
/// The only ones that are accepted.
pub const KEYS: [&str; 2] = ["AKIAMADEUPFORTESTS00", "made-up/canary+secret"];

pub struct Moto {
    address: SocketAddr,
    /// One call at a time, since moto is not safe among threads.
    proxy: Arc<Mutex<Option<Proxy>>>,
}

fn serve(stream: TcpStream, proxy: &Weak<Mutex<Option<Proxy>>>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let request = Request::read(&mut stream)?;
        let (status, body) = proxy.upgrade()?.lock().ok()?.as_mut()?.answer(&request)?;
        let answer =
            format!("HTTP/1.1 {status} X\r\ncontent-type: text/xml\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(answer.as_bytes()).ok()?;
    }
}

impl Moto {
    /// Its instances are only entries, with public addresses in 127.0.0.0/8.
    pub fn start() -> Self {
        Self::around(None)
    }

    /// Each of its instances is a test host. It needs what `Lab` needs.
    pub fn with_hosts() -> Self {
        Self::around(Some(Hosts::new()))
    }

    /// Where the balancer's TCP listeners are, since its name resolves nowhere. Only with hosts.
    pub fn balancer_address(&self) -> Ipv4Addr {
        self.with(|proxy| proxy.hosts.as_ref().unwrap().balancer)
    }

    fn around(hosts: Option<Hosts>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Arc::new(Mutex::new(Some(Proxy::new(hosts))));
        let address = listener.local_addr().unwrap();
        let weak = Arc::downgrade(&proxy);
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| weak.strong_count() > 0) {
                let weak = weak.clone();
                thread::spawn(move || serve(stream, &weak));
            }
        });
        Self { address, proxy }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Proxy) -> T) -> T {
        work(lock(&self.proxy).as_mut().unwrap())
    }

    /// It names each service's endpoint too, so that no variable of the tester's leads elsewhere.
    pub fn environment(&self) -> Environment {
        self.variables().into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// The same, for `Cluster::environment`.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let endpoints = [
            "AWS_ENDPOINT_URL",
            "AWS_ENDPOINT_URL_EC2",
            "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING_V2",
            "AWS_ENDPOINT_URL_ROUTE_53",
        ];
        let keys = [("AWS_ACCESS_KEY_ID", KEYS[0]), ("AWS_SECRET_ACCESS_KEY", KEYS[1]), ("AWS_SESSION_TOKEN", "")];
        let endpoints = endpoints.map(|name| (name, format!("http://{}", self.address)));
        keys.into_iter().map(|(name, value)| (name, value.into())).chain(endpoints).collect()
    }

    pub fn set_faults(&self, faults: Faults) {
        self.with(|proxy| proxy.faults = faults);
    }

    /// Those of the program since this was last asked.
    pub fn calls(&self) -> Vec<Call> {
        self.with(|proxy| std::mem::take(&mut proxy.calls))
    }

    /// A call of somebody else in the account. It meets no fault, and is not logged.
    #[track_caller]
    pub fn call(&self, call: Call) -> Element {
        self.with(|proxy| proxy.perform(&call)).unwrap()
    }

    #[track_caller]
    pub fn ec2(&self, action: &str, fields: &[(&str, &str)]) -> Element {
        self.call(Call::new("ec2", action, fields))
    }

    #[track_caller]
    pub fn elb(&self, action: &str, fields: &[(&str, &str)]) -> Element {
        self.call(Call::new("elasticloadbalancing", action, fields)).children.remove(0)
    }

    /// With no request's name, it reads.
    #[track_caller]
    pub fn route53(&self, path: &str, request: &str, content: &str) -> Element {
        let body = format!(
            "<{request}Request xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\">{content}</{request}Request>"
        );
        let path = format!("/2013-04-01{path}");
        let body = if request.is_empty() { String::new() } else { body };
        let region = "us-east-1".into();
        let fields = Default::default();
        self.call(Call { region, fields, path, body, ..Call::new("route53", request, &[]) })
    }

    /// Gives its path.
    pub fn make_zone(&self, name: &str) -> String {
        let content = format!("<Name>{name}</Name><CallerReference>{}</CallerReference>", crate::unique("zone"));
        self.route53("/hostedzone", "CreateHostedZone", &content).get("HostedZone/Id").into()
    }

    /// The ID of all that exists in the region, whoever has made it, in order.
    pub fn everything(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for (action, path, id) in [
            ("DescribeInstances", "reservationSet/item/instancesSet/item", "instanceId"),
            ("DescribeVolumes", "volumeSet/item", "volumeId"),
            ("DescribeVpcs", "vpcSet/item", "vpcId"),
            ("DescribeSubnets", "subnetSet/item", "subnetId"),
            ("DescribeInternetGateways", "internetGatewaySet/item", "internetGatewayId"),
            ("DescribeRouteTables", "routeTableSet/item", "routeTableId"),
            ("DescribeSecurityGroups", "securityGroupInfo/item", "groupId"),
        ] {
            let answer = self.ec2(action, &[]);
            let alive = answer.all(path).into_iter().filter(|thing| thing.get("instanceState/name") != "terminated");
            ids.extend(alive.map(|thing| thing.get(id).to_owned()));
        }
        for kind in ["LoadBalancer", "TargetGroup"] {
            let answer = self.elb(&format!("Describe{kind}s"), &[]);
            ids.extend(
                answer
                    .texts(&format!("{kind}s/member/{kind}Arn"))
                    .iter()
                    .map(|arn| arn.rsplit(':').next().unwrap().into()),
            );
        }
        ids.sort();
        ids
    }
}

impl Drop for Moto {
    fn drop(&mut self) {
        drop(lock(&self.proxy).take());
        drop(std::mem::take(&mut self.proxy));
        // This wakes the listener, which then ends.
        _ = TcpStream::connect(self.address);
    }
}
