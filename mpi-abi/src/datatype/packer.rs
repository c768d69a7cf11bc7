//! Gathering and scattering typed data, on the host or on a device.

use std::sync::Arc;
use std::task::Poll;
use std::{ptr, slice};

use pml::btl::{self, Memory, Staged};
use pml::{ConvertError, Pack, Unpack};

use super::data::Data;
use crate::abi::*;
use crate::error::{Error, Result, ensure, error};

/// The length of the bounce buffer for a copy in which neither side is contiguous host memory.
const STEP: usize = 64 << 10;

/// `pml`'s convertor for a buffer of any datatype.
pub(crate) struct Packer {
    data: Data,
    device: Option<Arc<dyn Memory>>,
}

impl Packer {
    pub(crate) fn new(data: Data, device: Option<Arc<dyn Memory>>) -> Self {
        Self { data, device }
    }

    /// Fills `out` with the message's bytes from `offset` on.
    pub(crate) fn read(&self, offset: usize, mut out: &mut [u8]) -> Result<()> {
        let Some(device) = &self.device else {
            // SAFETY: the data is valid host memory, and `out` is another buffer.
            unsafe { self.data.0.pack(offset, out) };
            return Ok(());
        };
        let len = out.len();
        let mut next = |len| out.split_off_mut(..len).expect("the runs add up to its length");
        self.pieces(&**device, offset, len, |from, len| {
            // SAFETY: the piece is valid device memory, and the copy ends in this closure.
            let mut staged = unsafe { device.read(from, len) }?;
            finish(&mut *staged, |bytes| next(len).copy_from_slice(bytes))
        })
    }

    /// Stores `bytes` as the message's bytes from `offset` on.
    fn write(&self, offset: usize, mut bytes: &[u8]) -> Result<()> {
        let Some(device) = &self.device else {
            // SAFETY: the data is valid host memory, and `bytes` is another buffer.
            unsafe { self.data.0.unpack(offset, bytes) };
            return Ok(());
        };
        let len = bytes.len();
        let mut next = |len| bytes.split_off(..len).expect("the runs add up to its length");
        self.pieces(&**device, offset, len, |to, len| {
            // SAFETY: as in `read`.
            finish(&mut *unsafe { device.write(to, next(len)) }?, |_| ())
        })
    }

    /// Cuts runs into pieces that `device` takes, and stops at the first error.
    fn pieces(
        &self,
        device: &dyn Memory,
        offset: usize,
        len: usize,
        mut transfer: impl FnMut(*mut u8, usize) -> btl::Result<()>,
    ) -> Result<()> {
        let (piece, mut outcome) = (device.piece().max(1), Ok(()));
        self.data.0.for_each_run(offset, len, |start, len| {
            if outcome.is_ok() {
                outcome = (0..len).step_by(piece).try_for_each(|at| {
                    transfer(Address(start).as_ptr().wrapping_add(at), piece.min(len - at))
                });
            }
        });
        outcome.map_err(|cause| error!(MPI_ERR_BUFFER, "cannot copy device memory: {cause}"))
    }

    fn plain(&self) -> Option<*mut u8> {
        self.data.contiguous().filter(|_| self.device.is_none()).map(Address::as_ptr)
    }

    pub(crate) fn copy_to(&self, to: &Self) -> Result<()> {
        let (len, room) = (self.data.len(), to.data.len());
        ensure!(len <= room, MPI_ERR_TRUNCATE, "{len} bytes do not fit a buffer of {room}");
        // SAFETY: each is valid host memory of at least `len` bytes. Only an erroneous program
        // makes them overlap.
        unsafe {
            match (self.plain(), to.plain()) {
                _ if len == 0 => {}
                (Some(from), Some(to)) => ptr::copy(from, to, len),
                (Some(from), None) => to.write(0, slice::from_raw_parts(from, len))?,
                (None, Some(to)) => self.read(0, slice::from_raw_parts_mut(to, len))?,
                (None, None) => self.copy_in_steps(to)?,
            }
        }
        Ok(())
    }

    fn copy_in_steps(&self, to: &Self) -> Result<()> {
        let len = self.data.len();
        let no_memory = |()| Error::out_of_memory(len.min(STEP));
        let mut buffer = bytemuck::try_zeroed_vec(len.min(STEP)).map_err(no_memory)?;
        (0..len).step_by(STEP).try_for_each(|offset| {
            let step = &mut buffer[..STEP.min(len - offset)];
            self.read(offset, step)?;
            to.write(offset, step)
        })
    }
}

fn finish(staged: &mut dyn Staged, take: impl FnOnce(&[u8])) -> btl::Result<()> {
    loop {
        match staged.poll() {
            Poll::Ready(bytes) => return bytes.map(take),
            Poll::Pending => std::hint::spin_loop(),
        }
    }
}

impl Pack for Packer {
    fn packed_len(&self) -> usize {
        self.data.len()
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        self.read(offset, out).map_err(|error| error.to_string().into())
    }
}

impl Unpack for Packer {
    fn capacity(&self) -> usize {
        self.data.len()
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        self.write(offset, data).map_err(|error| error.to_string().into())
    }

    /// Each piece finds its place from its offset alone, and a receive's runs may not overlap.
    fn takes_any_order(&self) -> bool {
        true
    }

    fn can_repack(&self) -> bool {
        true
    }

    fn repack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        self.pack(offset, out)
    }
}
