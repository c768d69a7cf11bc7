//! Why a collective failed.

use std::fmt;

use pml::Rank;

/// The result of a collective.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong on the rank at fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// It died, or cannot be reached.
    Lost,
    /// It closed its worker.
    Closed,
    /// It was sent more than it had room for.
    Truncated,
    /// Its counts, root or collective differ from another rank's, or its buffers from each other.
    Mismatch,
    /// It named a rank that the group does not have.
    InvalidRank,
    /// It had no memory for scratch space or for a message.
    OutOfMemory,
    /// Its buffer could not be read or written, or its operator panicked.
    Buffer,
    /// It [revoked](crate::Group::revoke) the group.
    Revoked,
    /// Its worker refused a call or a message for another reason.
    Other,
    /// It [abstained](crate::Collective::abstain) with this code, which is below 32.
    Abstained(u8),
}

impl Cause {
    const PLAIN: [Self; 9] = [
        Self::Lost,
        Self::Closed,
        Self::Truncated,
        Self::Mismatch,
        Self::InvalidRank,
        Self::OutOfMemory,
        Self::Buffer,
        Self::Revoked,
        Self::Other,
    ];

    /// Its code in a message, which is below 64.
    pub(crate) fn to_bits(self) -> u32 {
        match self {
            Self::Abstained(code) => 32 + u32::from(code % 32),
            plain => Self::PLAIN.iter().take_while(|&&it| it != plain).count() as u32,
        }
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        match bits.checked_sub(32) {
            Some(code) => Self::Abstained(code as u8),
            None => Self::PLAIN.get(bits as usize).copied().unwrap_or(Self::Other),
        }
    }
}

/// All that other ranks hear of a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fault {
    /// The rank at fault, in the job.
    pub(crate) rank: Rank,
    pub(crate) cause: Cause,
    pub(crate) revokes: bool,
}

/// Why a collective failed. It names the rank at fault, which may be this one. If counts disagree,
/// that is the rank that noticed.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Details {
    fault: Fault,
    /// What only the rank that noticed knows.
    message: Option<String>,
}

impl Error {
    /// The rank at fault, by its number in the job.
    pub fn rank(&self) -> Rank {
        self.0.fault.rank
    }

    /// What went wrong there.
    pub fn cause(&self) -> Cause {
        self.0.fault.cause
    }

    /// Whether the group is revoked, so that its later collectives fail too. Its survivors can
    /// [shrink](crate::Group::shrink) it. After any other error the next collective works.
    pub fn is_revoked(&self) -> bool {
        self.0.fault.revokes
    }

    pub(crate) fn fault(&self) -> Fault {
        self.0.fault
    }

    /// An error of rank `me` that spoils one collective.
    #[cold]
    pub(crate) fn local(me: Rank, cause: Cause, message: impl ToString) -> Self {
        let fault = Fault { rank: me, cause, revokes: false };
        Self(Box::new(Details { fault, message: Some(message.to_string()) }))
    }

    /// An error of the worker of rank `me`.
    #[cold]
    pub(crate) fn of_worker(me: Rank, error: &pml::Error) -> Self {
        use pml::Error::*;
        let cause = match error {
            PeerFailed { .. } | Unreachable { .. } => Cause::Lost,
            PeerClosed { .. } | Closed => Cause::Closed,
            OutOfMemory => Cause::OutOfMemory,
            Truncated { .. } => Cause::Truncated,
            Buffer { .. } | Convertor { .. } | Aborted { .. } => Cause::Buffer,
            _ => Cause::Other,
        };
        match error {
            // The convertors are this crate's, so the program has none to be told of.
            Convertor { message, .. } => Self::local(me, cause, message),
            _ => Self::local(error.rank().unwrap_or(me), cause, error),
        }
    }

    pub(crate) fn revoking(mut self) -> Self {
        self.0.fault.revokes = true;
        self
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self(Box::new(Details { fault, message: None }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fault { rank, cause, revokes } = self.0.fault;
        match (&self.0.message, cause) {
            (Some(message), _) => f.write_str(message),
            (_, Cause::Lost) => write!(f, "lost {rank}"),
            (_, Cause::Closed) => write!(f, "{rank} has closed"),
            (_, Cause::Truncated) => write!(f, "{rank} had too little room for what it was sent"),
            (_, Cause::Mismatch) => write!(f, "{rank} found that counts or collectives disagree"),
            (_, Cause::InvalidRank) => write!(f, "{rank} named a rank outside the group"),
            (_, Cause::OutOfMemory) => write!(f, "{rank} ran out of memory"),
            (_, Cause::Buffer) => write!(f, "a buffer or the operator of {rank} failed"),
            (_, Cause::Revoked) => write!(f, "{rank} revoked the group"),
            (_, Cause::Other) => write!(f, "the worker of {rank} failed"),
            (_, Cause::Abstained(_)) => write!(f, "{rank} could not do its part"),
        }?;
        f.write_str(if revokes { "; no more collectives can run in this group" } else { "" })
    }
}

/// This is what `main` prints when it returns the error, so it reads like the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?} on {})", self.cause(), self.rank())
    }
}

impl std::error::Error for Error {}
