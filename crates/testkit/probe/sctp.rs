//! The first two packets of an SCTP handshake, for raw sockets, since a kernel may track SCTP without speaking it.

pub const PROTOCOL: i32 = 132;

const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
/// The parameter that every INIT-ACK must have: type 7, 8 bytes long.
const COOKIE: [u8; 8] = [0, 7, 0, 8, 0, 0, 0, 0];

struct Packet {
    from: u16,
    to: u16,
    verification_tag: u32,
    chunk: u8,
    initiate_tag: u32,
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

impl Packet {
    fn encode(&self) -> Vec<u8> {
        let parameters: &[u8] = if self.chunk == INIT_ACK { &COOKIE } else { &[] };
        let window = 65535u32.to_be_bytes();
        let streams = [0, 1, 0, 1];
        let first_number = [0, 0, 0, 1];
        let mut bytes = [
            &self.from.to_be_bytes()[..],
            &self.to.to_be_bytes(),
            &self.verification_tag.to_be_bytes(),
            &[0; 4],
            &[self.chunk, 0, 0, 20 + parameters.len() as u8],
            &self.initiate_tag.to_be_bytes(),
            &window,
            &streams,
            &first_number,
            parameters,
        ]
        .concat();
        let checksum = crc32c(&bytes);
        bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// Raw sockets pass on the IPv4 header, but not the IPv6 header.
    fn decode(bytes: &[u8], ipv6: bool) -> Option<Self> {
        let header = if ipv6 { 0 } else { usize::from(bytes.first()? & 15) * 4 };
        let bytes = bytes.get(header..header + 20)?;
        let short = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let long = |at: usize| u32::from(short(at)) << 16 | u32::from(short(at + 2));
        Some(Self { from: short(0), to: short(2), verification_tag: long(4), chunk: bytes[12], initiate_tag: long(16) })
    }
}

/// The source port serves as the tag, since it is fresh and never zero.
pub fn init(from: u16, to: u16) -> Vec<u8> {
    Packet { from, to, verification_tag: 0, chunk: INIT, initiate_tag: from.into() }.encode()
}

/// The answer to a packet, if it is an INIT for one of these ports.
pub fn acknowledge(bytes: &[u8], ipv6: bool, ports: &[u16]) -> Option<Vec<u8>> {
    let init = Packet::decode(bytes, ipv6).filter(|packet| packet.chunk == INIT && ports.contains(&packet.to))?;
    let tag = init.initiate_tag;
    Some(Packet { from: init.to, to: init.from, verification_tag: tag, chunk: INIT_ACK, initiate_tag: tag }.encode())
}

/// Whether a packet is the answer to `init(from, to)`.
pub fn acknowledges(bytes: &[u8], ipv6: bool, from: u16, to: u16) -> bool {
    Packet::decode(bytes, ipv6)
        .is_some_and(|ack| (ack.chunk, ack.from, ack.to, ack.verification_tag) == (INIT_ACK, to, from, from.into()))
}
