//! The stand-in's HTTP server. It reads one request per connection, checks the token and the rate limit, and injects
//! faults.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::cloud::{Caller, Cloud};
use super::project::refusal;
use super::routes::Request;
use super::{Call, Fault, openapi};
use crate::machines::lock;

const LIMIT: f64 = 3600.0;

pub struct Budget {
    remaining: f64,
    at: Instant,
    refill: Duration,
}

impl Default for Budget {
    fn default() -> Self {
        Self { remaining: LIMIT, at: Instant::now(), refill: Duration::from_secs(1) }
    }
}

impl Budget {
    fn catch_up(&mut self) {
        self.remaining = LIMIT.min(self.remaining + self.at.elapsed().div_duration_f64(self.refill));
        self.at = Instant::now();
    }

    pub fn set(&mut self, remaining: u32) {
        self.remaining = remaining.into();
        self.at = Instant::now();
    }

    pub fn set_refill(&mut self, each: Duration) {
        self.catch_up();
        self.refill = each;
    }

    /// Counts one request against the rate limit. Returns whether the request is allowed, and the `RateLimit` headers.
    fn spend(&mut self) -> (bool, String) {
        self.catch_up();
        let allowed = self.remaining >= 1.0;
        self.remaining -= f64::from(allowed);
        let full = SystemTime::now().duration_since(UNIX_EPOCH).unwrap() + self.refill.mul_f64(LIMIT - self.remaining);
        let remaining = self.remaining.floor();
        let reset = full.as_secs_f64().ceil();
        (
            allowed,
            format!("RateLimit-Limit: {LIMIT}\r\nRateLimit-Remaining: {remaining}\r\nRateLimit-Reset: {reset}\r\n"),
        )
    }
}

pub fn listen(cloud: &Arc<Cloud>, listener: &TcpListener) {
    for stream in listener.incoming().flatten().take_while(|_| !cloud.is_stopping()) {
        // An I/O error is ignored, because a client may be killed in the middle of a request.
        cloud.spawn(move |cloud| drop(exchange(cloud, &stream)));
    }
}

/// Reads a request, and returns the call, its authorization and the problems with its form.
fn read(stream: &TcpStream) -> io::Result<(Call, String, Vec<String>)> {
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    let mut reader = BufReader::new(stream);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let header = |name: &str| {
        let found = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| String::from_utf8_lossy(header.value).into_owned()).unwrap_or_default()
    };
    let mut bytes = vec![0; header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut bytes)?;

    let target = parsed.path.unwrap_or_default();
    let body = serde_json::from_slice::<Value>(&bytes);
    let is_json = body.is_ok() && header("content-type").starts_with("application/json");
    let problems = [
        (!target.starts_with("/v1/"), "the path is not below /v1"),
        (!bytes.is_empty() && !is_json, "the body is not JSON, or is not said to be"),
        (!header("transfer-encoding").is_empty(), "the stand-in reads only a body with a length"),
    ];
    let call = Call {
        method: parsed.method.unwrap_or_default().into(),
        path: target.strip_prefix("/v1").unwrap_or(target).into(),
        body: body.unwrap_or_default(),
        status: 0,
    };
    let problems = problems.into_iter().filter(|(found, _)| *found).map(|(_, words)| words.into()).collect();
    Ok((call, header("authorization"), problems))
}

fn exchange(cloud: &Arc<Cloud>, mut stream: &TcpStream) -> io::Result<()> {
    let (call, authorization, problems) = read(stream)?;
    let request = Request::new(&call.method, &call.path, call.body.clone());
    cloud.violated(&request, problems.into_iter().chain(openapi::check_request(&request)));

    let fault = lock(&cloud.interceptor)(&call);
    let (allowed, limits) = lock(&cloud.budget).spend();
    let (status, reply) = match fault {
        Fault::Refuse(status, "") => (status, Value::from("<html>the request went wrong</html>")),
        Fault::Refuse(status, code) => refusal(status, code, "the test refuses this request").reply(),
        _ if authorization != format!("Bearer {}", cloud.token) => {
            refusal(401, "unauthorized", "unable to authenticate").reply()
        }
        _ if !allowed => refusal(429, "rate_limit_exceeded", "the limit of requests is reached").reply(),
        _ => cloud.answer(&request, Caller::Client),
    };
    lock(&cloud.calls).push(Call { status, ..call });
    let (kind, body) = match (fault, reply) {
        (Fault::LoseReply, _) => return Ok(()),
        (Fault::Then(then), _) => {
            then();
            return Ok(());
        }
        (_, Value::String(page)) => ("Content-Type: text/html\r\n", page),
        (_, Value::Null) => ("", String::new()),
        (_, reply) => ("Content-Type: application/json\r\n", reply.to_string()),
    };
    let length = body.len();
    let head = format!("HTTP/1.1 {status} \r\n{kind}{limits}Content-Length: {length}\r\nConnection: close\r\n\r\n");
    stream.write_all((head + &body).as_bytes())
}
