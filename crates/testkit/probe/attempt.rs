//! One try at one target.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::str::FromStr;
use std::time::Instant;

use crate::{Result, sctp, socket};

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

pub struct Target {
    protocol: Protocol,
    address: SocketAddr,
}

impl FromStr for Target {
    type Err = Box<dyn std::error::Error>;

    fn from_str(text: &str) -> Result<Self> {
        let (protocol, address, port) = match text.to_lowercase().split('/').collect::<Vec<_>>()[..] {
            ["tcp", address, port] => (Protocol::Tcp, address.parse()?, port.parse()?),
            ["udp", address, port] => (Protocol::Udp, address.parse()?, port.parse()?),
            ["sctp", address, port] => (Protocol::Sctp, address.parse()?, port.parse()?),
            _ => return Err(format!("{text} is not PROTOCOL/ADDRESS/PORT").into()),
        };
        Ok(Self { protocol, address: SocketAddr::new(address, port) })
    }
}

/// Source ports in turn. The kernel's random ones repeat too soon, and would pass as a connection already allowed.
pub struct Ports(u16);

impl Ports {
    const RANGE: Range<u16> = 10000..60000;

    pub fn new() -> Self {
        Self(Self::RANGE.start + (RandomState::new().hash_one(()) % Self::RANGE.len() as u64) as u16)
    }

    fn take(&mut self) -> u16 {
        self.0 = if Self::RANGE.contains(&(self.0 + 1)) { self.0 + 1 } else { Self::RANGE.start };
        self.0
    }
}

/// Every socket is connected, so only an answer from the address asked counts.
pub enum Attempt {
    Tcp(TcpStream),
    Udp(UdpSocket),
    Sctp { raw: UdpSocket, ipv6: bool, from: u16, to: u16 },
    Answered,
    Refused,
}

impl Attempt {
    /// A lack of sockets or routes is an error, so that it cannot be taken for a closed target.
    /// A full queue is not, since the next round tries again.
    pub fn start(target: &Target, ports: &mut Ports) -> io::Result<Self> {
        let ipv6 = target.address.is_ipv6();
        let any: IpAddr = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        if target.protocol == Protocol::Sctp {
            let raw = UdpSocket::from(socket::open(ipv6, socket::RAW | socket::NONBLOCKING, sctp::PROTOCOL)?);
            let from = ports.take();
            let to = target.address.port();
            raw.connect((target.address.ip(), 0))?;
            let sent = raw.send(&sctp::init(from, to));
            return Ok(sent.map_or(Self::Refused, |_| Self::Sctp { raw, ipv6, from, to }));
        }
        let kind = if target.protocol == Protocol::Tcp { socket::STREAM } else { socket::DATAGRAM };
        let opened = socket::open(ipv6, kind | socket::NONBLOCKING, 0)?;
        while let Err(error) = socket::bind(&opened, (any, ports.take()).into()) {
            if error.kind() != ErrorKind::AddrInUse {
                return Err(error);
            }
        }
        socket::connect(&opened, target.address)?;
        if target.protocol == Protocol::Tcp {
            socket::reset_on_close(&opened)?;
            return Ok(Self::Tcp(opened.into()));
        }
        let datagrams = UdpSocket::from(opened);
        Ok(datagrams.send(b"probe").map_or(Self::Refused, |_| Self::Udp(datagrams)))
    }

    pub fn is_answered(&self) -> bool {
        matches!(self, Self::Answered)
    }

    fn take_news(&mut self) {
        let mut packet = [0; 256];
        let result = match self {
            Self::Tcp(stream) => stream.peer_addr().map(drop),
            Self::Udp(datagrams) => datagrams.recv(&mut packet).map(drop),
            // A raw socket gets all the SCTP that its peer sends, whatever the ports.
            Self::Sctp { raw, ipv6, from, to } => loop {
                match raw.recv(&mut packet) {
                    Ok(length) if !sctp::acknowledges(&packet[..length], *ipv6, *from, *to) => {}
                    result => break result.map(drop),
                }
            },
            Self::Answered | Self::Refused => return,
        };
        match result {
            Ok(()) => *self = Self::Answered,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => *self = Self::Refused,
        }
    }
}

/// Takes in answers until there are enough or the time is up. It looks once more after the time is up, so a probe
/// that was kept off the processor misses nothing.
pub fn collect(attempts: &mut [Attempt], until: Instant, enough: impl Fn(&[Attempt]) -> bool) {
    while !enough(attempts) {
        let left = until.saturating_duration_since(Instant::now());
        let sockets = attempts.iter().map(|attempt| match attempt {
            Attempt::Tcp(stream) => (stream.as_raw_fd(), socket::WRITABLE),
            Attempt::Udp(socket) | Attempt::Sctp { raw: socket, .. } => (socket.as_raw_fd(), socket::READABLE),
            Attempt::Answered | Attempt::Refused => (-1, 0),
        });
        let news = socket::wait(sockets, left);
        attempts.iter_mut().zip(news).filter(|(_, news)| *news).for_each(|(attempt, _)| attempt.take_news());
        if left.is_zero() {
            return;
        }
    }
}
