//! What the standard library lacks: raw sockets, chosen source addresses and ports, and waiting on many at once.

use std::ffi::{c_int, c_short, c_ulong};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOL_SOCKET: c_int = 1;
const SO_LINGER: c_int = 13;
const SOL_IP: c_int = 0;
const IP_PKTINFO: c_int = 8;
const SOL_IPV6: c_int = 41;
const IPV6_RECVPKTINFO: c_int = 49;
const EINPROGRESS: i32 = 115;

pub const STREAM: c_int = 1;
pub const DATAGRAM: c_int = 2;
pub const RAW: c_int = 3;
pub const NONBLOCKING: c_int = 0o4000;
pub const READABLE: c_short = 1;
pub const WRITABLE: c_short = 4;

#[repr(C)]
struct Watch {
    descriptor: RawFd,
    wanted: c_short,
    found: c_short,
}

#[repr(C)]
struct Slice(*mut u8, usize);

#[repr(C)]
struct Message {
    name: *mut u8,
    name_length: u32,
    slices: *mut Slice,
    slice_count: usize,
    control: *mut u8,
    control_length: usize,
    flags: c_int,
}

mod c {
    use super::{Message, Watch, c_int, c_ulong};

    unsafe extern "C" {
        pub safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
        pub fn bind(socket: c_int, address: *const u8, length: u32) -> c_int;
        pub fn connect(socket: c_int, address: *const u8, length: u32) -> c_int;
        pub fn setsockopt(socket: c_int, level: c_int, name: c_int, value: *const c_int, length: u32) -> c_int;
        pub fn poll(watches: *mut Watch, count: c_ulong, milliseconds: c_int) -> c_int;
        pub fn recvmsg(socket: c_int, message: *mut Message, flags: c_int) -> isize;
        pub fn sendmsg(socket: c_int, message: *const Message, flags: c_int) -> isize;
    }
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A `sockaddr_in` or `sockaddr_in6`.
fn encode(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(address) => [&AF_INET.to_ne_bytes()[..], &port, &address.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(address) => {
            [&AF_INET6.to_ne_bytes()[..], &port, &[0; 4], &address.ip().octets(), &[0; 4]].concat()
        }
    }
}

fn set(socket: &OwnedFd, level: c_int, name: c_int, value: &[c_int]) -> io::Result<()> {
    // SAFETY: the length is that of the value.
    checked(unsafe { c::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr(), size_of_val(value) as u32) })?;
    Ok(())
}

pub fn open(ipv6: bool, kind: c_int, protocol: c_int) -> io::Result<OwnedFd> {
    let descriptor = checked(c::socket(if ipv6 { AF_INET6 } else { AF_INET }.into(), kind, protocol))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn bind(socket: &OwnedFd, address: SocketAddr) -> io::Result<()> {
    let address = encode(address);
    // SAFETY: the length is that of the address.
    checked(unsafe { c::bind(socket.as_raw_fd(), address.as_ptr(), address.len() as u32) }).map(drop)
}

/// A handshake that has only begun is a success.
pub fn connect(socket: &OwnedFd, address: SocketAddr) -> io::Result<()> {
    let address = encode(address);
    // SAFETY: the length is that of the address.
    match checked(unsafe { c::connect(socket.as_raw_fd(), address.as_ptr(), address.len() as u32) }) {
        Err(error) if error.raw_os_error() != Some(EINPROGRESS) => Err(error),
        _ => Ok(()),
    }
}

/// Thousands of connections would otherwise wait out their time in every node's connection table.
pub fn reset_on_close(socket: &OwnedFd) -> io::Result<()> {
    set(socket, SOL_SOCKET, SO_LINGER, &[1, 0])
}

/// Which of the sockets have news, once any has or the time is up. Negative descriptors are passed over.
pub fn wait(sockets: impl Iterator<Item = (RawFd, c_short)>, time: Duration) -> Vec<bool> {
    let mut watches: Vec<_> = sockets.map(|(descriptor, wanted)| Watch { descriptor, wanted, found: 0 }).collect();
    // SAFETY: the count is that of the watches.
    unsafe { c::poll(watches.as_mut_ptr(), watches.len() as c_ulong, time.as_micros().div_ceil(1000) as c_int) };
    watches.iter().map(|watch| watch.found != 0).collect()
}

/// Prepares a socket for `answer`.
pub fn note_destinations(socket: &OwnedFd, ipv6: bool) -> io::Result<()> {
    if ipv6 { set(socket, SOL_IPV6, IPV6_RECVPKTINFO, &[1]) } else { set(socket, SOL_IP, IP_PKTINFO, &[1]) }
}

/// Takes one packet and answers it from the address that it was sent to, whichever the routes would prefer.
pub fn answer(socket: &OwnedFd, ipv6: bool, reply: impl Fn(&[u8]) -> Option<Vec<u8>>) {
    let mut name = [0u8; 28];
    let mut control = [0u8; 64];
    let mut packet = [0u8; 256];
    let mut slice = Slice(packet.as_mut_ptr(), packet.len());
    let mut message = Message {
        name: name.as_mut_ptr(),
        name_length: name.len() as u32,
        slices: &raw mut slice,
        slice_count: 1,
        control: control.as_mut_ptr(),
        control_length: control.len(),
        flags: 0,
    };
    // SAFETY: every pointer in the message is to a live buffer of the length beside it.
    let Ok(length) = usize::try_from(unsafe { c::recvmsg(socket.as_raw_fd(), &raw mut message, 0) }) else { return };
    let Some(mut reply) = reply(&packet[..length]) else { return };
    // The note of the destination names the source when it is sent back. Its interface is left to the routes.
    let interface = size_of::<usize>() + 8 + if ipv6 { 16 } else { 0 };
    control[interface..interface + 4].fill(0);
    let mut slice = Slice(reply.as_mut_ptr(), reply.len());
    message.slices = &raw mut slice;
    message.control = control.as_mut_ptr();
    // SAFETY: as above.
    unsafe { c::sendmsg(socket.as_raw_fd(), &raw const message, 0) };
}
