//! One registration, and the guards that keep it alive.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::buffer::Allocation;
use crate::fork::Process;
use crate::slot::{Origin, Ref};
use crate::span::Span;
use crate::{Access, Reason, Registrar, Stats};

/// The registrar, and the account of what it holds. Guards keep it alive after their cache.
pub(crate) struct Accounts<R> {
    pub(crate) registrar: R,
    registrations: AtomicUsize,
    bytes: AtomicUsize,
    total_registrations: AtomicU64,
    total_bytes: AtomicU64,
}

impl<R: Registrar> Accounts<R> {
    pub(crate) fn new(registrar: R) -> Arc<Self> {
        Arc::new(Self {
            registrar,
            registrations: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            total_registrations: AtomicU64::new(0),
            total_bytes: AtomicU64::new(0),
        })
    }

    pub(crate) fn register(
        self: &Arc<Self>,
        span: Span,
        access: Access,
        argument: &R::Argument,
    ) -> Result<Entry<R>, R::Error> {
        let registration = self.registrar.register(span.range(), access, argument)?;
        self.registrations.fetch_add(1, Relaxed);
        self.bytes.fetch_add(span.len(), Relaxed);
        self.total_registrations.fetch_add(1, Relaxed);
        self.total_bytes.fetch_add(span.len() as u64, Relaxed);
        let details = Box::new(Details {
            span,
            access,
            uncached: None,
            allocation: None,
            process: Process::current(),
            origin: None,
            accounts: Arc::clone(self),
        });
        Ok(Entry { registration: ManuallyDrop::new(registration), details })
    }

    /// How many registrations exist.
    pub(crate) fn registrations(&self) -> usize {
        self.registrations.load(Acquire)
    }

    /// `counters`, completed with the figures kept here.
    pub(crate) fn stats(&self, counters: Stats) -> Stats {
        Stats {
            registrations: self.registrations(),
            bytes: self.bytes.load(Relaxed),
            total_registrations: self.total_registrations.load(Relaxed),
            total_bytes: self.total_bytes.load(Relaxed),
            ..counters
        }
    }
}

/// A registration, released when dropped.
pub(crate) struct Entry<R: Registrar> {
    registration: ManuallyDrop<R::Registration>,
    pub(crate) details: Box<Details<R>>,
}

/// The part of an entry that a hit does not read.
pub(crate) struct Details<R: Registrar> {
    pub(crate) span: Span,
    access: Access,
    pub(crate) uncached: Option<Reason>,
    /// An owned buffer's memory, which outlives its registration.
    pub(crate) allocation: Option<Allocation>,
    pub(crate) process: Process,
    /// Where the slot that holds the entry came from. Only `slot` touches this.
    pub(crate) origin: Option<Origin<R>>,
    accounts: Arc<Accounts<R>>,
}

impl<R: Registrar> Drop for Entry<R> {
    fn drop(&mut self) {
        let Details { process, accounts, .. } = &*self.details;
        // A child shares the parent's descriptors, and would release the parent's registration.
        if process.is_current() {
            // SAFETY: The field is not used again.
            let registration = unsafe { ManuallyDrop::take(&mut self.registration) };
            accounts.registrar.deregister(registration);
        }
    }
}

/// Separate from the entry's `drop`, so that a registrar that panics does not use up the limits.
impl<R: Registrar> Drop for Details<R> {
    fn drop(&mut self) {
        self.accounts.bytes.fetch_sub(self.span.len(), Relaxed);
        // Pairs with the load in `registrations`: a thread that sees this also sees the lower
        // `bytes`.
        self.accounts.registrations.fetch_sub(1, Release);
    }
}

/// Keeps a registration in use, and dereferences to it.
///
/// A registration in use is never evicted. If it is invalidated, or its cache is dropped, it is
/// released with its last guard. A guard borrows nothing, so it can wait in a table of transfers.
pub struct Guard<R: Registrar>(pub(crate) Ref<R>);

impl<R: Registrar> Guard<R> {
    /// The addresses registered, which cover the ones asked for.
    pub fn range(&self) -> Range<usize> {
        self.0.details.span.range()
    }

    /// The rights registered, which include the ones asked for.
    pub fn access(&self) -> Access {
        self.0.details.access
    }

    /// Why this registration serves one look-up only, if it does.
    pub fn uncached(&self) -> Option<Reason> {
        self.0.details.uncached
    }
}

impl<R: Registrar> Deref for Guard<R> {
    type Target = R::Registration;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0.registration
    }
}

impl<R: Registrar> Clone for Guard<R> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Registrar> fmt::Debug for Guard<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field(
                "range",
                &format_args!("{:#x}..{:#x}", self.0.details.span.start, self.0.details.span.end),
            )
            .field("access", &self.access())
            .field("uncached", &self.uncached())
            .finish_non_exhaustive()
    }
}
