//! The life of a connection, which nothing that a peer sends may upset.

use btl::{Event, Limits};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Down,
    Up(Limits),
    Over,
}

impl Life {
    /// Checks that `event` may come now, and notes it.
    pub fn note(&mut self, event: &Event<'_>) {
        *self = match (*self, event) {
            (Self::Down, Event::Unreachable { .. }) => Self::Down,
            (Self::Down, &Event::Connected { limits, .. }) => {
                assert!(limits.max_message >= Limits::MIN_MESSAGE, "{limits:?}");
                assert!((1..=limits.max_message).contains(&limits.fragment), "{limits:?}");
                Self::Up(limits)
            }
            (Self::Up(limits), Event::Message { .. }) => Self::Up(limits),
            (Self::Up(_), Event::Closed { .. } | Event::Failed { .. }) => Self::Over,
            (life, Event::Progress) => life,
            (life, event) => panic!("{event:?} came while the connection was {life:?}"),
        };
    }
}
