//! The datagrams. Integers are little-endian.
//!
//! Each starts with a [`Header`], and its [`Type`] says what follows. The `parse` functions check
//! lengths only; what the values mean is for their users to check.

use btl::{Kind, Secret};
use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use crate::reassembly::Chunk;

/// Changes whenever anything in this file does.
pub(crate) const VERSION: u8 = 2;

pub(super) const HEADER: usize = size_of::<Header>();
pub(super) const CHUNK_HEADER: usize = size_of::<ChunkHeader>();
pub(super) const GREETING: usize = size_of::<Greeting>();
const_assert_eq!(HEADER, 44);
const_assert_eq!(CHUNK_HEADER, 16);
const_assert_eq!(GREETING, 56);

/// How far a sequence number may be ahead of the cumulative acknowledgement. One bit for each
/// fits the shortest datagram.
pub(super) const SPAN: usize = 2048;

/// A count that wraps: of datagrams, transmissions, messages or bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Count(pub(super) u32);

impl Count {
    /// Where every count starts. Being just short of the wrap, it has each connection cross that
    /// in its first moments instead of after hours.
    pub(super) const ORIGIN: Self = Self(0_u32.wrapping_sub(200));

    #[inline]
    #[must_use]
    pub(super) fn plus(self, steps: usize) -> Self {
        Self(self.0.wrapping_add(steps as u32))
    }

    /// How far this is past `earlier`, or `None` if it comes before.
    #[inline]
    pub(super) fn since(self, earlier: Self) -> Option<usize> {
        usize::try_from(self.0.wrapping_sub(earlier.0) as i32).ok()
    }

    /// How far this is past `earlier`, or 0.
    #[inline]
    pub(super) fn lead(self, earlier: Self) -> usize {
        self.since(earlier).unwrap_or(0)
    }

