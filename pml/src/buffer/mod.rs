//! What can be sent, and what can be received into.

mod convert;
mod loan;
mod raw;
mod raw_shape;
mod scattered;

use std::sync::Arc;

use bytemuck::Pod;
pub use convert::{Convert, ConvertError, Pack, Unpack};
/// The crate that describes subarrays, indexed layouts and other scattered data.
pub use convertor;
pub(crate) use loan::Loan;
pub use raw::Raw;
pub use raw_shape::RawShape;
pub use scattered::{Pieces, Stride, Strided};

/// Data that can be sent. The trait is sealed: to send a type of your own, derive [`Pod`] for it,
/// or implement [`Pack`] and wrap it in a [`Convert`].
///
/// ```
/// use pml::convertor::{Layout, View};
/// use pml::{Tag, Worker};
///
/// let worker = Worker::join()?;
/// let me = (worker.rank(), Tag(0));
/// worker.send(me, "text")?;
/// assert_eq!(worker.recv_vec::<u8>(me)?.1, b"text");
///
/// // The lower right corner of a 3 by 3 matrix.
/// let matrix = [1, 2, 3, 4, 5, 6, 7, 8, 9_u32];
/// let corner = Layout::of::<u32>().subarray([(3, 1..3), (3, 1..3)])?;
/// worker.send(me, &View::new(&matrix[..], &corner)?)?;
/// assert_eq!(worker.recv_vec::<u32>(me)?.1, [5, 6, 8, 9]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent, because it is not a `pml::Source`",
    label = "not a `Source`",
    note = "a `Source` is a slice, array or `Vec` of `Pod` values, a string, a `Strided`, \
            `Pieces`, `View` or `Raw`, a `Convert` of a `Pack`, or a reference, `Box` or `Arc` of \
            one of these",
    note = "to send a single value, use `std::slice::from_ref(&value)`"
)]
#[expect(private_bounds, reason = "sealed")]
pub trait Source: Readable {}

/// Space that can be received into. The trait is sealed: to receive a type of your own, derive
/// [`Pod`] for it, or implement [`Unpack`] and wrap it in a [`Convert`].
///
/// A `Vec` takes as many elements as its length, and does not grow. The layout of a
/// [`View`](convertor::View) should name no byte twice, since only one of the values is kept.
///
/// ```
/// use pml::convertor::{Layout, View};
/// use pml::{Tag, Worker};
///
/// let worker = Worker::join()?;
/// let me = (worker.rank(), Tag(0));
/// worker.send(me, &[1, 2, 3_u32])?;
///
/// let mut row = [0_u32; 5];
/// let ends = Layout::of::<u32>().indexed([(0, 1), (3, 2)])?;
/// worker.recv(me, &mut View::new(&mut row[..], &ends)?)?;
/// assert_eq!(row, [1, 0, 0, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be received into, because it is not a `pml::Sink`",
    label = "not a `Sink`",
    note = "a `Sink` is a slice, array or `Vec` of `Pod` values, a `Strided`, `Pieces` or `View` \
            of mutable slices, a `Raw`, a `Convert` of an `Unpack`, or a `&mut` or `Box` of one \
            of these",
    note = "to receive a single value, use `std::slice::from_mut(&mut value)`"
)]
#[expect(private_bounds, reason = "sealed")]
pub trait Sink: Writable {}

