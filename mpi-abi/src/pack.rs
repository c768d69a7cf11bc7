//! Copying between a message and the bytes of a program's packed buffer. Either may be on a device.

use std::slice;

use convertor::{Scalar as _, Signature};
use pml::RawShape;

use crate::abi::Address;
use crate::datatype::Scalar;
use crate::error::Result;
use crate::worker::zeroed;

/// The most bytes that are held at a time on their way from one buffer to the other.
const PIECE: usize = 256 << 10;

/// Copies a message to another of the same length, which does not overlap it.
pub(crate) fn copy(from: &RawShape, to: &RawShape) -> Result<()> {
    let total = from.shape().packed_len();
    assert_eq!(total, to.shape().packed_len());
    let host_run = |it: &RawShape| {
        it.shape().contiguous().filter(|_| total > 0 && !it.is_on_device()).map(Address)
    };
    if let Some(start) = host_run(to) {
        // SAFETY: these are all the bytes of `to`, which the program has left to this call.
        return Ok(from.read(0, unsafe { slice::from_raw_parts_mut(start.as_ptr(), total) })?);
    }
    if let Some(start) = host_run(from) {
        // SAFETY: these are all the bytes of `from`, which the program has left to this call.
        return Ok(to.write(0, unsafe { slice::from_raw_parts(start.as_ptr(), total) })?);
    }
    let mut staging = zeroed(total.min(PIECE))?;
    for at in (0..total).step_by(PIECE) {
        let piece = &mut staging[..PIECE.min(total - at)];
        from.read(at, piece)?;
        to.write(at, piece)?;
    }
    Ok(())
}

/// Which way a conversion goes between memory's representation and external32.
#[derive(Clone, Copy)]
pub(crate) enum Conversion {
    Encode,
    Decode,
}

impl Conversion {
    /// Converts the scalars of `signature`, which are all that either message holds.
    pub(crate) fn run(
        self,
        signature: &Signature<Scalar>,
        from: &RawShape,
        to: &RawShape,
    ) -> Result<()> {
        let (mut input, mut output) = (Staging::new(from)?, Staging::new(to)?);
        // The bytes of `input` that have been read from its message.
        let mut available = 0;
        for (scalar, mut count) in signature.runs() {
            let (from_size, to_size) = match self {
                Self::Encode => (scalar.size(), scalar.external_size()),
                Self::Decode => (scalar.external_size(), scalar.size()),
            };
            while count > 0 {
                if available - input.used < from_size {
                    input.advance();
                    available = input.bytes.len().min(from.shape().packed_len() - input.start);
                    from.read(input.start, &mut input.bytes[..available])?;
                }
                if output.bytes.len() - output.used < to_size {
                    to.write(output.start, &output.bytes[..output.used])?;
                    output.advance();
                }
                let room = (output.bytes.len() - output.used) / to_size;
                let some = count.min(room).min((available - input.used) / from_size);
                let (source, target) = (input.take(some * from_size), output.take(some * to_size));
                match self {
                    Self::Encode => scalar.encode(source, target)?,
                    Self::Decode => scalar.decode(source, target)?,
                }
                count -= some;
            }
        }
        Ok(to.write(output.start, &output.bytes[..output.used])?)
    }
}

/// A piece of a message, in host memory.
struct Staging {
    bytes: Vec<u8>,
    /// Where the piece starts in the message.
    start: usize,
    used: usize,
}

impl Staging {
    fn new(message: &RawShape) -> Result<Self> {
        Ok(Self { bytes: zeroed(message.shape().packed_len().min(PIECE))?, start: 0, used: 0 })
    }

    fn take(&mut self, len: usize) -> &mut [u8] {
        self.used += len;
        &mut self.bytes[self.used - len..self.used]
    }

    /// Starts the next piece at the first byte that has not been used.
    fn advance(&mut self) {
        (self.start, self.used) = (self.start + self.used, 0);
    }
}
