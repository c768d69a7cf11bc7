//! The memory that a schedule's spans stand for, and the steps that only touch memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, with_exposed_provenance_mut};
use std::slice;

use pml::RawShape;

use crate::buffer::Region;
use crate::op::Erased;
use crate::schedule::{Pass, Plan, Space, Span};
use crate::scratch::{Pool, Scratch};

/// The most bytes of a buffer with gaps, or on a device, that are worked on at a time.
const BOUNCE: usize = 128 << 10;

/// Where a span starts.
pub(super) enum Location<'a> {
    Host(*mut u8),
    /// At this offset in packed data.
    Other(&'a RawShape, usize),
}

/// Scratch memory holds a pass's scratch space, its staging space and two bounce buffers, in that
/// order.
#[derive(Debug)]
pub(super) struct Memory {
    input: Region,
    output: Region,
    operator: Option<Erased>,
    scratch: Scratch,
    /// The addresses of the parts of the scratch memory, and the length of a bounce buffer.
    scratch_at: usize,
    staging_at: usize,
    bounce_at: usize,
    bounce: usize,
}

/// # Safety
///
/// As for [`Erased::combine`].
#[inline]
pub(super) unsafe fn combine(
    operator: Erased,
    (left, right): (*const u8, *const u8),
    out: *mut u8,
    len: usize,
) -> Result<(), String> {
    // SAFETY: as the caller promises.
    catch_unwind(AssertUnwindSafe(|| unsafe { operator.combine(left, right, out, len) })).map_err(
        |panic| {
            // Dropping it could panic again, and that would close the worker.
            let text = panic.downcast::<String>().map(|text| *text).or_else(|other| {
                other.downcast::<&str>().map(|text| text.to_string()).map_err(std::mem::forget)
            });
            format!("the operator panicked: {}", text.as_deref().unwrap_or("no message"))
        },
    )
}

impl Memory {
    pub(super) fn new() -> Self {
        let (scratch, scratch_at, staging_at, bounce_at, bounce) = Default::default();
        let (input, output, operator) = (Region::EMPTY, Region::EMPTY, None);
        Self { input, output, operator, scratch, scratch_at, staging_at, bounce_at, bounce }
    }

    /// # Safety
    ///
    /// The regions and the operator stay valid until they are [released](Self::release). Spans that
    /// are used meanwhile lie within them, or within the pass that was last [laid out](Self::lay_out).
    #[inline]
    pub(super) unsafe fn bind(&mut self, regions: (Region, Region), operator: Option<Erased>) {
        (self.input, self.output, self.operator) = (regions.0, regions.1, operator);
    }

    #[inline]
    pub(super) fn release(&mut self, pool: &Pool) {
        self.scratch.release(pool);
    }

    pub(super) fn operator(&self) -> Erased {
        self.operator.expect("only a collective with an operator reduces")
    }

    /// Divides the scratch memory for `pass`, or says how much that takes.
    #[inline]
    pub(super) fn lay_out(&mut self, plan: &Plan, pass: &Pass) -> Result<(), usize> {
        self.bounce = if plan.is_plain { 0 } else { self.bounce_len(plan.element) };
        let needed = pass.scratch + pass.staging + 2 * self.bounce;
        if needed > self.scratch.len() {
            return Err(needed);
        }
        self.scratch_at = self.scratch.address();
        self.staging_at = self.scratch_at + pass.scratch;
        self.bounce_at = self.staging_at + pass.staging;
        Ok(())
    }

    fn bounce_len(&self, element: usize) -> usize {
        let longest = self.input.len().max(self.output.len());
        (longest.min(BOUNCE) / element).max(1) * element
    }

    /// Nothing may be using the scratch memory.
    pub(super) fn grow(&mut self, len: usize, pool: &Pool) -> bool {
        self.scratch.grow(len, pool)
    }

