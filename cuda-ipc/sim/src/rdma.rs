//! GPUDirect RDMA. A dma-buf is a file that a simulated network card can map.

use std::os::fd::IntoRawFd;

use crate::backing::{Backing, page};
use crate::memory::Kind;
use crate::state::*;

/// Stricter than the driver: it exports whole allocations only, and only with `SYNC_MEMOPS` set.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    fd: Out<'_, i32>,
    start: usize,
    len: usize,
    kind: u32,
    flags: u64,
) -> u32 {
    call("cuMemGetHandleForAddressRange", |sim| {
        let ((context, _), ordered) = (sim.current()?, sim.settings.ordered);
        ensure(sim.settings.dma_buf, NOT_SUPPORTED)?;
        ensure(kind == 1 && flags == 0 && (start | len).is_multiple_of(page()), INVALID_VALUE)?;
        let (_, block) = sim.blocks.range_mut(start..start + page()).next().ok_or(INVALID_VALUE)?;
        ensure(block.backing.data_len == len && block.synchronous, INVALID_VALUE)?;
        ensure(matches!(block.kind, Kind::Plain), INVALID_VALUE)?;
        ensure(block.context == context, INVALID_CONTEXT)?;

        let memory = &block.backing;
        let seen = if ordered {
            memory
        } else {
            block.window.get_or_insert_with(|| {
                let window = Backing::new(len, block.id);
                window.copy_from(memory);
                window
            })
        };
        answer(fd, seen.file.try_clone().expect("a descriptor").into_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) -> u32 {
    call("cuFlushGPUDirectRDMAWrites", |sim| {
        let (context, _) = sim.current()?;
        ensure(target == 0 && matches!(scope, 100 | 200), INVALID_VALUE)?;
        ensure(sim.settings.flush, NOT_SUPPORTED)?;
        for block in sim.blocks.values().filter(|block| block.context == context) {
            block.window.iter().for_each(|window| block.backing.copy_from(window));
        }
        Ok(())
    })
}
