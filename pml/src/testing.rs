//! Runs an ordinary `#[test]` as a job of several processes, with no launcher.
//!
//! ```no_run
//! use pml::{Rank, Tag};
//!
//! #[test]
//! fn each_rank_hears_from_its_neighbour() {
//!     pml::testing::on_processes(4, |worker| {
//!         let (me, mut heard) = (worker.rank().0, [0]);
//!         let (next, previous) = (Rank((me + 1) % 4), Rank((me + 3) % 4));
//!         worker.send_recv((next, Tag(0)), &[me], (previous, Tag(0)), &mut heard)?;
//!         assert_eq!(heard, [previous.0]);
//!         Ok(())
//!     });
//! }
//! # fn main() {}
//! ```

use btl::harness::{Process, processes};

use crate::{Builder, Rank, Result, Worker};

/// Runs `body` in `size` processes, each with its rank's worker, and panics if any of them
/// panics, returns an error, fails to close or hangs. [`processes`] says how.
pub fn on_processes(size: u32, body: impl FnOnce(&Worker) -> Result<()>) {
    processes(size, |me| {
        let run = || {
            let worker = join(Builder::from_env()?, me)?;
            body(&worker)?;
            worker.close()
        };
        run().unwrap_or_else(|error| panic!("{error}"));
    });
}

/// Makes the worker of one of the [`processes`], all of which must call this.
pub fn join(builder: Builder, me: &Process) -> Result<Worker> {
    let unconnected = builder.open(Rank(me.rank()), me.size())?;
    let addresses = me.all_gather(unconnected.address());
    unconnected.connect(addresses)
}
