use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use super::is_dns_name;
use crate::Diagnostic;

/// A DNS name or an IPv4 address, perhaps with a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: Option<u16>,
}

as_text!(Endpoint, { "type": "string" });

impl Endpoint {
    /// Returns the host and port of an `http` or `https` URL. Returns None for a URL with a password, a space or a
    /// quote.
    pub fn of_url(url: &str) -> Option<Self> {
        let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/.-_~%".contains(c));
        if plain { authority.parse().ok() } else { None }
    }
}

impl FromStr for Endpoint {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let (host, port) = text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
        let host = host.to_ascii_lowercase();
        let port = port.map(|port| port.parse().ok().filter(|port| *port > 0));
        let numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
        let sound = if numeric { host.parse::<Ipv4Addr>().is_ok() } else { is_dns_name(&host) };
        if sound && port != Some(None) {
            return Ok(Self { host, port: port.flatten() });
        }
        Err(Diagnostic::new(
            format!("{text:?} is not a host name or an IPv4 address"),
            "write it as k8s.example.com or 192.0.2.7:6443, with no scheme and no path",
        ))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
