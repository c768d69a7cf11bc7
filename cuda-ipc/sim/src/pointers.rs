//! Questions about addresses.

use std::ffi::c_void;

use crate::memory::Kind;
use crate::state::*;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START_ADDR: u32 = 11;
const RANGE_SIZE: u32 = 12;

/// All zeros for an address that the driver does not know.
#[derive(Default)]
struct Facts {
    context: usize,
    memory_type: u32,
    address: usize,
    synchronous: bool,
    id: usize,
    managed: bool,
    ordinal: i32,
    shareable: bool,
    range: (usize, usize),
}

impl Sim {
    /// The pinned range that holds `address`: its start, length and context.
    pub(crate) fn pinned_at(&self, address: usize) -> Option<(usize, usize, usize)> {
        let (&start, &(len, context)) = self.pinned.range(..=address).next_back()?;
        (address < start + len).then_some((start, len, context))
    }

    fn facts(&mut self, address: usize) -> Option<Facts> {
        if let Some((start, len, context)) = self.pinned_at(address) {
            let range = (start, len);
            return Some(Facts { context, memory_type: 1, address, range, ..Facts::default() });
        }
        let reservation = self.space.around(address);
        let (base, block) = self.block(address)?;
        let facts = Facts {
            context: block.context,
            memory_type: 2,
            address,
            synchronous: block.synchronous,
            id: block.id,
            managed: matches!(block.kind, Kind::Managed),
            ordinal: 0,
            shareable: matches!(block.kind, Kind::Plain),
            range: reservation.unwrap_or((base, block.len)),
        };
        let gpu = block.gpu;
        Some(Facts { ordinal: self.ordinal(gpu), ..facts })
    }

    /// # Safety
    ///
    /// `out` has room for the attribute.
    unsafe fn tell(&self, facts: &Facts, attribute: u32, out: *mut c_void) -> Result {
        // SAFETY: each value has its attribute's type.
        unsafe {
            match attribute {
                CONTEXT => *out.cast() = facts.context,
                MEMORY_TYPE => *out.cast() = facts.memory_type,
                DEVICE_POINTER => *out.cast() = self.current().map(|_| facts.address)?,
                SYNC_MEMOPS => *out.cast() = u32::from(facts.synchronous),
                BUFFER_ID => *out.cast() = facts.id as u64,
                IS_MANAGED => *out.cast() = u32::from(facts.managed),
                DEVICE_ORDINAL => *out.cast() = facts.ordinal,
                IS_LEGACY_IPC_CAPABLE => *out.cast() = facts.shareable,
                RANGE_START_ADDR => *out.cast() = facts.range.0,
                RANGE_SIZE => *out.cast() = facts.range.1,
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(
    out: *mut c_void,
    attribute: u32,
    address: usize,
) -> u32 {
    call("cuPointerGetAttribute", |sim| {
        let facts = sim.facts(address).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller gives room for the attribute.
        unsafe { sim.tell(&facts, attribute, out) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    outs: *const *mut c_void,
    address: usize,
) -> u32 {
    call("cuPointerGetAttributes", |sim| {
        let facts = sim.facts(address).unwrap_or_default();
        // SAFETY: the caller gives `count` attributes, and room for each.
        (0..count as usize)
            .try_for_each(|at| unsafe { sim.tell(&facts, *attributes.add(at), *outs.add(at)) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(value: Option<&u32>, attribute: u32, address: usize) -> u32 {
    call("cuPointerSetAttribute", |sim| {
        sim.current()?;
        let on = value.filter(|_| attribute == SYNC_MEMOPS).ok_or(INVALID_VALUE)?;
        let (_, block) = sim.block(address).ok_or(INVALID_VALUE)?;
        ensure(block.context != 0, NOT_SUPPORTED)?;
        block.synchronous = *on != 0;
        // Synchronous copies that are still under way end first.
        let default_stream = block.context;
        sim.finish_synchronous(default_stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<'_, usize>, len: Out<'_, usize>, at: usize) -> u32 {
    call("cuMemGetAddressRange_v2", |sim| {
        sim.current()?;
        let (start, block) = sim.block(at).ok_or(NOT_FOUND)?;
        // Either answer may be unwanted.
        let _ = (answer(base, start), answer(len, block.len));
        Ok(())
    })
}
