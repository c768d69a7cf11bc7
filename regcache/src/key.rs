//! What makes a registration fit for a look-up.

use crate::Access;
use crate::span::Span;

/// What keeps a registration from going stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It belongs to a `Buffer`.
    Owned = 0b011,
    /// The kernel or the caller invalidates it.
    Plain = 0b001,
    /// Look-ups compare its id.
    Validated = 0b100,
}

/// What a registration offers, or what a look-up needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheKey {
    pub(crate) span: Span,
    pub(crate) access: Access,
    pub(crate) kind: Kind,
    /// Zero unless `kind` is `Validated`.
    pub(crate) id: u64,
}

impl CacheKey {
    /// Kind and rights as one set of bits, of which an offer must have all that are needed.
    /// An owned registration thus serves a plain look-up, but not the reverse.
    #[inline]
    pub(crate) fn class(&self) -> u64 {
        (self.kind as u64) << 32 | u64::from(self.access.bits())
    }

    #[inline]
    pub(crate) fn accepts_class(&self, class: u64) -> bool {
        self.class() & !class == 0
    }

    #[inline]
    pub(crate) fn accepts(&self, span: Span, class: u64, id: u64) -> bool {
        span.covers(self.span) && self.accepts_class(class) && self.id == id
    }

    /// What to register for this need: whole pages, if it is for ordinary memory.
    pub(crate) fn rounded(self) -> Self {
        if self.kind == Kind::Plain { Self { span: self.span.pages(), ..self } } else { self }
    }

    pub(crate) fn serves(&self, need: &Self) -> bool {
        need.accepts(self.span, self.class(), self.id)
    }
}