/// A buffer that a [`Request`](crate::Request) can own, since moving it does not move its data.
/// The trait is sealed. Put any other buffer in a `Box`, or lend it to a [`Scope`](crate::Scope).
///
/// ```
/// use pml::{Tag, Worker};
///
/// let worker = Worker::join()?;
/// let me = (worker.rank(), Tag(0));
/// let receive = worker.irecv(me, Box::new([0_u32; 2]));
/// worker.send(me, &[1, 2_u32])?;
/// let (_status, buffer) = receive.wait()?;
/// assert_eq!(*buffer, [1, 2]);
/// # Ok::<(), pml::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    // The compiler leaves out the notes when it suggests a borrow, so the message has the list.
    message = "a request cannot own `{Self}`: a `pml::Owned` buffer is a `Vec`, `String`, `Box`, \
               `Arc`, `'static` reference or `Raw` that is `Send`",
    label = "not `Owned`",
    note = "put it in a `Box`, or lend it to an operation inside `Worker::scope`"
)]
#[expect(private_bounds, reason = "sealed")]
pub trait Owned: Stable + Send + 'static {}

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

    /// Bytes that are known to be in host memory, or that may be anywhere.
    #[inline(always)]
    pub(crate) const fn of_bytes(address: *mut u8, len: usize, is_host: bool) -> Self {
        Self { len, place: if is_host { Place::Host(address) } else { Place::Unknown(address) } }
    }

    /// The address and the flag that [`of_bytes`](Self::of_bytes) would make this from.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<(*mut u8, bool)> {
        match self.place {
            Place::Host(address) => Some((address, true)),
            Place::Unknown(address) => Some((address, false)),
            _ => None,
        }
    }

    /// Whether a message of `len` bytes could be read back whole after being received here.
    pub(crate) fn can_give_back(&self, len: usize) -> bool {
        len == 0
            || len <= self.len && !matches!(self.place, Place::Unpack { can_repack: false, .. })
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Source for [T] {}
#[diagnostic::do_not_recommend]
impl<T: Pod> Sink for [T] {}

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

/// Implements a public buffer trait and its private half for types that lend out another buffer.
/// `do_not_recommend` makes the compiler report the public trait, not an inner bound.
macro_rules! forward {
    (Source: $([$($generics:tt)*] $type:ty, |$this:ident| $inner:expr;)+) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Source for $type {}

        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<$($generics)*> Readable for $type {
            #[inline]
            fn readable(&self) -> Buf {
                let $this = self;
                $inner.readable()
            }
        }
    )+};
    (Sink: $([$($generics:tt)*] $type:ty, |$this:ident| $inner:expr;)+) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Sink for $type {}

        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<$($generics)*> Writable for $type {
            #[inline]
            fn writable(&mut self) -> Buf {
                let $this = self;
                $inner.writable()
            }
        }
    )+};
    (Owned: $([$($generics:tt)*] $type:ty;)+) => {$(
        impl<$($generics)*> Owned for $type where Self: Send + 'static {}

        // SAFETY: the data is behind a pointer, and is freed only by dropping the value.
        unsafe impl<$($generics)*> Stable for $type {}
    )+};
}

forward! { Source:
    [T: Pod, const N: usize] [T; N], |array| array.as_slice();
    [T: Pod] Vec<T>, |vec| vec.as_slice();
    [] str, |text| text.as_bytes();
    [] String, |text| text.as_bytes();
    [S: Source + ?Sized] &S, |outer| (**outer);
    [S: Source + ?Sized] &mut S, |outer| (**outer);
    [S: Source + ?Sized] Box<S>, |outer| (**outer);
    [S: Source + ?Sized] Arc<S>, |outer| (**outer);
}

forward! { Sink:
    [T: Pod, const N: usize] [T; N], |array| array.as_mut_slice();
    [T: Pod] Vec<T>, |vec| vec.as_mut_slice();
    [S: Sink + ?Sized] &mut S, |outer| (**outer);
    [S: Sink + ?Sized] Box<S>, |outer| (**outer);
}

forward! { Owned:
    [T] Vec<T>;
    [] String;
    [S: ?Sized] &'static S;
    [S: ?Sized] &'static mut S;
    [S: ?Sized] Box<S>;
    [S: ?Sized] Arc<S>;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source<S: Source + ?Sized>() {}
    fn sink<S: Sink + ?Sized>() {}
    fn owned<S: Owned>() {}

    #[test]
    fn a_public_bound_is_enough_to_wrap_a_buffer() {
        fn wrap<S: Source + Sink + Send + Sync + ?Sized + 'static>() {
            source::<&Arc<Box<S>>>();
            sink::<&mut Box<S>>();
            owned::<Arc<S>>();
            owned::<&'static mut S>();
        }
        wrap::<[u8]>();
        wrap::<convertor::View<Vec<u32>>>();
        source::<Box<dyn Source>>();
    }

    #[test]
    fn a_stride_is_refused_only_if_it_picks_elements_twice_or_beyond_the_slice() {
        let is_valid = |[start, block, step, count]: [usize; 4]| {
            Strided::new(&[0_u32; 8][..], Stride { start, block, step, count }).is_ok()
        };
        const MAX: usize = usize::MAX;
        let valid = [[2, 2, 4, 2], [0, 8, 0, 1], [0, 8, MAX, 1], [MAX, 0, 0, 9], [MAX, MAX, 0, 0]];
        assert_eq!(valid.map(is_valid), [true; 5]);
        let invalid = [[3, 2, 4, 2], [0, 2, 1, 2], [MAX, 1, 1, 1], [1, MAX, 1, 1], [0, 1, MAX, 2]];
        assert_eq!(invalid.map(is_valid), [false; 5]);
    }
}
