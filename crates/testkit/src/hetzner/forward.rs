//! Runs one service of a load balancer: checks its targets' health and forwards its connections.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::cloud::Cloud;
use super::project::{items, number, text};
use crate::machines::Machines;
use crate::run;

/// A target that is not healthy is tried this often, whatever the interval, so that tests wait less.
const RETRY: Duration = Duration::from_secs(1);

/// A running service of a load balancer. Dropping this stops its listener.
pub struct Service(Arc<Listening>);

struct Listening {
    balancer: u64,
    port: u64,
    listener: TcpListener,
    closed: AtomicBool,
}

impl Service {
    pub fn start(cloud: &Arc<Cloud>, balancer: u64, address: Ipv4Addr, port: u64) -> Self {
        let at = SocketAddr::from((address, port as u16));
        let listener =
            TcpListener::bind(at).unwrap_or_else(|error| panic!("a balancer cannot listen on {at}: {error}"));
        let listening = Arc::new(Listening { balancer, port, listener, closed: AtomicBool::new(false) });
        let [checks, connections] = [listening.clone(), listening.clone()];
        cloud.spawn(move |cloud| checks.check_health(cloud));
        cloud.spawn(move |cloud| connections.accept(cloud));
        Self(listening)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn machines(cloud: &Cloud) -> &Machines {
    &cloud.hosts.as_ref().unwrap().machines
}

fn passes(machines: &Machines, check: &Value, address: Ipv4Addr) -> bool {
    let port = number(&check["port"]);
    let timeout = number(&check["timeout"]);
    let http = &check["http"];
    if check["protocol"] == "tcp" {
        return machines.connect(address, port as u16, Duration::from_secs(timeout)).is_ok();
    }
    let url =
        format!("{}://{address}:{port}{}", if http["tls"] == true { "https" } else { "http" }, text(&http["path"]));
    let mut curl = Command::new("curl");
    curl.args(["-q", "--silent", "--insecure", "--globoff", "--noproxy", "*", "--write-out", "\n%{http_code}"]);
    curl.args(["--max-time", &timeout.to_string(), &url]);
    if !text(&http["domain"]).is_empty() {
        curl.args(["--header", &format!("Host: {}", text(&http["domain"]))]);
    }
    let output = machines.at_gateway(|| run(&mut curl, &[]));
    let (body, status) = output.stdout.rsplit_once('\n').unwrap_or_default();
    let fits = |pattern: &Value| {
        let pattern = text(pattern).replace('?', ".").replace('*', ".*");
        regex_lite::Regex::new(&format!("^{pattern}$")).is_ok_and(|pattern| pattern.is_match(status))
    };
    output.code == Some(0) && items(&http["status_codes"]).iter().any(fits) && body.contains(text(&http["response"]))
}

fn pump(mut from: TcpStream, mut to: TcpStream) {
    let _ = to.set_nodelay(true);
    let how = if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both };
    let _ = to.shutdown(how);
}

impl Listening {
    /// Closes the listener. Shutting the socket down wakes a thread that waits for a connection.
    fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }

    /// Returns the service's current settings and its servers.
    fn current(&self, cloud: &Cloud) -> Option<(Value, Vec<(u64, Ipv4Addr)>)> {
        let project = cloud.project();
        let balancer = project.find("load_balancers", &self.balancer.into())?;
        let service = items(&balancer["services"]).iter().find(|service| service["listen_port"] == self.port)?;
        Some((service.clone(), project.backends(balancer)))
    }

    fn check_health(&self, cloud: &Cloud) {
        std::thread::scope(|scope| {
            // Each server gets a thread, so that a server that does not answer delays no other health check.
            let mut watchers = BTreeMap::<_, std::thread::ScopedJoinHandle<()>>::new();
            while !self.closed.load(Ordering::Relaxed) && cloud.pause(|_| Duration::from_millis(100)) {
                watchers.retain(|_, watcher| !watcher.is_finished());
                for backend in self.current(cloud).unwrap_or_default().1 {
                    watchers.entry(backend.0).or_insert_with(|| scope.spawn(move || self.watch(cloud, backend)));
                }
            }
            self.close();
        });
    }

    fn watch(&self, cloud: &Cloud, backend: (u64, Ipv4Addr)) {
        let key = (self.balancer, self.port, backend.0);
        let mut failures = 0;
        let mut healthy = false;
        let mut due = Instant::now();
        while !self.closed.load(Ordering::Relaxed)
            && let Some((service, _)) = self.current(cloud).filter(|(_, backends)| backends.contains(&backend))
        {
            if Instant::now() >= due {
                let check = &service["health_check"];
                let started = Instant::now();
                failures = if passes(machines(cloud), check, backend.1) { 0 } else { failures + 1 };
                healthy = failures == 0 || (healthy && failures < number(&check["retries"]));
                cloud.project().health.insert(key, healthy);
                due = started + if healthy { Duration::from_secs(number(&check["interval"])) } else { RETRY };
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        cloud.project().health.remove(&key);
    }

    /// Forwards connections to the healthy servers in turn. If none is healthy, a connection is accepted and closed.
    fn accept(&self, cloud: &Arc<Cloud>) {
        let open = self.listener.incoming().take_while(|_| !self.closed.load(Ordering::Relaxed));
        for (turn, client) in open.flatten().enumerate() {
            let (service, mut backends) = self.current(cloud).unwrap_or_default();
            backends
                .retain(|(server, _)| cloud.project().health.get(&(self.balancer, self.port, *server)) == Some(&true));
            let Some(&(_, address)) = backends.get(turn % backends.len().max(1)) else { continue };
            cloud.spawn(move |cloud| {
                assert!(service["proxyprotocol"] == false, "the stand-in does not have the PROXY protocol");
                let port = number(&service["destination_port"]) as u16;
                let Ok(server) = machines(cloud).connect(address, port, Duration::from_secs(5)) else { return };
                // These threads hold none of the stand-in's state, and end with their connection.
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    std::thread::spawn(move || pump(from, to));
                }
            });
        }
    }
}
