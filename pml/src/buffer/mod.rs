//! What can be sent, and what can be received into.

mod convert;
mod loan;
mod pieces;
mod raw;
mod strided;

use std::sync::Arc;

use btl::copy;
use bytemuck::Pod;
pub use convert::{Convert, ConvertError, Pack, Unpack};
pub(crate) use loan::Loan;
pub use pieces::Pieces;
pub use raw::Raw;
pub use strided::{Stride, Strided};

/// Data that can be sent: slices, arrays and vectors of [`Pod`], strings, [`Strided`], [`Pieces`],
/// a [`Convert`] of your own, [`Raw`] addresses, and references or boxes of those.
#[expect(private_bounds, reason = "sealed")]
pub trait Source: Readable {}
impl<S: Readable + ?Sized> Source for S {}

/// Space that can be received into: the same types as [`Source`], where they can be changed.
#[expect(private_bounds, reason = "sealed")]
pub trait Sink: Writable {}
impl<S: Writable + ?Sized> Sink for S {}

/// A buffer that a [`Request`](crate::Request) can own, since moving it does not move its data:
/// a `Vec`, `String`, `Box`, `Arc`, `'static` reference or [`Raw`].
#[expect(private_bounds, reason = "sealed")]
pub trait Owned: Stable + Send + 'static {}
impl<S: Stable + Send + 'static> Owned for S {}

/// # Safety
///
/// The [`Buf`] can be read, from any thread, for as long as `self` stays borrowed.
pub(crate) unsafe trait Readable {
    fn readable(&self) -> Buf;
}

/// # Safety
///
/// The [`Buf`] can be filled with any bytes, from any thread, for as long as `self` stays borrowed.
pub(crate) unsafe trait Writable {
    fn writable(&mut self) -> Buf;
}

/// # Safety
///
/// A [`Buf`] of this value stays valid while the value is only moved, or leaked.
pub(crate) unsafe trait Stable {}

/// A buffer with its type and lifetime erased.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Buf {
    pub(crate) len: usize,
    pub(crate) place: Place,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Place {
    Host(*mut u8),
    /// Only a [`btl::Memory`] can touch it.
    Foreign(*mut u8),
    /// One of the two above; the engine finds out which when the operation starts.
    Unknown(*mut u8),
    Pack(*const dyn Pack),
    Unpack {
        convertor: *mut dyn Unpack,
        in_order: bool,
        can_repack: bool,
    },
}

// SAFETY: `Readable` and `Writable` promise that a `Buf` may be used from any thread.
unsafe impl Send for Buf {}

impl Buf {
    pub(crate) const EMPTY: Self = Self::host(std::ptr::dangling_mut(), 0);

    #[inline]
    pub(crate) const fn host(address: *mut u8, len: usize) -> Self {
        Self { len, place: Place::Host(address) }
    }

    /// Whether a message of `len` bytes could be read back whole after being received here.
    pub(crate) fn can_give_back(&self, len: usize) -> bool {
        len == 0
            || len <= self.len && !matches!(self.place, Place::Unpack { can_repack: false, .. })
    }
}

// SAFETY: plain data has no padding and no interior mutability.
unsafe impl<T: Pod> Readable for [T] {
    #[inline]
    fn readable(&self) -> Buf {
        Buf::host(self.as_ptr().cast_mut().cast(), size_of_val(self))
    }
}

// SAFETY: any bytes are valid plain data.
unsafe impl<T: Pod> Writable for [T] {
    #[inline]
    fn writable(&mut self) -> Buf {
        let len = size_of_val(self);
        Buf::host(self.as_mut_ptr().cast(), len)
    }
}

/// Implements a buffer trait for types that lend out some other buffer.
macro_rules! forward {
    (Readable: $([$($generics:tt)*] $type:ty, |$this:ident| $inner:expr;)+) => {$(
        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<$($generics)*> Readable for $type {
            #[inline]
            fn readable(&self) -> Buf {
                let $this = self;
                $inner.readable()
            }
        }
    )+};
    (Writable: $([$($generics:tt)*] $type:ty, |$this:ident| $inner:expr;)+) => {$(
        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<$($generics)*> Writable for $type {
            #[inline]
            fn writable(&mut self) -> Buf {
                let $this = self;
                $inner.writable()
            }
        }
    )+};
    (Stable: $([$($generics:tt)*] $type:ty;)+) => {$(
        // SAFETY: the data is behind a pointer, and is freed only by dropping the value.
        unsafe impl<$($generics)*> Stable for $type {}
    )+};
}

forward! { Readable:
    [T: Pod, const N: usize] [T; N], |array| array.as_slice();
    [T: Pod] Vec<T>, |vec| vec.as_slice();
    [] str, |text| text.as_bytes();
    [] String, |text| text.as_bytes();
    [S: Readable + ?Sized] &S, |outer| (**outer);
    [S: Readable + ?Sized] &mut S, |outer| (**outer);
    [S: Readable + ?Sized] Box<S>, |outer| (**outer);
    [S: Readable + ?Sized] Arc<S>, |outer| (**outer);
}

forward! { Writable:
    [T: Pod, const N: usize] [T; N], |array| array.as_mut_slice();
    [T: Pod] Vec<T>, |vec| vec.as_mut_slice();
    [S: Writable + ?Sized] &mut S, |outer| (**outer);
    [S: Writable + ?Sized] Box<S>, |outer| (**outer);
}

forward! { Stable:
    [T] Vec<T>;
    [] String;
    [S: ?Sized] &'static S;
    [S: ?Sized] &'static mut S;
    [S: ?Sized] Box<S>;
    [S: ?Sized] Arc<S>;
}
