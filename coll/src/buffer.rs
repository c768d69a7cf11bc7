//! What collectives read and write.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use bytemuck::Pod;
use convertor::{Shape, View};
use pml::RawShape;
use pml::btl::Classifier;

/// Elements of type `T` that a collective reads. The trait is sealed.
#[diagnostic::on_unimplemented(
    note = "an `Input` is a slice, array or `Vec` of `Pod` values, a `convertor::View`, a `Raw`, \
            `InPlace`, or a reference, `Box` or `Arc` of one of these"
)]
#[expect(private_bounds, reason = "sealed")]
pub trait Input<T>: Readable {}

/// Elements of type `T` that a collective writes. A `Vec` takes as many as its length, and does not
/// grow. The trait is sealed.
#[diagnostic::on_unimplemented(
    note = "an `Output` is a slice, array or `Vec` of `Pod` values, a `convertor::View`, a `Raw`, \
            or a `&mut` or `Box` of one of these"
)]
#[expect(private_bounds, reason = "sealed")]
pub trait Output<T>: Writable {}

/// Stands for an input that is in the output buffer already. In a scatter it stands for the output
/// of a root that leaves its own block where it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct InPlace;

/// A buffer given by its addresses, for device memory and foreign interfaces. Nothing checks that it
/// outlives its collective.
#[derive(Debug, Clone)]
pub struct Raw<T = u8>(Shape, PhantomData<fn(T) -> T>);

impl<T: Pod> Raw<T> {
    /// The `count` elements at `address`, in host or device memory.
    ///
    /// # Safety
    ///
    /// From the start of each collective on this value until it ends, the bytes are as
    /// [`pml::Raw::new`] asks: for a send if they are an input, and for both if an output.
    pub unsafe fn new(address: *mut T, count: usize) -> Self {
        Self(Shape::run(address.expose_provenance(), count * size_of::<T>()), PhantomData)
    }

    /// The elements that the bytes of `shape` make up.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), for the bytes that the collective uses. They are all in one kind
    /// of memory, and their provenance has been exposed.
    #[inline]
    pub unsafe fn scattered(shape: Shape) -> Self {
        Self(shape, PhantomData)
    }
}

/// A buffer with its type and lifetime erased.
#[derive(Debug)]
pub(crate) enum Region {
    InPlace,
    Host {
        address: usize,
        len: usize,
    },
    /// Data that has gaps, or is on a device.
    Other(RawShape),
}

impl Region {
    pub(crate) const EMPTY: Self = Self::Host { address: 1, len: 0 };

    /// The address and the length, unless it has gaps or is on a device.
    #[inline(always)]
    pub(crate) fn plain(&self) -> Option<(usize, usize)> {
        match *self {
            Self::InPlace => Some((1, 0)),
            Self::Host { address, len } => Some((address, len)),
            Self::Other(_) => None,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::InPlace => 0,
            Self::Host { len, .. } => *len,
            Self::Other(other) => other.shape().packed_len(),
        }
    }

    /// # Safety
    ///
    /// The bytes are valid for as long as the region is in use. Without a `classifier`, they are in
    /// host memory.
    #[inline(always)]
    unsafe fn of(shape: &Shape, classifier: Option<&Classifier>) -> Self {
        let is_foreign =
            |at| classifier.is_some_and(|it| it.is_foreign(with_exposed_provenance_mut(at)));
        match (shape.contiguous(), classifier) {
            _ if shape.packed_len() == 0 => Self::EMPTY,
            (Some(address), _) if !is_foreign(address) => {
                Self::Host { address, len: shape.packed_len() }
            }
            // SAFETY: as the caller promises.
            (_, Some(classifier)) => {
                Self::Other(unsafe { RawShape::new(shape.clone(), classifier) })
            }
            // SAFETY: as the caller promises.
            (_, None) => Self::Other(unsafe { RawShape::host(shape.clone()) }),
        }
    }
}

/// # Safety
///
/// The region can be read, from any thread, for as long as `self` stays borrowed.
pub(crate) unsafe trait Readable {
    fn readable(&self, classifier: &Classifier) -> Result<Region, convertor::Error>;
}

/// # Safety
///
/// The region can be read, and filled with any bytes, from any thread, for as long as `self` stays
/// borrowed.
pub(crate) unsafe trait Writable {
    fn writable(&mut self, classifier: &Classifier) -> Result<Region, convertor::Error>;
}