    #[inline]
    fn to_le(self) -> Self {
        Self(self.0.to_le())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Type(u8);

impl Type {
    /// A [`Greeting`], padded to the length that it tries. It asks for a `WELCOME`.
    pub(super) const HELLO: Self = Self(1);
    /// A [`Greeting`] that asks for nothing.
    pub(super) const WELCOME: Self = Self(2);
    /// Chunks, then less padding than a chunk's header.
    pub(super) const DATA: Self = Self(3);
    /// The whole bitmap of selective acknowledgements, unless the header has room for it.
    pub(super) const ACK: Self = Self(4);
    /// "That connection is not, or no longer, known here." It bears the token that it rejects.
    pub(super) const RESET: Self = Self(5);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Flags(u8);

bitflags::bitflags! {
    impl Flags: u8 {
        /// Acknowledge without delay.
        const ACK_NOW = 1;
        /// The sender has closed, and this is its last sequence number.
        const FIN = 2;
        /// More has arrived than `sack` can tell, so a clear bit is no sign of loss.
        const PARTIAL = 4;
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Covers the rest of the datagram.
    pub(super) checksum: u32,
    pub(super) ty: Type,
    pub(super) flags: Flags,
    /// The whole datagram's length, so that a receiver can take a batch apart unaided.
    len: u16,
    pub(super) token: Token,
    /// The exclusive or of both peers' numbers. Either finds the other with it, also in a
    /// datagram of its own that has bounced.
    pub(super) peer_xor: u32,
    /// Bit `n` says that `ack + 1 + n` has arrived.
    pub(super) sack: u32,
    /// This datagram's place in the stream.
    pub(super) seq: Count,
    /// This transmission's place among all. Unlike `seq`, it is new when a datagram is sent again.
    pub(super) serial: Count,
    /// Every sequence number before this one has arrived.
    pub(super) ack: Count,
    /// One past the newest serial number that has arrived.
    pub(super) echo: Count,
    /// The cost of all the messages that have been polled.
    pub(super) credit: Count,
}

impl Header {
    #[inline]
    pub(super) fn new(ty: Type, peer_xor: u32, token: Token) -> Self {
        Self { ty, peer_xor, token, ..Zeroable::zeroed() }
    }

    /// The header and body of the first of `datagrams`, if it is intact, and the others.
    #[inline]
    pub(super) fn parse(datagrams: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (header, _) = Self::parse_quoted(datagrams)?;
        let (datagram, others) = datagrams.split_at_checked(header.len.into())?;
        let body = datagram.get(HEADER..)?;
        (header.checksum == checksum(datagram)).then_some((header, body, others))
    }

    /// The header and the rest of a datagram's start, as an error report quotes it.
    #[inline]
    pub(super) fn parse_quoted(datagram: &[u8]) -> Option<(Self, &[u8])> {
        split::<Self>(datagram).map(|(header, body)| (header.to_le(), body))
    }

    /// Finishes `datagram`, whose body is in place.
    #[inline]
    pub(super) fn seal(self, datagram: &mut [u8]) {
        self.write(datagram);
        write_checksum(datagram);
    }

    /// The same, but for [`write_checksum`].
    #[inline(always)]
    pub(super) fn write(mut self, datagram: &mut [u8]) {
        self.len = datagram.len() as u16;
        datagram[..HEADER].copy_from_slice(bytemuck::bytes_of(&self.to_le()));
    }

    #[inline]
    fn to_le(self) -> Self {
        Self {
            checksum: self.checksum.to_le(),
            sack: self.sack.to_le(),
            len: self.len.to_le(),
            peer_xor: self.peer_xor.to_le(),
            seq: self.seq.to_le(),
            serial: self.serial.to_le(),
            ack: self.ack.to_le(),
            echo: self.echo.to_le(),
            credit: self.credit.to_le(),
            ..self
        }
    }
}

/// Marks the datagrams of one direction of one connection. It takes both keys to make, so it
/// changes when either end restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Token([u8; 8]);

impl Token {
    pub(super) fn new(from: Secret, to: Secret) -> Self {
        Self(std::array::from_fn(|index| from.0[8 + index] ^ to.0[index]))
    }
}

#[inline]
fn checksum(datagram: &[u8]) -> u32 {
    crc32fast::hash(&datagram[4..])
}

#[inline]
pub(super) fn write_checksum(datagram: &mut [u8]) {
    let sum = checksum(datagram);
    datagram[..4].copy_from_slice(&sum.to_le_bytes());
}

/// Who is calling whom, and on what terms.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) version: u32,
    pub(super) to: u32,
    pub(super) to_secret: [u8; 16],
    pub(super) from_secret: [u8; 16],
    /// The longest greeting that has come the other way.
    pub(super) heard: u32,
    pub(super) max_datagram: u32,
    pub(super) receive_buffer: u32,
    pub(super) window: u32,
}

impl Greeting {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        split::<Self>(body).map(|(greeting, _padding)| greeting.to_le())
    }

    /// Fills all of `body`.
    pub(super) fn write(self, body: &mut [u8]) {
        let (front, padding) = body.split_at_mut(GREETING);
        front.copy_from_slice(bytemuck::bytes_of(&self.to_le()));
        padding.fill(0);
    }

    fn to_le(self) -> Self {
        Self {
            version: self.version.to_le(),
            to: self.to.to_le(),
            heard: self.heard.to_le(),
            max_datagram: self.max_datagram.to_le(),
            receive_buffer: self.receive_buffer.to_le(),
            window: self.window.to_le(),
            ..self
        }
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ChunkHeader {
    message: u32,
    total: u32,
    offset: u32,
    len: u16,
    kind: u8,
    reserved: u8,
}

/// Writes `chunk` at the start of `out`, and returns what is left.
#[inline]
pub(super) fn write_chunk<'a>(chunk: Chunk<'_>, out: &'a mut [u8]) -> &'a mut [u8] {
    let header = ChunkHeader {
        message: chunk.message.to_le(),
        total: chunk.total.to_le(),
        offset: chunk.offset.to_le(),
        len: (chunk.data.len() as u16).to_le(),
        kind: chunk.kind.0,
        reserved: 0,
    };
    let (used, rest) = out.split_at_mut(CHUNK_HEADER + chunk.data.len());
    used[..CHUNK_HEADER].copy_from_slice(bytemuck::bytes_of(&header));
    used[CHUNK_HEADER..].copy_from_slice(chunk.data);
    rest
}

/// The chunk at the start of `body`, and what follows it.
#[inline]
pub(super) fn parse_chunk(body: &[u8]) -> Option<(Chunk<'_>, &[u8])> {
    let (header, rest) = split::<ChunkHeader>(body)?;
    let (data, rest) = rest.split_at_checked(u16::from_le(header.len).into())?;
    let [message, total, offset] = [header.message, header.total, header.offset].map(u32::from_le);
    Some((Chunk { message, kind: Kind(header.kind), total, offset, data }, rest))
}

#[inline]
fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}

/// Why a datagram was dropped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Corrupt,
    Malformed,
    Foreign,
    Duplicate,
    OutOfWindow,
    NoMemory,
}
