//! The handles that this side has given out.

use std::collections::TryReserveError;

use btl::Allocation;
use cudarc::driver::sys::CUipcMemHandle;

use super::key::{Extent, Frees};
use crate::driver::{Driver, Result};
use crate::pointer::{Located, Prepared};
use crate::table::Table;

/// Exporting a new allocation checks this many older ones, which costs about as much as one open.
const REMEMBERED: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Exports {
    /// By buffer id.
    handles: Table<u64, (Allocation, [u8; 64])>,
    pub(super) frees: Frees,
}

impl Exports {
    /// Makes room to remember one more.
    pub(super) fn reserve(&mut self) -> Result<(), TryReserveError> {
        self.handles.reserve(usize::from(self.handles.len() < REMEMBERED))
    }

    /// The handle of `memory`, which is plain.
    pub(super) fn handle(&mut self, driver: &Driver, memory: &Prepared) -> Result<[u8; 64]> {
        let allocation = memory.located.allocation;
        if let Some(&(_, handle)) = self.handles.get(&allocation.id) {
            return Ok(handle);
        }
        self.sweep(driver);
        let _current = memory.enter()?;
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the call writes one handle.
        unsafe { driver.cuIpcGetMemHandle(&mut handle, allocation.base as u64) }?;
        let handle = bytemuck::cast(handle.reserved);
        // It has been reserved, or the sweep has made room.
        let _ = self.handles.get_or_insert(allocation.id, (allocation, handle));
        Ok(handle)
    }

    /// Finds out what the program has freed, which it has most likely done when it allocates.
    fn sweep(&mut self, driver: &Driver) {
        self.handles.retain(|(_, (old, _))| {
            let live = Located::at(driver, old.base).is_ok_and(|now| now.allocation == *old);
            if !live {
                let latest = Extent::new(old.base, old.len);
                self.frees = Frees { count: self.frees.count + 1, latest };
            }
            live
        });
        if self.handles.len() == REMEMBERED {
            self.handles.remove_first();
        }
    }
}