    #[inline(always)]
    pub(super) fn locate(&self, span: Span) -> Location<'_> {
        let host =
            |address: usize| Location::Host(with_exposed_provenance_mut(address + span.start));
        let region = match span.space {
            Space::Input => &self.input,
            Space::Output => &self.output,
            Space::Scratch => return host(self.scratch_at),
            Space::Staging => return host(self.staging_at),
        };
        assert!(span.start + span.len <= region.len(), "a schedule left its buffer");
        match region {
            Region::Host { address, .. } => host(*address),
            Region::Other(shape) => Location::Other(shape, span.start),
            Region::InPlace => Location::Host(ptr::dangling_mut()),
        }
    }

    #[inline]
    pub(super) fn copy(&self, from: Span, to: Span) -> Result<(), String> {
        // SAFETY: both are valid, as whoever bound them promised, and no transfer is writing them.
        unsafe {
            match (self.locate(from), self.locate(to)) {
                (Location::Host(from), Location::Host(into)) => {
                    ptr::copy(from, into, to.len);
                    Ok(())
                }
                (Location::Host(from), Location::Other(shape, at)) => {
                    write(shape, at, from, to.len)
                }
                (Location::Other(shape, at), Location::Host(into)) => read(shape, at, into, to.len),
                _ => self.in_pieces(to.len, |at, len| {
                    self.store(to, (at, len), self.load(from, (at, len), 0)?)
                }),
            }
        }
    }

    #[inline]
    pub(super) fn reduce(&self, left: Span, right: Span, into: Span) -> Result<(), String> {
        // SAFETY: as in `copy`. A bounce buffer holds whole elements, and overlaps no span.
        unsafe {
            match (self.locate(left), self.locate(right), self.locate(into)) {
                _ if into.len == 0 => Ok(()),
                (Location::Host(left), Location::Host(right), Location::Host(out)) => {
                    combine(self.operator(), (left, right), out, into.len)
                }
                _ => self.in_pieces(into.len, |at, len| {
                    let operands =
                        (self.load(left, (at, len), 0)?, self.load(right, (at, len), 1)?);
                    let out = self.bounce_buffer(0);
                    combine(self.operator(), operands, out, len)?;
                    self.store(into, (at, len), out)
                }),
            }
        }
    }

    #[inline(never)]
    fn in_pieces(
        &self,
        total: usize,
        mut work: impl FnMut(usize, usize) -> Result<(), String>,
    ) -> Result<(), String> {
        (0..total).step_by(self.bounce).try_for_each(|at| work(at, self.bounce.min(total - at)))
    }

    fn bounce_buffer(&self, number: usize) -> *mut u8 {
        with_exposed_provenance_mut(self.bounce_at + number * self.bounce)
    }

    /// A piece of `span` in host memory: in place, or else in a bounce buffer.
    ///
    /// # Safety
    ///
    /// The piece lies within the span, and fits a bounce buffer.
    unsafe fn load(
        &self,
        span: Span,
        (at, len): (usize, usize),
        buffer: usize,
    ) -> Result<*const u8, String> {
        let buffer = self.bounce_buffer(buffer);
        match self.locate(span) {
            Location::Host(start) => Ok(start.wrapping_add(at)),
            // SAFETY: as the caller promises.
            Location::Other(shape, start) => {
                unsafe { read(shape, start + at, buffer, len) }.map(|()| buffer.cast_const())
            }
        }
    }

    /// # Safety
    ///
    /// The piece lies within the span, and `from` is readable for its length.
    unsafe fn store(
        &self,
        span: Span,
        (at, len): (usize, usize),
        from: *const u8,
    ) -> Result<(), String> {
        // SAFETY: as the caller promises.
        unsafe {
            match self.locate(span) {
                Location::Host(start) => ptr::copy(from, start.add(at), len),
                Location::Other(shape, start) => write(shape, start + at, from, len)?,
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `into` is writable for `len` bytes, and nothing else uses them.
unsafe fn read(shape: &RawShape, at: usize, into: *mut u8, len: usize) -> Result<(), String> {
    // SAFETY: as the caller promises.
    shape.read(at, unsafe { slice::from_raw_parts_mut(into, len) }).map_err(|it| it.to_string())
}

/// # Safety
///
/// `from` is readable for `len` bytes.
unsafe fn write(shape: &RawShape, at: usize, from: *const u8, len: usize) -> Result<(), String> {
    // SAFETY: as the caller promises.
    shape.write(at, unsafe { slice::from_raw_parts(from, len) }).map_err(|it| it.to_string())
}
