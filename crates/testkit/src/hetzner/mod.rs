//! A strict stand-in for the Hetzner Cloud API, on loopback.
//!
//! The stand-in keeps one project. It validates each request and each reply against the OpenAPI description, and a
//! violation fails the test when the stand-in is dropped. Where the real API's answer is unknown, it gives the harsher
//! one.

mod actions;
mod balancers;
mod catalog;
mod cloud;
mod firewalls;
mod forward;
mod hosts;
mod http;
mod keys;
mod labels;
mod networks;
mod openapi;
mod project;
mod routes;
mod servers;
mod volumes;
mod zones;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use self::cloud::{Caller, Cloud};
use self::hosts::Hosts;
use self::project::{items, text};
use self::routes::Request;
use crate::machines::{Machines, lock};
use crate::{Output, eventually};

/// A request that the client has sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub method: String,
    /// The path after `/v1` as it was sent, such as `/servers?page=2`.
    pub path: String,
    /// The request's body, or null if it has none.
    pub body: Value,
    /// The status of the reply, even if the reply was lost. It is 0 while an interceptor examines the call.
    pub status: u16,
}

pub enum Fault {
    None,
    /// The stand-in performs the request, and closes the connection without a reply.
    LoseReply,
    /// The stand-in refuses the request with this status and error code. An empty code gives a reply that is not JSON.
    Refuse(u16, &'static str),
    /// The stand-in performs the request, runs the closure, and closes the connection without a reply.
    Then(Box<dyn FnOnce() + Send>),
}

pub struct Hetzner {
    cloud: Arc<Cloud>,
    address: SocketAddr,
}

impl Hetzner {
    /// Starts a stand-in whose servers have no hosts. Their public addresses are on loopback.
    pub fn start() -> Self {
        Self::serve(None)
    }

    /// Starts a stand-in in which each server is a test host, and load balancers, firewalls and volumes really work.
    pub fn with_hosts() -> Self {
        Self::serve(Some(Hosts::up()))
    }

    fn serve(hosts: Option<Hosts>) -> Self {
        let cloud = Arc::new(Cloud::new(hosts));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        cloud.spawn(move |cloud| http::listen(cloud, &listener));
        Self { cloud, address }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    pub fn token(&self) -> String {
        self.cloud.token.clone()
    }

    /// Sends a request as somebody else in the project, with no logging, injected fault or rate limit. It waits for a
    /// locked resource. The reply is as the API gives it, but its actions have finished by the time it is returned.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let request = Request::new(method, path, body);
        let strayed = openapi::check_request(&request);
        assert!(strayed.is_empty(), "{method} {path}: {strayed:#?}");
        let (status, reply) = eventually(path, || match self.cloud.answer(&request, Caller::Other) {
            (_, reply) if matches!(text(&reply["error"]["code"]), "locked" | "conflict") => Err(reply.to_string()),
            answer => Ok(answer),
        });
        assert!(status < 300, "{method} {path}: {status} {reply}");
        reply
    }

    /// Returns the items on all pages of a collection, such as `servers` or `zones/example.com/rrsets`.
    #[track_caller]
    pub fn all(&self, collection: &str) -> Vec<Value> {
        let (path, query) = collection.split_once('?').unwrap_or((collection, ""));
        let mut found = Vec::new();
        let mut page = Value::from(1);
        while !page.is_null() {
            let reply = self.call("GET", &format!("{path}?page={page}&per_page=50&{query}"), Value::Null);
            found.extend_from_slice(items(&reply[path.rsplit('/').next().unwrap()]));
            page = reply["meta"]["pagination"]["next_page"].clone();
        }
        found
    }

    /// Returns all resources by collection, for comparisons. Derived values, such as the health of targets, are left
    /// out.
    pub fn snapshot(&self) -> Value {
        self.cloud.project().snapshot()
    }

    pub fn calls(&self) -> Vec<Call> {
        lock(&self.cloud.calls).clone()
    }

    pub fn clear_calls(&self) {
        lock(&self.cloud.calls).clear();
    }

    pub fn set_page_size(&self, entries: usize) {
        lock(&self.cloud.settings).page_size = entries.max(1);
    }

    /// Makes a server type unavailable in every location. The list of server types shows that only if `announced` is
    /// true.
    pub fn sell_out(&self, server_type: &str, announced: bool) {
        self.cloud.project().set_stock(server_type, false, !announced);
    }

    pub fn restock(&self, server_type: &str) {
        self.cloud.project().set_stock(server_type, true, true);
    }

    pub fn set_rate_budget(&self, remaining: u32) {
        lock(&self.cloud.budget).set(remaining);
    }

    /// Sets how long the rate limit takes to allow one more request. The default is one second, as in the real API.
    pub fn set_rate_refill(&self, each: Duration) {
        lock(&self.cloud.budget).set_refill(each);
    }

    /// Sets how long an action takes. This applies to running actions too, so a test can hold them with a long time and
    /// release them with a short one.
    pub fn set_action_time(&self, time: Duration) {
        lock(&self.cloud.settings).action_time = time;
        self.cloud.changed.notify_all();
    }

    /// The client's next action with this command, such as `create_server`, ends in an error and has no effect.
    pub fn fail_next_action(&self, command: &str) {
        self.cloud.project().doomed.push(command.into());
    }

    /// Replaces the function that is asked before each request of the client's.
    pub fn intercept(&self, decide: impl FnMut(&Call) -> Fault + Send + 'static) {
        *lock(&self.cloud.interceptor) = Box::new(decide);
    }

    /// Returns the violations so far, which then no longer fail the test. This is for a test that expects some.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.cloud.violations))
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let violations = self.take_violations();
        assert!(violations.is_empty(), "the Hetzner API was not kept to:\n{}", violations.join("\n"));
    }

    #[track_caller]
    fn hidden(&self, server: &str, field: &str) -> String {
        let found = self.cloud.project().named("servers", &server.into()).ok();
        text(&found.unwrap_or_else(|| panic!("no server is named {server}"))[field]).to_owned()
    }

    /// Returns the user data that a server was created with, which the API never returns.
    #[track_caller]
    pub fn user_data(&self, server: &str) -> String {
        self.hidden(server, "_user_data")
    }

    #[track_caller]
    pub fn machines(&self) -> &Machines {
        &self.cloud.hosts.as_ref().expect("this stand-in has no hosts").machines
    }

    /// Returns the name that a server's host has in `machines`.
    #[track_caller]
    pub fn machine_of(&self, server: &str) -> String {
        self.hidden(server, "_machine")
    }

    /// Runs a script on the host of the server with this name.
    #[track_caller]
    pub fn on(&self, server: &str, script: &str) -> Output {
        self.machines().on(&self.machine_of(server), script)
    }
}

impl Drop for Hetzner {
    fn drop(&mut self) {
        // The connection wakes the listener.
        self.cloud.stop(|| drop(TcpStream::connect(self.address)));
        if !std::thread::panicking() {
            return self.assert_clean();
        }
        self.take_violations().iter().for_each(|violation| eprintln!("Hetzner stand-in: {violation}"));
    }
}
