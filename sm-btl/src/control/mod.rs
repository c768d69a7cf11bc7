//! The control sockets. They carry hellos and wake-ups, never messages.

pub(crate) mod sockets;
pub(crate) mod waker;
