//! What each protocol provides to [`Client`](crate::Client).

use std::fmt;
use std::panic::RefUnwindSafe;

use crate::Result;

/// A conversation with a process manager. Keys and ranks are checked before they get here.
pub(crate) trait Manager: fmt::Debug + Send {
    fn protocol(&self) -> &'static str;
    fn position(&self) -> Position;
    fn appnum(&self) -> Option<u32>;
    fn launcher_pid(&self) -> Option<u32>;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;
    fn fence(&mut self) -> Result<()>;
    fn get(&mut self, rank: u32, key: &str) -> Result<Option<Vec<u8>>>;
    fn notices(&self) -> Box<dyn Notices>;
    fn finalize(&mut self) -> Result<()>;
}

/// The requests that any thread or signal handler may make, while the conversation goes on.
pub(crate) trait Notices: Send + Sync + RefUnwindSafe {
    /// Returns whether the manager was told.
    fn abort(&self, status: i32, message: &str) -> bool;
    fn leaving(&self, _panicking: bool) {}
}

/// This process's rank, and the size of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) rank: u32,
    pub(crate) size: u32,
}

impl Position {
    /// `None` if a job of `size` has no such rank.
    pub(crate) fn new(rank: u32, size: u32) -> Option<Self> {
        (rank < size).then_some(Self { rank, size })
    }
}

/// What a request waits for, in the words that its errors use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Awaited<'a> {
    Greeting,
    Put { key: &'a str },
    Fence { size: u32 },
    Get { rank: u32, key: &'a str },
    Finalize,
}

impl fmt::Display for Awaited<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Greeting => write!(f, "admission to the job"),
            Self::Put { key } => write!(f, "{key:?} to be stored"),
            Self::Fence { size } => write!(f, "all {size} ranks to reach the fence"),
            Self::Get { rank, key } => write!(f, "rank {rank}'s {key:?}"),
            Self::Finalize => write!(f, "permission to leave the job"),
        }
    }
}
