//! What collectives read and write.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::with_exposed_provenance;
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

/// Stands for an input that is in the output buffer already.
///
/// | In | The input is |
/// |---|---|
/// | a reduction, a scan or an all-to-all | the whole buffer |
/// | an all-gather, or the root of a gather | this rank's block of it |
///
/// In a scatter it stands for the output of a root that leaves its own block where it is. A
/// neighbour exchange cannot be in place.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct InPlace;

/// A buffer given by its addresses, for device memory and foreign interfaces. Nothing checks that
/// it outlives its collective.
#[derive(Debug, Clone)]
pub struct Raw<T = u8> {
    address: usize,
    len: usize,
    /// Where the bytes are, if not in one run.
    shape: Option<Box<Shape>>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> Raw<T> {
    /// The `count` elements at `address`, in host or device memory.
    ///
    /// # Safety
    ///
    /// From the start of each collective on this value until it ends, the bytes are as
    /// [`pml::Raw::new`] asks: for a send if they are an input, and for both if an output.
    #[inline(always)]
    pub unsafe fn new(address: *mut T, count: usize) -> Self {
        let (address, len) = (address.expose_provenance(), count * size_of::<T>());
        Self { address, len, shape: None, element: PhantomData }
    }

    /// The elements that the bytes of `shape` make up.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), for the bytes that the collective uses. They are all in one kind
    /// of memory, and their provenance has been exposed.
    pub unsafe fn scattered(shape: Shape) -> Self {
        let (address, len) = (shape.contiguous(), shape.packed_len());
        let shape = address.is_none().then(|| Box::new(shape));
        Self { address: address.unwrap_or(0), len, shape, element: PhantomData }
    }
}

/// A buffer in contiguous host memory, or none, with its type and lifetime erased.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Plain {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) is_in_place: bool,
}

impl Plain {
    const IN_PLACE: Self = Self { address: 1, len: 0, is_in_place: true };

    #[inline(always)]
    fn new(address: usize, len: usize) -> Self {
        // The address of an empty buffer may be null, which no slice's may.
        Self { address: address.max(1), len, is_in_place: false }
    }
}

/// Any buffer with its type and lifetime erased.
#[derive(Debug)]
pub(crate) enum Region {
    Plain(Plain),
    /// Data that has gaps, or is on a device.
    Other(RawShape),
}

impl Region {
    pub(crate) fn plain(&self) -> Option<Plain> {
        if let Self::Plain(plain) = self { Some(*plain) } else { None }
    }

    pub(crate) fn is_in_place(&self) -> bool {
        self.plain().is_some_and(|it| it.is_in_place)
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Plain(plain) => plain.len,
            Self::Other(other) => other.shape().packed_len(),
        }
    }

    /// # Safety
    ///
    /// The bytes are valid host memory for as long as the region is in use.
    unsafe fn on_host(shape: Shape) -> Self {
        match shape.contiguous() {
            Some(address) => Self::Plain(Plain::new(address, shape.packed_len())),
            // SAFETY: as the caller promises.
            None => Self::Other(unsafe { RawShape::host(shape) }),
        }
    }
}

/// # Safety
///
/// What the methods give can be read, from any thread, for as long as `self` stays borrowed.
pub(crate) unsafe trait Readable {
    /// The buffer, if it is plain and that is quick to tell.
    fn plain_input(&self, classifier: &Classifier) -> Option<Plain>;

    /// The buffer otherwise.
    fn other_input(&self, _: &Classifier) -> Result<Region, convertor::Error> {
        unreachable!("it is always plain")
    }
}

/// # Safety
///
/// As for [`Readable`], and it can also be filled with any bytes.
pub(crate) unsafe trait Writable {
    fn plain_output(&mut self, classifier: &Classifier) -> Option<Plain>;

