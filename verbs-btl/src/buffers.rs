//! Registered buffers for messages, and the budget that bounds them.
//!
//! Half of the receive memory gives the first connections their minimum of full-sized buffers;
//! later ones get a minimum of lean ones. The other half is lent to the peers that are busy.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use btl::{Error, ErrorKind, Limits, Result};
use freelist::{Item, Pool};
use rdma_core_sys as sys;

use crate::Config;
use crate::credits::Credits;
use crate::ib::{Domain, Mr};
use crate::memlock::pinning_error;
use crate::wire::Header;

pub(crate) type Buffer = Item<(), Mr>;

/// The receives that every connection has: its least credit, and one for the goodbye.
pub(crate) const MINIMUM: usize = Credits::FLOOR as usize + 1;

/// The fewest lean buffers in a slab: seven nearly fill two small pages.
const LEAN_STEP: usize = 7;

/// The first `len` bytes of `buffer`, as a device names them.
#[inline]
pub(crate) fn entry(buffer: &Buffer, len: usize) -> sys::ibv_sge {
    let addr = buffer.buffer_ptr().cast::<u8>().as_ptr().expose_provenance() as u64;
    sys::ibv_sge { addr, length: len as u32, lkey: buffer.slab().lkey }
}

/// The size of a connection's receive buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Full,
    Lean,
}

pub(crate) struct Buffers {
    pub(crate) send: Pool<(), Mr>,
    /// By [`Class`].
    receive: [Pool<(), Mr>; 2],
    /// How many more connections can have full-sized buffers.
    full_connections_left: usize,
    /// How many buffers are for lending, and how many of them are not lent.
    loans: usize,
    free_loans: usize,
}

impl Buffers {
    pub(crate) fn new(domain: &Arc<Domain>, config: &Config) -> Result<Self> {
        let full = Header::LEN + config.message_size;
        let lean = full.min(Header::LEN + Limits::MIN_MESSAGE + Config::HEADROOM);
        // An item's own header takes a cache line, and so may the padding behind it.
        let count = |memory: usize| memory / (full + 128);
        // A loan may be of either size, and neither pool ever shrinks.
        let loans = config.receive_memory / 2 / (full + lean + 256);
        let (half, sends) = (count(config.receive_memory / 2), count(config.send_memory).max(2));
        let step = |count: usize, least| (count / 8).clamp(least, 64);
        let receives = freelist::Config::new().step(step(half, MINIMUM));
        let sends = freelist::Config::new().initial(2).step(step(sends, 2)).max(sends);
        Ok(Self {
            send: pool(domain, full, sends, 0)?,
            receive: [
                pool(domain, full, receives, sys::IBV_ACCESS_LOCAL_WRITE)?,
                pool(
                    domain,
                    lean,
                    receives.step(step(half, LEAN_STEP)),
                    sys::IBV_ACCESS_LOCAL_WRITE,
                )?,
            ],
            full_connections_left: half / MINIMUM,
            loans,
            free_loans: loans,
        })
    }

    /// A new connection's class. Its [`MINIMUM`] goes into `buffers`, which is empty and has room.
    pub(crate) fn admit(&mut self, buffers: &mut Vec<Buffer>) -> Result<Class, freelist::Error> {
        let mut minimum = |class: Class| {
            let pool = &mut self.receive[class as usize];
            let taken = (0..MINIMUM).try_for_each(|_| pool.take(()).map(|one| buffers.push(one)));
            taken.inspect_err(|_| buffers.drain(..).for_each(|buffer| pool.put(buffer)))
        };
        if self.full_connections_left > 0 && minimum(Class::Full).is_ok() {
            self.full_connections_left -= 1;
            return Ok(Class::Full);
        }
        minimum(Class::Lean).map(|()| Class::Lean)
    }

    /// Takes back all of a connection's buffers.
    pub(crate) fn release(&mut self, class: Class, buffers: impl Iterator<Item = Buffer>) {
        let count = buffers.map(|buffer| self.receive[class as usize].put(buffer)).count();
        self.free_loans += count - MINIMUM;
        self.full_connections_left += usize::from(class == Class::Full);
    }

    /// The most that one of `connections` should borrow: an equal share once loans run short.
    #[inline]
    pub(crate) fn loan_limit(&self, connections: usize) -> usize {
        if self.free_loans > self.loans / 8 { self.loans } else { self.loans / connections.max(1) }
    }

    /// Whether there is enough to lend to a peer that has not shown its need.
    pub(crate) fn is_plentiful(&self) -> bool {
        self.free_loans > self.loans / 2
    }

    pub(crate) fn lend(&mut self, class: Class) -> Option<Buffer> {
        let left = self.free_loans.checked_sub(1)?;
        let buffer = self.receive[class as usize].take(()).ok()?;
        self.free_loans = left;
        Some(buffer)
    }

    pub(crate) fn take_back_loan(&mut self, class: Class, buffer: Buffer) {
        self.receive[class as usize].put(buffer);
        self.free_loans += 1;
    }

    pub(crate) fn receive_bytes(&self) -> usize {
        self.receive.iter().map(|pool| pool.stats().bytes).sum()
    }
}

fn pool(
    domain: &Arc<Domain>,
    len: usize,
    config: freelist::Config,
    access: u32,
) -> Result<Pool<(), Mr>> {
    let domain = domain.clone();
    let register = move |slab: NonNull<[u8]>| {
        let start = slab.cast::<u8>().as_ptr().expose_provenance();
        Mr::new(&domain, start..start + slab.len(), access)
    };
    Pool::with_hook(len, config, register).map_err(explain)
}

pub(crate) fn explain(error: freelist::Error) -> Error {
    let words = match error {
        freelist::Error::Hook(cause) => match cause.downcast::<io::Error>() {
            Ok(cause) => return pinning_error("registering message buffers", *cause),
            Err(cause) => cause.to_string(),
        },
        error => error.to_string(),
    };
    Error::new(ErrorKind::Exhausted, words)
}
