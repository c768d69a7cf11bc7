//! What can go wrong in a transport.

use std::{fmt, io};

/// The result of a transport's operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, in words that say what failed and, where known, what to change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(
    // Boxed, so that the events and results of the fast path stay small.
    Box<(ErrorKind, String)>,
);

/// The kinds of [`Error`] that a caller may want to tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This host lacks the library, device or feature.
    Unsupported,
    /// A setting or an address makes no sense.
    Invalid,
    /// Memory, descriptors or another resource ran out.
    Exhausted,
    /// There is no working path to the peer.
    Unreachable,
    /// The peer died, fell silent or cut the connection.
    Lost,
    /// The peer sent something that breaks the protocol.
    Protocol,
    /// The operating system or a driver failed in some other way.
    System,
}

impl Error {
    /// An error of `kind` that reads as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new((kind, message.into())))
    }

    /// The operating system's `error` while `doing` something, such as "creating a socket".
    #[cold]
    pub fn os(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        use rustix::io::Errno;
        let error = error.into();
        let (kind, advice) = match Errno::from_io_error(&error) {
            Some(Errno::MFILE) => (ErrorKind::Exhausted, "; raise `ulimit -n`"),
            Some(Errno::NFILE | Errno::NOMEM | Errno::NOSPC | Errno::NOBUFS) => {
                (ErrorKind::Exhausted, "")
            }
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format!("{doing}: {error}{advice}"))
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

/// Why a message was not accepted. Nothing was consumed, and no fill closure ran.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// There is no room now. Poll, then try again.
    Busy,
    /// The message is longer than [`Limits::max_message`](crate::Limits::max_message).
    TooLong,
    /// The connection is not up yet, or has ended. An event says which, now or at a later poll.
    NotConnected,
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "the transport has no room now",
            Self::TooLong => "the message is longer than the transport's limit",
            Self::NotConnected => "the peer is not connected",
        })
    }
}

impl std::error::Error for SendError {}