    fn other_output(&mut self, _: &Classifier) -> Result<Region, convertor::Error> {
        unreachable!("it is always plain")
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Input<T> for [T] {}
#[diagnostic::do_not_recommend]
impl<T: Pod> Output<T> for [T] {}

// SAFETY: plain data has no padding and no interior mutability.
unsafe impl<T: Pod> Readable for [T] {
    #[inline(always)]
    fn plain_input(&self, _: &Classifier) -> Option<Plain> {
        Some(Plain::new(self.as_ptr().expose_provenance(), size_of_val(self)))
    }
}

// SAFETY: any bytes are valid plain data.
unsafe impl<T: Pod> Writable for [T] {
    #[inline(always)]
    fn plain_output(&mut self, _: &Classifier) -> Option<Plain> {
        let len = size_of_val(self);
        Some(Plain::new(self.as_mut_ptr().expose_provenance(), len))
    }
}

impl<T: Pod, B: Deref<Target = [T]>> Input<T> for View<B> {}
impl<T: Pod, B: DerefMut<Target = [T]>> Output<T> for View<B> {}

// SAFETY: the shape lies in a slice of plain data, which stays borrowed with the view.
unsafe impl<T: Pod, B: Deref<Target = [T]>> Readable for View<B> {
    fn plain_input(&self, _: &Classifier) -> Option<Plain> {
        None
    }

    fn other_input(&self, _: &Classifier) -> Result<Region, convertor::Error> {
        // SAFETY: as above.
        self.shape().map(|shape| unsafe { Region::on_host(shape) })
    }
}

// SAFETY: as above.
unsafe impl<T: Pod, B: DerefMut<Target = [T]>> Writable for View<B> {
    fn plain_output(&mut self, _: &Classifier) -> Option<Plain> {
        None
    }

    fn other_output(&mut self, _: &Classifier) -> Result<Region, convertor::Error> {
        // SAFETY: as above.
        self.shape_mut().map(|shape| unsafe { Region::on_host(shape) })
    }
}

impl<T> Input<T> for Raw<T> {}
impl<T> Output<T> for Raw<T> {}

// SAFETY: whoever made the value promised it.
unsafe impl<T> Readable for Raw<T> {
    #[inline(always)]
    fn plain_input(&self, classifier: &Classifier) -> Option<Plain> {
        let is_foreign = || classifier.is_foreign(with_exposed_provenance(self.address));
        let is_plain = self.shape.is_none() && (self.len == 0 || !is_foreign());
        is_plain.then_some(Plain::new(self.address, self.len))
    }

    fn other_input(&self, classifier: &Classifier) -> Result<Region, convertor::Error> {
        let shape = self.shape.as_deref().cloned().unwrap_or(Shape::run(self.address, self.len));
        // SAFETY: as above.
        Ok(Region::Other(unsafe { RawShape::new(shape, classifier) }))
    }
}

// SAFETY: whoever made the value promised it.
unsafe impl<T> Writable for Raw<T> {
    #[inline(always)]
    fn plain_output(&mut self, classifier: &Classifier) -> Option<Plain> {
        self.plain_input(classifier)
    }

    fn other_output(&mut self, classifier: &Classifier) -> Result<Region, convertor::Error> {
        self.other_input(classifier)
    }
}

/// Implements the private half of a buffer trait for types that lend out another buffer, or that
/// stand for [`InPlace`] if they have none.
macro_rules! forward {
    ($trait:ident::{$plain:ident, $other:ident}($self:ty):
        $([$($generics:tt)*] $type:ty, |$this:pat_param| $inner:expr;)+
    ) => {$(
        // SAFETY: borrowing `self` borrows the inner buffer, whose promise carries over.
        unsafe impl<$($generics)*> $trait for $type {
            #[inline(always)]
            fn $plain(self: $self, classifier: &Classifier) -> Option<Plain> {
                let $this = self;
                match $inner {
                    Some(inner) => inner.$plain(classifier),
                    None => Some(Plain::IN_PLACE),
                }
            }

            fn $other(self: $self, classifier: &Classifier) -> Result<Region, convertor::Error> {
                let $this = self;
                $inner.map_or(Ok(Region::Plain(Plain::IN_PLACE)), |inner| inner.$other(classifier))
            }
        }
    )+};
}

forward! { Readable::{plain_input, other_input}(&Self):
    [T: Pod, const N: usize] [T; N], |array| Some(array.as_slice());
    [T: Pod] Vec<T>, |vec| Some(vec.as_slice());
    [B: Readable + ?Sized] &B, |outer| Some::<&B>(outer);
    [B: Readable + ?Sized] &mut B, |outer| Some::<&B>(outer);
    [B: Readable + ?Sized] Box<B>, |outer| Some::<&B>(outer);
    [B: Readable + ?Sized] Arc<B>, |outer| Some::<&B>(outer);
    [B: Readable] Option<B>, |option| option.as_ref();
    [] InPlace, |_| None::<&[u8]>;
}

forward! { Writable::{plain_output, other_output}(&mut Self):
    [T: Pod, const N: usize] [T; N], |array| Some(array.as_mut_slice());
    [T: Pod] Vec<T>, |vec| Some(vec.as_mut_slice());
    [B: Writable + ?Sized] &mut B, |outer| Some::<&mut B>(outer);
    [B: Writable + ?Sized] Box<B>, |outer| Some::<&mut B>(outer);
    [B: Writable] Option<B>, |option| option.as_mut();
    [] InPlace, |_| None::<&mut [u8]>;
}

impl<T: Pod, const N: usize> Input<T> for [T; N] {}
impl<T: Pod> Input<T> for Vec<T> {}
impl<T, B: Input<T> + ?Sized> Input<T> for &B {}
impl<T, B: Input<T> + ?Sized> Input<T> for &mut B {}
impl<T, B: Input<T> + ?Sized> Input<T> for Box<B> {}
impl<T, B: Input<T> + ?Sized> Input<T> for Arc<B> {}
/// `None` stands for [`InPlace`], for a choice that is made at run time.
impl<T, B: Input<T>> Input<T> for Option<B> {}
impl<T> Input<T> for InPlace {}

impl<T: Pod, const N: usize> Output<T> for [T; N] {}
impl<T: Pod> Output<T> for Vec<T> {}
impl<T, B: Output<T> + ?Sized> Output<T> for &mut B {}
impl<T, B: Output<T> + ?Sized> Output<T> for Box<B> {}
/// `None` stands for [`InPlace`].
impl<T, B: Output<T>> Output<T> for Option<B> {}
impl<T> Output<T> for InPlace {}
