//! What matching compares.

use std::fmt;

/// The fields of a message that a receive can ask for.
// The context and the tag come first, as in most match headers, so that they move as one word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Envelope {
    /// A space of tags, such as a communicator. No wildcard reaches into another.
    pub context: u32,
    /// The sender's label for the message.
    pub tag: u32,
    /// The sender.
    pub rank: u32,
}

impl Envelope {
    /// This envelope with zero in the fields that `shape` leaves open.
    #[inline]
    pub(crate) fn masked(self, shape: Shape) -> Self {
        Self {
            context: self.context,
            rank: if shape.any_source() { 0 } else { self.rank },
            tag: if shape.any_tag() { 0 } else { self.tag },
        }
    }
}

impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "context {}, rank {}, tag {}", self.context, self.rank, self.tag)
    }
}

/// The envelopes that a receive or a probe accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pattern {
    /// Zero in each field that `shape` leaves open.
    pub(crate) key: Envelope,
    pub(crate) shape: Shape,
}

impl Pattern {
    /// A pattern in `context`. `None` accepts any source or tag.
    #[inline]
    pub fn new(context: u32, source: Option<u32>, tag: Option<u32>) -> Self {
        let key = Envelope { context, rank: source.unwrap_or(0), tag: tag.unwrap_or(0) };
        Self { key, shape: Shape(u8::from(source.is_none()) | u8::from(tag.is_none()) << 1) }
    }

    /// The same pattern in another context.
    #[inline]
    #[must_use]
    pub const fn in_context(mut self, context: u32) -> Self {
        self.key.context = context;
        self
    }

    /// The least envelope that it accepts, which has zero for each wildcard.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        self.key
    }

    /// The source, unless it accepts any.
    #[inline]
    pub fn source(&self) -> Option<u32> {
        (!self.shape.any_source()).then_some(self.key.rank)
    }

    /// The tag, unless it accepts any.
    #[inline]
    pub fn tag(&self) -> Option<u32> {
        (!self.shape.any_tag()).then_some(self.key.tag)
    }

    /// Whether a message with `envelope` matches.
    #[inline(always)]
    pub fn accepts(&self, envelope: Envelope) -> bool {
        self.key.context == envelope.context
            && (self.key.tag == envelope.tag || self.shape.any_tag())
            && (self.key.rank == envelope.rank || self.shape.any_source())
    }
}

/// Which fields of a pattern are wildcards.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape(u8);

impl Shape {
    pub(crate) const EXACT: Self = Self(0);
    pub(crate) const ALL: [Self; 4] = [Self(0), Self(1), Self(2), Self(3)];

    #[inline]
    fn any_source(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    fn any_tag(self) -> bool {
        self.0 & 2 != 0
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        usize::from(self.0 & 3)
    }
}
