//! The public interface: the same rules under every protocol.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::ancestors::{Ancestor, ancestors};
use crate::detect::{self, Launch};
use crate::manager::Manager;
use crate::pmi1::Pmi1;
use crate::pmix::Pmix;
use crate::{Error, Notifier, Result};

/// Leaves room for a rank and a piece number within the 63 bytes of a PMI-1 key.
const MAX_KEY: usize = 40;

/// Settings for [`Client::from_env`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The longest wait for any one answer from the manager, and so for the slowest rank to reach
    /// a fence. Five minutes by default; [`Duration::MAX`] waits for ever.
    pub timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(300) }
    }
}

/// This process's membership of a parallel job.
///
/// Dropping it finalizes, unless the thread is panicking: the manager then sees a rank that left
/// without finalizing, and ends the job.
#[derive(Debug)]
pub struct Client {
    manager: Box<dyn Manager>,
    notifier: Notifier,
    published: HashSet<String>,
    /// Why the manager can no longer be asked, once that is so.
    closed: Option<String>,
}

static_assertions::assert_impl_all!(Client: Send);
static_assertions::assert_impl_all!(Error: Send, Sync);

impl Client {
    /// Joins the job that the launcher's environment variables describe, or returns `None` if
    /// this process was started alone.
    ///
    /// # Errors
    ///
    /// [`Error::NoManager`] if this is one of several tasks started without a process manager,
    /// and [`Error::AlreadyJoined`] on every call after the first.
    pub fn from_env(config: &Config) -> Result<Option<Self>> {
        // A launcher makes one connection for each process.
        static CALLED: AtomicBool = AtomicBool::new(false);
        if CALLED.swap(true, Ordering::Relaxed) {
            return Err(Error::AlreadyJoined);
        }
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let timeout = config.timeout;
        let client = match detect::launch(&variable, ancestors().map(Ancestor::read))? {
            Launch::Alone => return Ok(None),
            Launch::Socket { socket, position } => {
                Self::new(Pmi1::over(socket, position, timeout)?)
            }
            Launch::Port { address, id } => Self::new(Pmi1::dial(&address, id, timeout)?),
            Launch::Pmix => Self::new(Pmix::init(timeout)?),
        };
        client.notifier.announce_exit();
        Ok(Some(client))
    }

    pub(crate) fn new(manager: impl Manager + 'static) -> Self {
        let notifier = Notifier::new(manager.notices());
        Self { manager: Box::new(manager), notifier, published: HashSet::new(), closed: None }
    }

    /// This process's rank, from 0 to `size() - 1`.
    pub fn rank(&self) -> u32 {
        self.manager.position().rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.manager.position().size
    }

    /// Which of the job's programs this process runs, counted from 0: under
    /// `mpiexec -n 1 a : -n 2 b` it is 0 for `a` and 1 for `b`. This is MPI's `MPI_APPNUM`. It is
    /// `None` if the launcher does not say, as under `srun --mpi=pmi2`.
    pub fn appnum(&self) -> Option<u32> {
        self.manager.appnum()
    }

    /// The protocol in use: `"PMI-1"` or `"PMIx"`.
    pub fn protocol(&self) -> &'static str {
        self.manager.protocol()
    }

    /// The ancestor of this process that started the job's ranks on this host, if known. It is
    /// never process 1, so naming it to `PR_SET_PTRACER` does not open this process to everyone.
    pub fn launcher_pid(&self) -> Option<u32> {
        self.manager.launcher_pid()
    }

    /// Publishes `value` under this rank and `key`. It can be read after the next [`fence`].
    ///
    /// A key is 1 to 40 ASCII letters, digits and `.-_:/`, and each rank can put it once.
    ///
    /// [`fence`]: Self::fence
    pub fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_key(key)?;
        if self.published.contains(key) {
            return Err(Error::DuplicateKey(key.to_owned()));
        }
        self.ask(|manager| manager.put(key, value))?;
        self.published.insert(key.to_owned());
        Ok(())
    }

    /// Waits until every rank has called `fence`, and makes all that they put readable.
    pub fn fence(&mut self) -> Result<()> {
        self.ask(|manager| manager.fence())
    }

    /// Fetches what `rank` put under `key` before a fence. `rank` takes no part in this.
    pub fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        check_key(key)?;
        if rank >= self.size() {
            return Err(Error::NoSuchRank { rank, size: self.size() });
        }
        self.ask(|manager| manager.get(rank, key))?
            .ok_or_else(|| Error::NotFound { rank, key: key.to_owned() })
    }

    /// Asks the manager to end every rank and exit with `status`.
    ///
    /// This may return before the manager acts, and the manager may be gone, so the caller should
    /// go on to exit with the same status. Not every manager shows `message`.
    pub fn abort(&mut self, status: i32, message: &str) {
        // Tried even after a time-out, which is when a job most needs ending. If it fails, the
        // caller's exit is all that is left to tell the manager.
        self.notifier.abort(status, message);
        self.closed = Some("the job was aborted".to_owned());
    }

    /// A way to abort from another thread or a signal handler, while this client is in use.
    pub fn notifier(&self) -> Notifier {
        self.notifier.clone()
    }

    /// Tells the manager that this rank is leaving in good order. It waits for no other rank.
    pub fn finalize(mut self) -> Result<()> {
        self.leave()
    }

    fn leave(&mut self) -> Result<()> {
        self.notifier.set_finalized();
        let result = self.ask(|manager| manager.finalize());
        self.closed = Some("this rank left the job".to_owned());
        result
    }

    fn ask<T>(&mut self, request: impl FnOnce(&mut dyn Manager) -> Result<T>) -> Result<T> {
        if let Some(reason) = &self.closed {
            return Err(Error::Closed(reason.clone()));
        }
        request(self.manager.as_mut()).inspect_err(|error| {
            if error.ends_the_conversation() {
                self.closed = Some(error.to_string());
            }
        })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Whatever ends the scope of a client may be an error that has not been reported yet.
        self.notifier.leaving();
        if !std::thread::panicking() {
            // Whoever wants the error calls `finalize`.
            let _ = self.leave();
        }
    }
}

fn check_key(key: &str) -> Result<()> {
    let portable = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:/".contains(&byte);
    if (1..=MAX_KEY).contains(&key.len()) && key.bytes().all(portable) {
        Ok(())
    } else {
        Err(Error::InvalidKey(key.to_owned()))
    }
}
