//! The operators of reductions.
//!
//! The usual ones are vectorised, with the instructions chosen at run time. For any other, wrap a
//! closure in [`Commutative`] or [`InOrder`]. An operator runs inside the worker, in whichever call
//! makes progress, and must not call the worker.

mod kernel;
mod predefined;

use bytemuck::Pod;
pub use predefined::{BitAnd, BitOr, BitXor, Max, Min, Product, Sum};

/// An associative operation on elements of type `T`.
///
/// Implement it only to work on many elements at a time, or on elements whose length is known only
/// at run time. A closure needs no `unsafe`.
///
/// # Safety
///
/// [`combine`](Self::combine) writes nothing but the bytes at `out`, and initialises them all.
#[diagnostic::on_unimplemented(
    note = "for a closure, write `coll::op::Commutative(closure)` or `coll::op::InOrder(closure)`"
)]
pub unsafe trait Operator<T>: Sync {
    /// Whether operands may be swapped. If not, they are combined in the order of their ranks.
    fn commutes(&self) -> bool {
        true
    }

    /// Whether it may run on pieces of a message as they arrive, on whichever thread makes
    /// progress. If not, a blocking collective runs it only on its caller's thread, and only on
    /// operands that are as aligned as the buffers, up to 16 bytes.
    fn runs_on_arrival(&self) -> bool {
        true
    }

    /// The bytes in one operand.
    fn element_len(&self) -> usize {
        size_of::<T>()
    }

    /// Combines each element at `left` with its counterpart at `right`, and stores it at `out`.
    ///
    /// # Safety
    ///
    /// Each pointer is valid for `len` bytes, which are a whole number of elements at any
    /// alignment. `out` equals an operand, or overlaps neither.
    unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize);
}

// SAFETY: it is the operator behind the reference.
unsafe impl<T, R: Operator<T> + ?Sized> Operator<T> for &R {
    #[inline]
    fn commutes(&self) -> bool {
        (**self).commutes()
    }

    #[inline]
    fn runs_on_arrival(&self) -> bool {
        (**self).runs_on_arrival()
    }

    #[inline]
    fn element_len(&self) -> usize {
        (**self).element_len()
    }

    unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize) {
        // SAFETY: as the caller promises.
        unsafe { (**self).combine(left, right, out, len) }
    }
}

/// A closure whose operands may come in any order.
#[derive(Debug, Clone, Copy)]
pub struct Commutative<F>(pub F);

/// A closure whose left operand always comes from lower ranks than its right one.
#[derive(Debug, Clone, Copy)]
pub struct InOrder<F>(pub F);

// SAFETY: the kernel writes whole values of plain data at `out`.
unsafe impl<T: Pod, F: Fn(T, T) -> T + Sync> Operator<T> for Commutative<F> {
    unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize) {
        // SAFETY: as the caller promises.
        unsafe { kernel::elementwise(left, right, out, len, &self.0) }
    }
}

// SAFETY: as above.
unsafe impl<T: Pod, F: Fn(T, T) -> T + Sync> Operator<T> for InOrder<F> {
    fn commutes(&self) -> bool {
        false
    }

    unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize) {
        // SAFETY: as the caller promises.
        unsafe { kernel::elementwise(left, right, out, len, &self.0) }
    }
}

/// The operator of a collective that only moves data. It has no values.
#[derive(Debug, Clone, Copy)]
pub enum NoOperator {}

// SAFETY: it cannot be called.
unsafe impl<T> Operator<T> for NoOperator {
    unsafe fn combine(&self, _: *const u8, _: *const u8, _: *mut u8, _: usize) {
        match *self {}
    }
}

/// A borrowed operator with its types and lifetime erased.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Erased {
    operator: *const (),
    combine: unsafe fn(*const (), *const u8, *const u8, *mut u8, usize),
}

// SAFETY: it stands for a reference to an operator, which is `Sync`.
unsafe impl Send for Erased {}

impl Erased {
    #[inline]
    pub(crate) fn new<T, R: Operator<T>>(operator: &R) -> Self {
        Self {
            operator: std::ptr::from_ref(operator).cast(),
            // SAFETY: as the caller of `combine` promises.
            combine: |it, left, right, out, len| unsafe {
                (*it.cast::<R>()).combine(left, right, out, len)
            },
        }
    }

    /// # Safety
    ///
    /// As for [`Operator::combine`], and the operator is still borrowed.
    #[inline]
    pub(crate) unsafe fn combine(
        self,
        left: *const u8,
        right: *const u8,
        out: *mut u8,
        len: usize,
    ) {
        // SAFETY: as the caller promises.
        unsafe { (self.combine)(self.operator, left, right, out, len) }
    }
}
