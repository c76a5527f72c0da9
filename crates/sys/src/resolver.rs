//! Finds the host's upstream name servers, behind any local stub resolver.

use std::net::IpAddr;

/// The files that list name servers. The first is the host's own, and local stub resolvers keep their upstreams in the
/// others.
const FILES: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];
/// The most name servers that the C library reads from `resolv.conf`.
const MAX_SERVERS: usize = 3;

/// Returns the host's name servers that work from another network namespace, which a stub resolver on loopback does
/// not.
pub fn upstreams(read: impl Fn(&str) -> Option<String>) -> Vec<IpAddr> {
    let servers = |text: String| -> Vec<IpAddr> {
        let listed = text
            .lines()
            .filter_map(|line| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
        listed.filter(|server: &IpAddr| !server.is_loopback() && !server.is_unspecified()).take(MAX_SERVERS).collect()
    };
    FILES.into_iter().filter_map(read).map(servers).find(|servers| !servers.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_local_stub_is_replaced_by_its_upstreams() {
        let found = super::upstreams(|path| match path {
            "/etc/resolv.conf" => Some("nameserver 127.0.0.53\nnameserver ::1\n".into()),
            "/run/systemd/resolve/resolv.conf" => {
                Some("#nameserver 192.0.2.9\nnameserver\t192.0.2.1 # a\r\nnameserver fe80::1%eth0\n".into())
            }
            _ => None,
        });
        assert_eq!(found, [std::net::IpAddr::from([192, 0, 2, 1])]);
    }
}
