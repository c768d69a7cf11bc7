//! Programs that must not compile, each a small change from this one, which does.
//!
//! ```no_run
//! # use pml::{Any, Rank, Tag};
//! # fn check(worker: pml::Worker) -> pml::Result<()> {
//! let request = worker.irecv((Any, Any), vec![0_u8; 8]);
//! let (_, mut buffer) = request.wait()?;
//! worker.scope(|scope| {
//!     let (_, lent) = scope.irecv((Any, Any), &mut buffer).wait()?;
//!     scope.isend((Rank(0), Tag(0)), lent);
//!     Ok(())
//! })?;
//! drop(buffer);
//! worker.close()
//! # }
//! ```
//!
//! An owned buffer cannot be used while it is in flight.
//!
//! ```compile_fail,E0382
//! # fn check(worker: pml::Worker) {
//! let buffer = vec![0_u8; 8];
//! let request = worker.irecv((pml::Any, pml::Any), buffer);
//! drop(buffer);
//! # }
//! ```
//!
//! A request that could be forgotten cannot borrow its buffer.
//!
//! ```compile_fail,E0597
//! # fn check(worker: pml::Worker) {
//! let mut buffer = vec![0_u8; 8];
//! std::mem::forget(worker.irecv((pml::Any, pml::Any), &mut buffer));
//! # }
//! ```
//!
//! Nor can it own data that moves with it.
//!
//! ```compile_fail,E0277
//! # fn check(worker: pml::Worker) {
//! let request = worker.irecv((pml::Any, pml::Any), [0_u8; 8]);
//! # }
//! ```
//!
//! Shared data cannot be received into.
//!
//! ```compile_fail,E0277
//! # fn check(worker: pml::Worker) {
//! let request = worker.irecv((pml::Any, pml::Any), std::sync::Arc::new([0_u8; 8]));
//! # }
//! ```
//!
//! Nor can a type for which some bytes are invalid.
//!
//! ```compile_fail,E0277
//! # fn check(worker: pml::Worker) {
//! worker.recv((pml::Any, pml::Any), &mut [false; 8]);
//! # }
//! ```
//!
//! A scoped buffer cannot be freed before the scope ends.
//!
//! ```compile_fail,E0597
//! # fn check(worker: pml::Worker) {
//! worker.scope(|scope| {
//!     let mut buffer = vec![0_u8; 8];
//!     scope.irecv((pml::Any, pml::Any), &mut buffer);
//!     Ok(())
//! });
//! # }
//! ```
//!
//! It cannot be lent to two receives, even if the first request is forgotten.
//!
//! ```compile_fail,E0499
//! # fn check(worker: pml::Worker) {
//! let mut buffer = [0_u8; 8];
//! worker.scope(|scope| {
//!     std::mem::forget(scope.irecv((pml::Any, pml::Any), &mut buffer));
//!     scope.irecv((pml::Any, pml::Any), &mut buffer);
//!     Ok(())
//! });
//! # }
//! ```
//!
//! It cannot be changed while it is being sent.
//!
//! ```compile_fail,E0506
//! # fn check(worker: pml::Worker) {
//! let mut data = [0_u8; 8];
//! worker.scope(|scope| {
//!     scope.isend((pml::Rank(0), pml::Tag(0)), &data);
//!     data[0] = 1;
//!     Ok(())
//! });
//! # }
//! ```
//!
//! A scoped request cannot leave its scope.
//!
//! ```compile_fail
//! # fn check(worker: pml::Worker) {
//! let mut buffer = [0_u8; 8];
//! let request = worker.scope(|scope| Ok(scope.irecv((pml::Any, pml::Any), &mut buffer)));
//! # }
//! ```
//!
//! A worker cannot be closed under a request.
//!
//! ```compile_fail,E0505
//! # fn check(worker: pml::Worker) {
//! let request = worker.irecv((pml::Any, pml::Any), vec![0_u8; 8]);
//! worker.close();
//! request.wait();
//! # }
//! ```
//!
//! Its requests cannot go to another thread.
//!
//! ```compile_fail,E0277
//! # fn check(worker: pml::Worker) {
//! let request = worker.irecv((pml::Any, pml::Any), vec![0_u8; 8]);
//! std::thread::scope(|scope| drop(scope.spawn(|| request.wait())));
//! # }
//! ```
