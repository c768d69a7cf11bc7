//! The memory that a schedule's spans stand for, and the steps that only touch memory.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, with_exposed_provenance_mut};
use std::slice;

use pml::RawShape;

use super::convertors::Window;
use crate::buffer::Region;
use crate::op::Erased;
use crate::schedule::{Pass, Plan, Space, Span};
use crate::scratch::{Pool, Scratch};

/// The most bytes of a buffer with gaps, or on a device, that are worked on at a time.
const BOUNCE: usize = 128 << 10;

/// Where a span starts.
enum Location<'a> {
    Host(*mut u8),
    /// At this offset in packed data.
    Other(&'a RawShape, usize),
}

/// Scratch memory holds a pass's scratch space, its staging space and two bounce buffers, in that
/// order.
#[derive(Debug, Default)]
pub(super) struct Memory {
    /// By [`Space`], the address and the length of what is contiguous host memory.
    hosts: [(usize, usize); 4],
    /// The input and the output, where they are not.
    others: [Option<RawShape>; 2],
    operator: Option<Erased>,
    scratch: Scratch,
    /// The address of the bounce buffers, and the length of one.
    bounce_at: usize,
    bounce: usize,
}

/// # Safety
///
/// As for [`Erased::combine`].
#[inline(always)]
pub(super) unsafe fn combine(
    operator: Erased,
    (left, right): (*const u8, *const u8),
    out: *mut u8,
    len: usize,
) -> Result<(), String> {
    // SAFETY: as the caller promises.
    let combine = AssertUnwindSafe(|| unsafe { operator.combine(left, right, out, len) });
    catch_unwind(combine).map_err(describe)
}

#[cold]
fn describe(panic: Box<dyn Any + Send>) -> String {
    // Dropping any other value could panic again, and that would close the worker.
    let text = panic.downcast::<String>().map(|text| *text).or_else(|other| {
        other.downcast::<&str>().map(|text| text.to_string()).map_err(std::mem::forget)
    });
    format!("the operator panicked: {}", text.as_deref().unwrap_or("no message"))
}

impl Memory {
    /// # Safety
    ///
    /// The regions and the operator stay valid for as long as spans are used.
    pub(super) unsafe fn bind(&mut self, regions: [Region; 2], operator: Option<Erased>) {
        for (space, region) in regions.into_iter().enumerate() {
            self.hosts[space] = region.plain().map_or((1, 0), |it| (it.address, it.len));
            self.others[space] = if let Region::Other(shape) = region { Some(shape) } else { None };
        }
        self.operator = operator;
    }

    /// # Safety
    ///
    /// As for [`bind`](Self::bind), for plain regions of the same lengths at these addresses.
    #[inline(always)]
    pub(super) unsafe fn rebind(&mut self, [input, output]: [usize; 2], operator: Option<Erased>) {
        (self.hosts[0].0, self.hosts[1].0, self.operator) = (input, output, operator);
    }

    /// Gives the scratch memory back if it is long, and says whether the layout is then gone.
    #[inline(always)]
    pub(super) fn release(&mut self, pool: &Pool) -> bool {
        self.scratch.release(pool)
    }

    #[inline(always)]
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
        let start = self.scratch.address();
        self.hosts[Space::Scratch as usize] = (start, pass.scratch);
        self.hosts[Space::Staging as usize] = (start + pass.scratch, pass.staging);
        self.bounce_at = start + pass.scratch + pass.staging;
        Ok(())
    }

    fn bounce_len(&self, element: usize) -> usize {
        let longest = self.others.iter().flatten().map(|it| it.shape().packed_len()).max();
        (longest.unwrap_or(0).min(BOUNCE) / element).max(1) * element
    }

    /// Nothing may be using the scratch memory.
    pub(super) fn grow(&mut self, len: usize, pool: &Pool) -> bool {
        self.scratch.grow(len, pool)
    }

    /// Where `span` starts, if it is in contiguous host memory.
    #[inline(always)]
    pub(super) fn host(&self, span: Span) -> Option<*mut u8> {
        let (address, len) = self.hosts[span.space as usize];
        (span.start + span.len <= len).then(|| with_exposed_provenance_mut(address + span.start))
    }

    /// The convertor for a span that is not in contiguous host memory.
    pub(super) fn window(&self, span: Span) -> Window {
        let Location::Other(shape, start) = self.locate(span) else { unreachable!("it is plain") };
        Window { shape: shape.clone(), start, len: span.len }
    }

    fn locate(&self, span: Span) -> Location<'_> {
        match (self.host(span), self.others.get(span.space as usize)) {
            (Some(address), _) => Location::Host(address),
            (_, Some(Some(shape))) if span.start + span.len <= shape.shape().packed_len() => {
                Location::Other(shape, span.start)
            }
            _ => unreachable!("a schedule stays within its buffers"),
        }
    }

    /// A copy to or from memory that is not plain.
    pub(super) fn copy(&self, from: Span, to: Span) -> Result<(), String> {
        // SAFETY: both are valid, as whoever bound them promised, and no transfer is writing them.
        unsafe {
            match (self.locate(from), self.locate(to)) {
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

    /// A reduction in memory that is not all plain.
    pub(super) fn reduce(&self, left: Span, right: Span, into: Span) -> Result<(), String> {
        // SAFETY: as in `copy`. A bounce buffer holds whole elements, and overlaps no span.
        self.in_pieces(into.len, |at, len| unsafe {
            let operands = (self.load(left, (at, len), 0)?, self.load(right, (at, len), 1)?);
            let out = self.bounce_buffer(0);
            combine(self.operator(), operands, out, len)?;
            self.store(into, (at, len), out)
        })
    }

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
            Location::Other(shape, start) => {
                // SAFETY: as the caller promises.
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
