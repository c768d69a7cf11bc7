//! Allocating and freeing.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use crate::backing::{Backing, map, page};
use crate::ipc::Import;
use crate::state::*;

/// The unit in which the driver maps and shares memory.
pub(crate) const GRANULE: usize = 2 << 20;
const CAPACITY: usize = 16 << 30;

/// The device addresses, which the host cannot touch.
pub(crate) struct Space {
    pub(crate) all: Range<usize>,
    /// Lengths by first address.
    taken: BTreeMap<usize, usize>,
}

impl Default for Space {
    fn default() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the address is not fixed.
        let start = unsafe { map(CAPACITY, libc::PROT_NONE, flags, -1) };
        Self { all: start..start + CAPACITY, taken: BTreeMap::new() }
    }
}

impl Space {
    /// The lowest free range, so that addresses come back at once. Small ones start inside a page.
    pub(crate) fn take(&mut self, len: usize) -> Result<usize> {
        const OUT_OF_MEMORY: u32 = 2;
        let (align, skew) = if len < GRANULE / 2 { (page(), 512) } else { (GRANULE, 0) };
        let mut base = self.all.start.next_multiple_of(GRANULE) + skew;
        for (&start, &taken) in &self.taken {
            if base.saturating_add(len) > start / page() * page() {
                base = base.max((start + taken).next_multiple_of(align) + skew);
            }
        }
        ensure(base.saturating_add(len) <= self.all.end, OUT_OF_MEMORY)?;
        self.taken.insert(base, len);
        Ok(base)
    }

    /// The range taken that holds `address`.
    pub(crate) fn around(&self, address: usize) -> Option<(usize, usize)> {
        let (&start, &len) = self.taken.range(..=address).next_back()?;
        (address < start + len).then_some((start, len))
    }
}

pub(crate) enum Kind {
    Plain,
    Pool,
    Managed,
    /// One mapping inside a virtual reservation.
    Segment {
        accessible: bool,
    },
    Import(Import),
}

pub(crate) struct Block {
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    pub(crate) id: usize,
    /// Zero for pool and virtual memory.
    pub(crate) context: usize,
    pub(crate) gpu: usize,
    pub(crate) synchronous: bool,
    pub(crate) backing: Backing,
    /// Where the first byte lies in the backing, which starts on a page boundary.
    pub(crate) skew: usize,
    /// The memory as a network card sees it, once it has been exported.
    pub(crate) window: Option<Backing>,
}

impl Block {
    pub(crate) fn new(kind: Kind, len: usize, id: usize, backing: Backing) -> Self {
        let (context, gpu, skew) = (0, 0, 0);
        Self { kind, len, id, context, gpu, synchronous: false, backing, skew, window: None }
    }
}

impl Sim {
    /// The block that holds `address`, and its first address.
    pub(crate) fn block(&mut self, address: usize) -> Option<(usize, &mut Block)> {
        let (&base, block) = self.blocks.range_mut(..=address).next_back()?;
        (address < base + block.len).then_some((base, block))
    }

    fn place(&mut self, kind: Kind, base: usize, len: usize, (context, gpu): (usize, usize)) {
        let (id, skew) = (self.fresh(), base % page());
        let block = Block::new(kind, len, id, Backing::new(skew + len, id));
        self.blocks.insert(base, Block { context, gpu, skew, ..block });
    }

    /// Removes the block at `base`.
    pub(crate) fn release(&mut self, base: usize) {
        let block = self.blocks.remove(&base).expect("a block's first address");
        if self.is_busy(base..base + block.len) {
            undefined("memory was freed or unmapped under a queued copy");
        }
        if !matches!(block.kind, Kind::Segment { .. }) {
            self.space.taken.remove(&base);
        }
        let shared = block.backing.shared();
        if let Kind::Import(_) = block.kind {
            shared.importers.fetch_sub(1, SeqCst);
        } else {
            shared.freed.store(true, SeqCst);
            self.zombies.push(block);
        }
        self.bury();
    }

    fn bury(&mut self) {
        self.zombies.retain(|block| block.backing.shared().importers.load(SeqCst) > 0);
    }

