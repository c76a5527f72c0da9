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
/// The account's only other region.
pub const OTHER_REGION: &str = "eu-north-1";
/// The only access key ID and secret key that the stand-in accepts.
pub const KEYS: [&str; 2] = ["AKIAMADEUPFORTESTS00", "made-up/canary+secret"];

pub struct Moto {
    address: SocketAddr,
    /// The mutex admits one call at a time, because moto is not thread-safe.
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
    /// Starts a stand-in whose instances are only records, with public addresses in 127.0.0.0/8.
    pub fn start() -> Self {
        Self::around(None)
    }

    /// Starts a stand-in that runs a test host for each instance. It has the same requirements as `Lab`.
    pub fn with_hosts() -> Self {
        Self::around(Some(Hosts::new()))
    }

    /// Returns the address of the load balancer's TCP listeners, because its DNS name does not resolve. This panics
    /// unless the stand-in has hosts.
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

    /// Returns the environment for an AWS client. It sets each service's endpoint too, so that no variable of whoever
    /// runs the tests can send a request elsewhere.
    pub fn environment(&self) -> Environment {
        self.variables().into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// Returns the variables of `environment` in the form that `Cluster::environment` takes.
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

    /// Returns the calls that the program has made since this method was last called.
    pub fn calls(&self) -> Vec<Call> {
        self.with(|proxy| std::mem::take(&mut proxy.calls))
    }

    /// Makes a call as somebody else in the account. The call gets no injected fault, and is not logged.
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

    /// Makes a Route 53 call as somebody else in the account. If `request` is empty, the call is a read.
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

    /// Creates a hosted zone, and returns its path.
    pub fn make_zone(&self, name: &str) -> String {
        let content = format!("<Name>{name}</Name><CallerReference>{}</CallerReference>", crate::unique("zone"));
        self.route53("/hostedzone", "CreateHostedZone", &content).get("HostedZone/Id").into()
    }

    /// Returns the IDs of all resources in the region in order, whoever has made them.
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
