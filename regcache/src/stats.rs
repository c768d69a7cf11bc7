//! Counters.

/// A cache's counters. Every valid look-up is one hit or one miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Look-ups served by an existing registration.
    pub hits: u64,
    /// Look-ups that needed a new registration, whether or not they got one.
    pub misses: u64,
    /// Misses whose registration was not to be kept, for any [`Reason`](crate::Reason).
    pub uncached: u64,
    /// Of those, the ones for [`Reason::Unwatchable`](crate::Reason::Unwatchable).
    pub unwatchable: u64,
    /// Of those, the ones for [`Reason::Changing`](crate::Reason::Changing).
    pub changing: u64,
    /// Idle registrations released to make room.
    pub evictions: u64,
    /// Registrations dropped from the cache because their memory went, or on request.
    pub invalidations: u64,
    /// Times that the cache fell so far behind the kernel's reports that it dropped everything.
    pub overflows: u64,
    /// Registrations ever made.
    pub total_registrations: u64,
    /// The total length of the registrations ever made.
    pub total_bytes: u64,
    /// Registrations that exist now, idle or in use.
    pub registrations: usize,
    /// The total length of the registrations that exist now.
    pub bytes: usize,
}
