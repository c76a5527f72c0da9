//! The stand-in for the Hetzner Cloud API, without hosts. Dropping it checks every request and reply.
#![allow(clippy::unwrap_used)]

mod protocol;
mod real_hcloud;
mod resources;

use std::io::{Read, Write};
use std::net::TcpStream;

use kubestead_testkit::eventually;
use kubestead_testkit::hetzner::Hetzner;
use serde_json::{Value, json};

const NONE: Value = Value::Null;

/// Sends a request and returns the whole reply, which is empty if the reply is lost.
fn raw(api: &Hetzner, token: &str, line: &str, body: &Value) -> String {
    let (method, path) = line.split_once(' ').unwrap();
    let endpoint = api.endpoint();
    let mut stream = TcpStream::connect(endpoint.trim_start_matches("http://").trim_end_matches("/v1")).unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let head =
        format!("Authorization: Bearer {token}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{method} /v1{path} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn send(api: &Hetzner, line: &str, body: Value) -> Value {
    let reply = raw(api, &api.token(), line, &body);
    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or_default()
}

#[track_caller]
fn refused(api: &Hetzner, line: &str, body: Value, code: &str) {
    let before = api.snapshot();
    assert_eq!(send(api, line, body)["error"]["code"], code, "{line}");
    assert_eq!(api.snapshot(), before, "{line}");
}

fn outcome(api: &Hetzner, action: &Value) -> Value {
    eventually("an action", || {
        let status = send(api, &format!("GET /actions?id={}", action["id"]), NONE)["actions"][0]["status"].take();
        if status == "running" { Err("it runs".into()) } else { Ok(status) }
    })
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn server(name: &str, more: Value) -> Value {
    with(json!({"name": name, "server_type": "cx23", "image": "debian-13", "location": "fsn1"}), more)
}

/// A resource that somebody else has made.
struct Made<'a> {
    api: &'a Hetzner,
    kind: &'a str,
    id: Value,
    path: String,
}

#[track_caller]
fn make<'a>(api: &'a Hetzner, collection: &'a str, body: Value) -> Made<'a> {
    let kind = collection.trim_end_matches('s');
    let id = api.call("POST", collection, body)[kind]["id"].take();
    Made { api, kind, path: format!("/{collection}/{id}"), id }
}

impl Made<'_> {
    fn get(&self) -> Value {
        self.api.call("GET", &self.path, NONE)[self.kind].take()
    }

    /// Runs an action, and returns the resource as the action leaves it.
    #[track_caller]
    fn act(&self, verb: &str, body: Value) -> Value {
        self.api.call("POST", &format!("{}/actions/{verb}", self.path), body);
        self.get()
    }

    #[track_caller]
    fn refuses(&self, verb: &str, body: Value, code: &str) {
        refused(self.api, &format!("POST {}/actions/{verb}", self.path), body, code);
    }

    #[track_caller]
    fn stays(&self, code: &str) {
        refused(self.api, &format!("DELETE {}", self.path), NONE, code);
    }

    #[track_caller]
    fn relabel_and_delete(&self) {
        let labels = json!({"example.com/last": ""});
        assert_eq!(self.api.call("PUT", &self.path, json!({"labels": labels}))[self.kind]["labels"], labels);
        self.api.call("DELETE", &self.path, NONE);
        refused(self.api, &format!("GET {}", self.path), NONE, "not_found");
    }
}
