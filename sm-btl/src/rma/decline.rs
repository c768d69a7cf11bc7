//! Why a transfer is declined.

use std::collections::TryReserveError;

use btl::{Declined, Note};

use crate::counters::Counters;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DeclineReason {
    Off = 1,
    Denied,
    Namespace,
    Memory,
    Key,
    Fault,
    Gone,
    Exhausted,
}

impl From<TryReserveError> for DeclineReason {
    fn from(_: TryReserveError) -> Self {
        Self::Exhausted
    }
}

impl DeclineReason {
    /// The reasons that hold for every later transfer too. They are told to the peer.
    pub(super) const PERMANENT: [Self; 3] = [Self::Off, Self::Denied, Self::Namespace];

    #[cold]
    pub(super) fn decline(self, counters: &mut Counters) -> Declined {
        *match self {
            Self::Off => &mut counters.declined_off,
            Self::Denied => &mut counters.declined_denied,
            Self::Namespace => &mut counters.declined_namespace,
            Self::Memory => &mut counters.declined_memory,
            Self::Key => &mut counters.declined_key,
            Self::Fault => &mut counters.declined_fault,
            Self::Gone => &mut counters.declined_gone,
            Self::Exhausted => &mut counters.declined_exhausted,
        } += 1;
        let note = Note::new(&[self as u8]).filter(|_| Self::PERMANENT.contains(&self));
        note.as_ref().map(Declined::with_note).unwrap_or_default()
    }
}