    fn free(&mut self, base: usize) -> Result {
        let kind = &self.blocks.get(&base).ok_or(INVALID_VALUE)?.kind;
        ensure(matches!(kind, Kind::Plain | Kind::Pool | Kind::Managed), INVALID_VALUE)?;
        self.release(base);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, usize>, len: usize) -> u32 {
    call("cuMemAlloc_v2", |sim| {
        let owner = sim.current()?;
        ensure(len > 0, INVALID_VALUE)?;
        let base = sim.space.take(len)?;
        sim.place(Kind::Plain, base, len, owner);
        answer(address, base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<'_, usize>, len: usize, stream: usize) -> u32 {
    call("cuMemAllocAsync", |sim| {
        let (_, gpu) = sim.stream(stream).and(sim.current())?;
        if len == 0 {
            return answer(address, 0);
        }
        let base = sim.space.take(len)?;
        sim.place(Kind::Pool, base, len, (0, gpu));
        answer(address, base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<'_, usize>, len: usize, _flags: u32) -> u32 {
    call("cuMemAllocManaged", |sim| {
        let ((context, gpu), id) = (sim.current()?, sim.fresh());
        ensure(len > 0, INVALID_VALUE)?;
        let block = Block::new(Kind::Managed, len, id, Backing::new(len, id));
        let base = block.backing.start;
        sim.blocks.insert(base, Block { context, gpu, ..block });
        answer(address, base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(base: usize) -> u32 {
    call("cuMemFree_v2", |sim| {
        let (context, _) = sim.current()?;
        sim.finish_context(context);
        sim.free(base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(base: usize, stream: usize) -> u32 {
    call("cuMemFreeAsync", |sim| {
        sim.finish(sim.stream(stream)?);
        if base == 0 { Ok(()) } else { sim.free(base) }
    })
}

/// Counts this process's memory only.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) -> u32 {
    call("cuMemGetInfo_v2", |sim| {
        sim.current()?;
        sim.bury();
        let own = sim.blocks.values().filter(|block| !matches!(block.kind, Kind::Import(_)));
        let used: usize = own.chain(&sim.zombies).map(|block| block.len).sum();
        answer(free, CAPACITY - used).and(answer(total, CAPACITY))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: usize, len: usize, _flags: u32) -> u32 {
    call("cuMemHostRegister_v2", |sim| {
        let (context, _) = sim.current()?;
        ensure(len > 0 && !sim.space.all.contains(&start), INVALID_VALUE)?;
        let before = sim.pinned.range(..start + len).next_back();
        ensure(before.is_none_or(|(at, (len, _))| at + len <= start), ALREADY_REGISTERED)?;
        sim.pinned.insert(start, (len, context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: usize) -> u32 {
    call("cuMemHostUnregister", |sim| {
        sim.current()?;
        let (len, _) = sim.pinned.remove(&start).ok_or(NOT_REGISTERED)?;
        if sim.is_busy(start..start + len) {
            undefined("host memory was unregistered under a queued copy");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<'_, usize>, len: usize, _flags: u32) -> u32 {
    call("cuMemHostAlloc", |sim| {
        let ((context, _), both) = (sim.current()?, libc::PROT_READ | libc::PROT_WRITE);
        ensure(len > 0, INVALID_VALUE)?;
        // SAFETY: the address is not fixed.
        let start = unsafe { map(len, both, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1) };
        sim.pinned.insert(start, (len, context));
        answer(address, start)
    })
}

/// Leaves the pages mapped.
#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: usize) -> u32 {
    cuMemHostUnregister(start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: Out<'_, usize>,
    len: usize,
    _align: usize,
    _hint: usize,
    _flags: u64,
) -> u32 {
    call("cuMemAddressReserve", |sim| {
        ensure(len > 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        answer(address, sim.space.take(len)?)
    })
}

/// The handle is merely the GPU's number: memory appears when it is mapped.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<'_, usize>,
    len: usize,
    properties: Option<&[i32; 4]>,
    _flags: u64,
) -> u32 {
    call("cuMemCreate", |sim| {
        // Pinned, with any handle types, on a device.
        let Some(&[1, _, 1, ordinal]) = properties else { return Err(INVALID_VALUE) };
        ensure(len > 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        answer(handle, sim.gpu(ordinal)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(base: usize, len: usize, offset: usize, gpu: usize, _flags: u64) -> u32 {
    call("cuMemMap", |sim| {
        let reserved = sim.space.around(base).is_some_and(|(at, all)| base + len <= at + all);
        ensure(reserved && offset == 0 && sim.block(base).is_none(), INVALID_VALUE)?;
        sim.place(Kind::Segment { accessible: false }, base, len, (0, gpu));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(base: usize, len: usize, _who: *const c_void, _count: usize) -> u32 {
    call("cuMemSetAccess", |sim| {
        sim.blocks.range_mut(base..base + len).try_for_each(|(_, block)| {
            let Kind::Segment { accessible } = &mut block.kind else { return Err(INVALID_VALUE) };
            *accessible = true;
            Ok(())
        })
    })
}