/// Implements `Input` and `Output`, each with its private half. The callers say why that is sound.
macro_rules! buffers {
    ($(Input for [$($generics:tt)*] $type:ty, |$this:ident, $classifier:pat_param| $region:expr;)+) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Input<T> for $type {}

        // SAFETY: see where the macro is used.
        unsafe impl<$($generics)*> Readable for $type {
            #[inline(always)]
            fn readable(&self, $classifier: &Classifier) -> Result<Region, convertor::Error> {
                let $this = self;
                $region
            }
        }
    )+};
    ($(Output for [$($generics:tt)*] $type:ty, |$this:ident, $classifier:pat_param| $region:expr;)+) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Output<T> for $type {}

        // SAFETY: see where the macro is used.
        unsafe impl<$($generics)*> Writable for $type {
            #[inline(always)]
            fn writable(&mut self, $classifier: &Classifier) -> Result<Region, convertor::Error> {
                let $this = self;
                $region
            }
        }
    )+};
}

// Plain data has no padding and no interior mutability.
buffers! {
    Input for [T: Pod] [T], |slice, _| {
        Ok(Region::Host { address: slice.as_ptr().expose_provenance(), len: size_of_val(slice) })
    };
    Input for [T: Pod, const N: usize] [T; N], |array, it| array.as_slice().readable(it);
    Input for [T: Pod] Vec<T>, |vec, it| vec.as_slice().readable(it);
    // SAFETY: the shape is that of a slice, which stays borrowed with the view.
    Input for [T: Pod, B: Deref<Target = [T]>] View<B>, |view, _| Ok(unsafe { Region::of(&view.shape()?, None) });
    // SAFETY: whoever made the value promised it.
    Input for [T: Pod] Raw<T>, |raw, it| Ok(unsafe { Region::of(&raw.0, Some(it)) });
}

// Any bytes are valid plain data.
buffers! {
    Output for [T: Pod] [T], |slice, _| {
        let len = size_of_val(slice);
        Ok(Region::Host { address: slice.as_mut_ptr().expose_provenance(), len })
    };
    Output for [T: Pod, const N: usize] [T; N], |array, it| array.as_mut_slice().writable(it);
    Output for [T: Pod] Vec<T>, |vec, it| vec.as_mut_slice().writable(it);
    // SAFETY: the shape is that of a slice, which stays borrowed with the view.
    Output for [T: Pod, B: DerefMut<Target = [T]>] View<B>, |view, _| Ok(unsafe { Region::of(&view.shape_mut()?, None) });
    Output for [T: Pod] Raw<T>, |raw, it| raw.readable(it);
}

/// Makes buffers of types that lend out another.
macro_rules! pointers {
    ($public:ident, $private:ident, $method:ident, $this:ty: $($type:ty),+) => {$(
        #[diagnostic::do_not_recommend]
        impl<T, B: $public<T> + ?Sized> $public<T> for $type {}

        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<B: $private + ?Sized> $private for $type {
            #[inline(always)]
            fn $method(self: $this, it: &Classifier) -> Result<Region, convertor::Error> {
                (**self).$method(it)
            }
        }
    )+};
}

pointers!(Input, Readable, readable, &Self: &B, &mut B, Box<B>, Arc<B>);
pointers!(Output, Writable, writable, &mut Self: &mut B, Box<B>);

impl<T> Input<T> for InPlace {}
impl<T> Output<T> for InPlace {}

// SAFETY: it has no bytes.
unsafe impl Readable for InPlace {
    #[inline(always)]
    fn readable(&self, _: &Classifier) -> Result<Region, convertor::Error> {
        Ok(Region::InPlace)
    }
}

// SAFETY: it has no bytes.
unsafe impl Writable for InPlace {
    #[inline(always)]
    fn writable(&mut self, _: &Classifier) -> Result<Region, convertor::Error> {
        Ok(Region::InPlace)
    }
}

/// `None` stands for [`InPlace`], for a choice that is made at run time.
impl<T, B: Input<T>> Input<T> for Option<B> {}
/// `None` stands for [`InPlace`].
impl<T, B: Output<T>> Output<T> for Option<B> {}

// SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
unsafe impl<B: Readable> Readable for Option<B> {
    #[inline(always)]
    fn readable(&self, classifier: &Classifier) -> Result<Region, convertor::Error> {
        self.as_ref().map_or(Ok(Region::InPlace), |inner| inner.readable(classifier))
    }
}

// SAFETY: as above.
unsafe impl<B: Writable> Writable for Option<B> {
    #[inline(always)]
    fn writable(&mut self, classifier: &Classifier) -> Result<Region, convertor::Error> {
        self.as_mut().map_or(Ok(Region::InPlace), |inner| inner.writable(classifier))
    }
}
