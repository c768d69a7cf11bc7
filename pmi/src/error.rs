//! What can go wrong.

use std::io;
use std::time::Duration;

/// The result of a call to the process manager.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not be joined, or a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// [`Client::from_env`](crate::Client::from_env) was called before.
    #[error("a process can join its job only once, and this one has already tried")]
    AlreadyJoined,

    /// Several tasks were started, with nothing to introduce them to each other.
    #[error(
        "this process is one of {tasks} tasks ({variable}={tasks}) but has no process manager to \
         find the others; {advice}"
    )]
    #[non_exhaustive]
    NoManager {
        /// The environment variable that gave the launch away.
        variable: &'static str,
        /// How many tasks were started.
        tasks: u32,
        /// How to launch instead.
        advice: &'static str,
    },

    /// One of the launcher's environment variables is missing or unusable.
    #[error("the launcher's variable {variable} {problem}")]
    #[non_exhaustive]
    Environment {
        /// The variable's name.
        variable: &'static str,
        /// What is wrong with it.
        problem: String,
    },

    /// The launcher speaks PMIx, and libpmix could not be loaded.
    #[error(
        "the launcher speaks PMIx, but libpmix cannot be loaded ({0}); install it, or add its \
         folder to LD_LIBRARY_PATH"
    )]
    Library(String),

    /// The manager did not answer in time. At a fence, this means that a rank is missing.
    #[error("gave up after {after:?} waiting for {awaited}")]
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        awaited: String,
        /// How long for.
        after: Duration,
    },

    /// The manager died or cannot be reached.
    #[error("lost the process manager while waiting for {awaited}: {cause}")]
    #[non_exhaustive]
    Disconnected {
        /// What was waited for.
        awaited: String,
        /// How the loss showed.
        cause: io::Error,
    },

    /// The manager answered with a failure.
    #[error("the process manager reported a failure while we waited for {awaited}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// What was waited for.
        awaited: String,
        /// The manager's own words.
        reason: String,
    },

    /// The manager's answer made no sense.
    #[error("the process manager sent {answer} while we waited for {awaited}")]
    #[non_exhaustive]
    Protocol {
        /// What was waited for.
        awaited: String,
        /// What came instead.
        answer: String,
    },

    /// An earlier failure or an abort ended the conversation with the manager.
    #[error("the connection to the process manager ended earlier: {0}")]
    Closed(String),

    /// The rank published no such key before the last fence.
    #[error("rank {rank} published no {key:?} before the last fence")]
    #[non_exhaustive]
    NotFound {
        /// The rank asked about.
        rank: u32,
        /// The key asked for.
        key: String,
    },

    /// The job has no such rank.
    #[error("there is no rank {rank} in a job of {size}")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank asked about.
        rank: u32,
        /// The job's size.
        size: u32,
    },

    /// The key is one that not every manager can carry.
    #[error("the key {0:?} is not 1 to 40 ASCII letters, digits and `.-_:/`")]
    InvalidKey(String),

    /// This rank has put the key before.
    #[error("this rank has already put {0:?}; each key can be put once")]
    DuplicateKey(String),

    /// The system refused the thread or descriptor needed to talk to the manager.
    #[error("out of resources for talking to the process manager: {0}")]
    Resources(io::Error),
}

impl Error {
    /// Whether requests and answers may be out of step from here on.
    pub(crate) fn ends_the_conversation(&self) -> bool {
        matches!(self, Self::Timeout { .. } | Self::Disconnected { .. } | Self::Protocol { .. })
    }
}
