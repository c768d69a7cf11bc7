//! A way into a stopped process.

use std::collections::BTreeSet;
use std::io::Write;
use std::ptr;
use std::sync::{Mutex, PoisonError, TryLockError};

use crate::engine::Engine;

/// The addresses of the process's engines.
static ENGINES: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) fn register(engine: &Engine) {
    // Nothing calls it, so only this keeps the linker from dropping it.
    std::hint::black_box(tagwire_dump as unsafe extern "C" fn());
    let address = ptr::from_ref(engine).expose_provenance();
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner).insert(address);
}

pub(super) fn unregister(engine: &Engine) {
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner).remove(&ptr::from_ref(engine).addr());
}

/// Prints every worker's [dump](crate::Worker::dump) to standard error. It is meant for a debugger
/// attached to a rank that seems stuck: `call (void) tagwire_dump_v1()`. The symbol has a version
/// so that one program can link two releases of this crate.
///
/// # Safety
///
/// No thread may be running in a worker, nor stopped in the middle of changing one. A thread that
/// is asleep in a wait is fine.
#[unsafe(export_name = "tagwire_dump_v1")]
pub unsafe extern "C" fn tagwire_dump() {
    let engines = match ENGINES.try_lock() {
        Ok(engines) => engines,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => return,
    };
    let mut text = String::new();
    for &address in engines.iter() {
        // SAFETY: an engine unregisters before it is freed, and the caller promises that it is still.
        let _ = unsafe { &*ptr::with_exposed_provenance::<Engine>(address) }.dump(&mut text);
    }
    let _ = std::io::stderr().write_all(text.as_bytes());
}
