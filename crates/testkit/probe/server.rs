//! Answering.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::thread::spawn;

use crate::{SINK, sctp, socket};

pub fn start(ports: &[u16]) -> io::Result<()> {
    // An IPv6 socket takes IPv4 too, unless it is raw.
    let has_ipv6 = socket::open(true, socket::DATAGRAM, 0).is_ok();
    let any: IpAddr = if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    for ipv6 in [false, true].into_iter().filter(|ipv6| has_ipv6 || !ipv6) {
        let raw = socket::open(ipv6, socket::RAW, sctp::PROTOCOL)?;
        let ports = ports.to_vec();
        answer_all(raw, ipv6, move |packet| sctp::acknowledge(packet, ipv6, &ports))?;
    }
    for &port in ports {
        answer_all(UdpSocket::bind((any, port))?.into(), has_ipv6, |packet| Some(packet.to_vec()))?;
        let listener = TcpListener::bind((any, port))?;
        spawn(move || listener.incoming().for_each(drop));
    }
    let sink = TcpListener::bind((any, SINK))?;
    spawn(move || {
        for mut stream in sink.incoming().flatten() {
            spawn(move || {
                let mut buffer = vec![0; 1 << 18];
                while stream.read(&mut buffer).is_ok_and(|length| length > 0) {}
            });
        }
    });
    Ok(())
}

fn answer_all(from: OwnedFd, ipv6: bool, reply: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + 'static) -> io::Result<()> {
    socket::note_destinations(&from, ipv6)?;
    spawn(move || {
        loop {
            socket::answer(&from, ipv6, &reply);
        }
    });
    Ok(())
}
