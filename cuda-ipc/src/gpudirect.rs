//! Letting a network card read and write device memory.

use std::os::fd::{FromRawFd, OwnedFd};

use btl::{DmaBuf, Error, ErrorKind, Result};
use cudarc::driver::sys::{
    CUflushGPUDirectRDMAWritesScope, CUflushGPUDirectRDMAWritesTarget, CUmemRangeHandleType,
};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::driver::Driver;
use crate::gpu::Gpu;
use crate::pointer::Prepared;

/// A dma-buf for `memory`, or `None` if the card should try the peer-memory module.
pub(crate) fn export(driver: &Driver, gpu: &Gpu, memory: &Prepared) -> Result<Option<DmaBuf>> {
    if !memory.is_plain {
        return Err(unavailable("the memory is managed, or from a pool or a virtual mapping"));
    }
    if gpu.needs_flush && !gpu.can_flush {
        return Err(unavailable("the GPU can neither order nor flush a network card's writes"));
    }
    match gpu.has_dma_buf.then(|| dma_buf(driver, memory)) {
        Some(Ok(dma_buf)) => Ok(Some(dma_buf)),
        _ if gpu.has_peer_memory => Ok(None),
        Some(Err(error)) => Err(unavailable(&error.to_string())),
        None => Err(unavailable("the GPU supports neither dma-buf nor peer memory")),
    }
}

pub(crate) fn unavailable(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("no GPUDirect RDMA: {why}"))
}

fn dma_buf(driver: &Driver, memory: &Prepared) -> Result<DmaBuf> {
    // A small allocation starts and ends inside a page of the driver's larger block.
    let (allocation, page) = (memory.located.allocation, rustix::param::page_size());
    let base = allocation.base / page * page;
    let len = (allocation.base + allocation.len).next_multiple_of(page) - base;

    let _current = memory.enter()?;
    let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let mut fd = -1;
    // SAFETY: the call writes one descriptor, which is new and ours to close.
    let fd = unsafe {
        driver.cuMemGetHandleForAddressRange((&raw mut fd).cast(), base as u64, len, kind, 0)?;
        OwnedFd::from_raw_fd(fd)
    };
    fcntl_setfd(&fd, FdFlags::CLOEXEC).map_err(|error| Error::os("keeping a dma-buf", error))?;
    Ok(DmaBuf::new(fd, base, len))
}

/// Waits until the GPU sees what network cards have written to the context of `memory`.
pub(crate) fn flush(driver: &Driver, memory: &Prepared) -> Result<()> {
    use CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
    use CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;
    let _current = memory.enter()?;
    // SAFETY: the call takes no pointer.
    Ok(unsafe { driver.cuFlushGPUDirectRDMAWrites(CURRENT, OWNER) }?)
}
