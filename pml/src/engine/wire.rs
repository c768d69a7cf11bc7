//! The packets that engines exchange. Heads are copied out before they are looked at.

use btl::{Kind, Peer};
use bytemuck::{Pod, Zeroable, bytes_of};

use super::op::Id;
use crate::Rank;
use crate::matching::Key;

/// [`Label`], then a whole message.
pub(super) const EAGER: Kind = Kind(0);
/// [`First`], then the start of a message whose rest follows unasked.
pub(super) const FIRST: Kind = Kind(1);
/// An offset, then the next piece of the sender's last `FIRST`.
pub(super) const MORE: Kind = Kind(2);
/// [`Data`], then a piece of a pulled message. Only these may take any rail.
pub(super) const DATA: Kind = Kind(3);
/// [`Offer`], then grants to read the message.
pub(super) const OFFER: Kind = Kind(4);
/// [`Pull`], a refusal's note, then grants to write the receiver's buffer.
pub(super) const PULL: Kind = Kind(5);
/// [`Fin`].
pub(super) const FIN: Kind = Kind(6);
/// The receive's [`Id`]: the sender has put the message in place.
pub(super) const PUT: Kind = Kind(7);
/// A number of bytes of allowance that the sender has back.
pub(super) const CREDIT: Kind = Kind(8);
/// The send's [`Id`]: the sender wants its offer back, unless it has been matched.
pub(super) const RETRACT: Kind = Kind(9);
/// Nothing more: the sender is closing and starts no further message, but has yet to see some
/// operations through.
pub(super) const LEAVING: Kind = Kind(10);
/// Nothing more: the sender wants to know when this, and so all before it, has been taken in.
pub(super) const FLUSH: Kind = Kind(11);
/// Nothing more: the answer to a `FLUSH`.
pub(super) const FLUSHED: Kind = Kind(12);

/// The head of every piece ends in a length or an offset. This value there says that the sender
/// could not produce the piece, and has given the message up.
pub(super) const BROKEN: u64 = u64::MAX;

/// The longest head in front of payload.
pub(super) const PIECE_HEAD: usize = 16;

/// Payload up to this long fits in its envelope at the receiver, so it needs no allowance.
pub(super) const INLINE: usize = 16;

/// The length of an `EAGER` packet with that much payload.
pub(super) const SHORT: usize = size_of::<Label>() + INLINE;

/// The bookkeeping that waiting payload is charged for.
pub(super) const OVERHEAD: usize = 128;

/// The allowance that `len` bytes use while they wait: their size class, and its bookkeeping.
#[inline]
pub(super) fn cost(len: usize) -> usize {
    if len <= INLINE {
        0
    } else {
        len.checked_next_power_of_two().map_or(usize::MAX, |n| n + OVERHEAD)
    }
}

macro_rules! heads {
    ($($(#[$doc:meta])* $name:ident($size:literal) { $($(#[$field_doc:meta])* $field:ident: $type:ty,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$field_doc])* pub(super) $field: $type,)+ }
        static_assertions::const_assert_eq!(size_of::<$name>(), $size);
    )+};
}

heads! {
    Label(8) {
        context: u32,
        tag: u32,
    }
    First(16) {
        label: Label,
        len: u64,
    }
    Data(16) {
        receive: Id,
        offset: u64,
    }
    Offer(32) {
        label: Label,
        len: u64,
        send: Id,
        flags: u64,
    }
    /// The receiver has matched an offer and asks the sender to move the data.
    Pull(32) {
        send: Id,
        receive: Id,
        /// How much of the message fits.
        len: u64,
        /// Not zero if pieces must come in order, and so on one rail.
        in_order: u16,
        /// Not zero if a get was declined.
        refused: u16,
        note_len: u32,
    }
    /// The receiver is finished with an offer.
    Fin(16) {
        send: Id,
        verdict: u64,
    }
    /// Stands before a provider's key, and names the connection on which the key works.
    Grant(16) {
        family: Family,
        owner: u32,
        user: u32,
        key_len: u32,
    }
}

impl Offer {
    /// The sender could write into an exposed buffer.
    pub(super) const CAN_PUT: u64 = 1;
    /// The message would have been eager if the sender had had the credit.
    pub(super) const STALLED: u64 = 2;
    /// The send has been reported complete, and the sender cannot leave without it.
    pub(super) const BUFFERED: u64 = 4;
}

impl Fin {
    pub(super) const RECEIVED: u64 = 0;
    pub(super) const CLOSING: u64 = 1;
    pub(super) const RETRACTED: u64 = 2;
}

impl Label {
    #[inline]
    pub(super) fn of(key: Key) -> Self {
        Self { context: key.context, tag: key.tag }
    }

    #[inline]
    pub(super) fn from(self, rank: Rank) -> Key {
        Key { context: self.context, rank: rank.0, tag: self.tag }
    }
}

impl Grant {
    pub(super) fn write(out: &mut Vec<u8>, family: Family, owner: Peer, user: Peer, key: &[u8]) {
        let grant = Self { family, owner: owner.0, user: user.0, key_len: key.len() as u32 };
        out.extend_from_slice(bytes_of(&grant));
        out.extend_from_slice(key);
    }

    /// The grants in `bytes`, each with its key, up to the first that is cut short.
    pub(super) fn read(mut bytes: &[u8]) -> impl Iterator<Item = (Self, &[u8])> {
        std::iter::from_fn(move || {
            let (grant, rest) = split::<Self>(bytes)?;
            let key;
            (key, bytes) = rest.split_at_checked(grant.key_len as usize)?;
            Some((grant, key))
        })
    }
}

/// A transport family's name, hashed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Family(u32);

impl Family {
    /// By FNV-1a.
    pub(crate) fn named(name: &str) -> Self {
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Self(name.bytes().fold(0x811c_9dc5, step))
    }
}

/// A copy of the head at the start of `bytes`, and what follows it.
#[inline]
pub(crate) fn split<H: Pod>(bytes: &[u8]) -> Option<(H, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<H>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

/// A step of a handshake, copied out of the transport so that its handler can reply at once.
#[derive(Debug)]
pub(super) enum Control {
    Offer(Offer, Vec<u8>),
    Pull { head: Pull, note: Vec<u8>, grants: Vec<u8> },
    Fin(Fin),
    Put(Id),
    Leaving,
}

impl Control {
    pub(super) fn parse(kind: Kind, bytes: &[u8]) -> Option<Self> {
        fn whole<H: Pod>(bytes: &[u8]) -> Option<H> {
            bytemuck::try_pod_read_unaligned(bytes).ok()
        }
        match kind {
            OFFER => split(bytes).map(|(head, grants)| Self::Offer(head, grants.to_vec())),
            PULL => {
                let (head, rest) = split::<Pull>(bytes)?;
                let (note, grants) = rest.split_at_checked(head.note_len as usize)?;
                Some(Self::Pull { head, note: note.to_vec(), grants: grants.to_vec() })
            }
            FIN => whole(bytes).map(Self::Fin),
            PUT => whole(bytes).map(Self::Put),
            LEAVING => bytes.is_empty().then_some(Self::Leaving),
            _ => None,
        }
    }
}

/// The error for a peer that sent `what`.
#[cold]
pub(super) fn violation(what: &str) -> btl::Error {
    btl::Error::new(btl::ErrorKind::Protocol, format!("it sent {what}"))
}

/// A length or an offset from the wire.
pub(super) fn length(value: u64) -> btl::Result<usize> {
    value.try_into().map_err(|_| violation("a length that this machine cannot address"))
}
