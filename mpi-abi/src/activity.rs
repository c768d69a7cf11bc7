//! What a request can stand for, apart from sends, receives and the program's own operations.

use crate::abi::*;
use crate::error::{Result, error};

/// Such as a non-blocking collective. It has an empty status, and cannot be cancelled. Whether it
/// is over changes only when some operation of the worker ends.
pub(crate) trait Activity {
    /// `None` while a persistent one is inactive. It makes no progress.
    fn is_over(&self) -> Option<bool>;

    /// How one that is over went. It may be asked more than once.
    fn outcome(&self) -> Result<()>;

    /// Ends one that is over, and says whether it is persistent, and so can start again.
    fn finish(&self) -> bool {
        false
    }

    fn start(&self) -> Result<()> {
        Err(error!(MPI_ERR_REQUEST, "the request is not persistent"))
    }

    /// For when the program frees its request, which it may not if this fails.
    fn abandon(&self) -> Result<()> {
        match self.is_over() {
            None => Ok(()),
            Some(true) => self.outcome(),
            Some(false) => {
                Err(error!(MPI_ERR_REQUEST, "a collective must be completed, not freed"))
            }
        }
    }
}
