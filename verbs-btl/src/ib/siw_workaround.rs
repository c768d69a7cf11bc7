//! Works around a fault of Soft-iWARP.
//!
//! The kernel gives each queue of a context the first free range of mapping offsets. The driver's
//! library takes the offset 0x90000 for an error, and so refuses any queue that lands there. One
//! large queue, made before all others, covers that offset for as long as the context is in use.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{CompletionChannel, Cq, Device};

const SIW_VENDOR: u32 = 0x62_6d74;

/// At 32 bytes each, 1 MiB.
const ENTRIES: u32 = 32_768;

/// Each context's queue. librdmacm's contexts belong to the whole process, so these must too.
static QUEUES: Mutex<Vec<(usize, Weak<Cq>)>> = Mutex::new(Vec::new());

/// A share of a context's covering queue.
pub(super) struct SiwWorkaround(Option<Arc<Cq>>);

impl SiwWorkaround {
    /// `None` on any other driver.
    pub(super) fn of(device: &Device) -> io::Result<Option<Self>> {
        if device.attributes()?.vendor_id != SIW_VENDOR {
            return Ok(None);
        }
        let context = device.context.addr().get();
        let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|(_, queue)| queue.strong_count() > 0);
        let known = queues.iter().find(|(owner, _)| *owner == context);
        if let Some(queue) = known.and_then(|(_, queue)| queue.upgrade()) {
            return Ok(Some(Self(Some(queue))));
        }
        let queue = Cq::new(&CompletionChannel::new(device)?, ENTRIES)?;
        queues.push((context, Arc::downgrade(&queue)));
        Ok(Some(Self(Some(queue))))
    }
}

impl Drop for SiwWorkaround {
    fn drop(&mut self) {
        // The next one must not be made until this one's offsets are free.
        let _queues = QUEUES.lock();
        self.0 = None;
    }
}
