//! MPI's type signatures: which scalars a message holds, wherever they lie in memory.

use std::sync::Arc;
use std::{fmt, mem, slice};

use crate::error::Result;
use crate::shape::valid_len;

/// A kind of value that has no parts, such as one of MPI's basic datatypes.
pub trait Scalar: Copy + PartialEq {
    /// The bytes in one value.
    fn size(self) -> usize;
}

/// The sequence of scalars in one element, like MPI's type signature. It is no larger than the
/// calls that made it, and cloning one is cheap.
///
/// ```
/// use convertor::{Scalar, Signature};
///
/// #[derive(Debug, Clone, Copy, PartialEq)]
/// enum Number { Int = 4, Double = 8 }
///
/// impl Scalar for Number {
///     fn size(self) -> usize { self as usize }
/// }
///
/// let (int, double) = (Signature::of(Number::Int), Signature::of(Number::Double));
/// let particle = Signature::structure([(1, &int), (3, &double)])?;
///
/// // A message of 40 bytes has a whole particle, and two numbers of the next.
/// assert_eq!(particle.scalars_in(40), Some(6));
/// assert_eq!(particle.scalars_in(41), None);
/// assert!(particle.runs().eq([(Number::Int, 1), (Number::Double, 3)]));
/// # Ok::<(), convertor::Error>(())
/// ```
///
/// # Errors
///
/// Each method that makes a signature may give [`Error::TooLarge`](crate::Error::TooLarge), and one
/// that takes a list may give [`Error::OutOfMemory`](crate::Error::OutOfMemory).
#[derive(Debug, Clone)]
pub struct Signature<S> {
    /// How many times the pattern is repeated.
    count: usize,
    pattern: Pattern<S>,
}

#[derive(Debug, Clone)]
enum Pattern<S> {
    Scalar(S),
    Record(Arc<Record<S>>),
}

/// A sequence of fields. None of them is empty, and there is never just one.
struct Record<S> {
    fields: Vec<Signature<S>>,
    length: Length,
}

/// The length of a sequence, in both units.
#[derive(Debug, Clone, Copy, Default)]
struct Length {
    bytes: usize,
    scalars: usize,
}

impl<S: Scalar> Signature<S> {
    /// One scalar.
    pub fn of(scalar: S) -> Self {
        Self { count: (scalar.size() > 0).into(), pattern: Pattern::Scalar(scalar) }
    }

    /// `count` elements, one after another.
    pub fn repeated(&self, count: usize) -> Result<Self> {
        valid_len(self.size().checked_mul(count))?;
        Ok(Self { count: self.count * count, pattern: self.pattern.clone() })
    }

    /// Fields given as `(number of elements, their signature)`.
    pub fn structure<'a>(parts: impl IntoIterator<Item = (usize, &'a Self)>) -> Result<Self>
    where
        S: 'a,
    {
        let (mut fields, mut length) = (Vec::<Self>::new(), Length::default());
        for (count, part) in parts {
            let field = part.repeated(count)?;
            length.bytes = valid_len(length.bytes.checked_add(field.size()))?;
            length.scalars += field.length().scalars;
            match fields.last_mut() {
                _ if field.count == 0 => {}
                Some(last) if last.pattern.is(&field.pattern) => last.count += field.count,
                _ => {
                    fields.try_reserve(1)?;
                    fields.push(field);
                }
            }
        }
        if let [only] = &fields[..] {
            return Ok(only.clone());
        }
        fields.shrink_to_fit();
        let count = (!fields.is_empty()).into();
        Ok(Self { count, pattern: Pattern::Record(Arc::new(Record { fields, length })) })
    }

    /// The bytes in one element.
    pub fn size(&self) -> usize {
        self.length().bytes
    }

    /// The number of scalars in the first `len` bytes of a message of these elements, as with
    /// `MPI_Get_elements`. `None` if no scalar ends there.
    pub fn scalars_in(&self, len: usize) -> Option<usize> {
        self.measure(len, |length| (length.bytes, length.scalars))
    }

    /// The bytes in the first `scalars` scalars of a message of these elements. `None` if no
    /// message could have that many.
    pub fn len_of(&self, scalars: usize) -> Option<usize> {
        valid_len(self.measure(scalars, |length| (length.scalars, length.bytes))).ok()
    }

    /// The scalars of one element in order, as `(scalar, how many in a row)`.
    pub fn runs(&self) -> impl Iterator<Item = (S, usize)> {
        // For each record that has been entered: its fields, those that are left of this
        // repetition, and how many repetitions follow.
        let mut stack = vec![(&[][..], slice::from_ref(self).iter(), 0)];
        std::iter::from_fn(move || {
            loop {
                let (fields, left, repetitions) = stack.last_mut()?;
                match left.next() {
                    Some(Self { count: 0, .. }) => {}
                    Some(&Self { count, pattern: Pattern::Scalar(scalar) }) => {
                        return Some((scalar, count));
                    }
                    Some(Self { count, pattern: Pattern::Record(record) }) => {
                        stack.push((&record.fields, record.fields.iter(), count - 1));
                    }
                    None if *repetitions == 0 => drop(stack.pop()),
                    None => (*left, *repetitions) = (fields.iter(), *repetitions - 1),
                }
            }
        })
    }

    fn length(&self) -> Length {
        let Length { bytes, scalars } = self.pattern.length();
        Length { bytes: bytes * self.count, scalars: scalars * self.count }
    }

    /// Converts the length of the start of a message. `units` gives a length in the unit of `left`
    /// and in that of the result.
    fn measure(&self, mut left: usize, units: fn(Length) -> (usize, usize)) -> Option<usize> {
        if self.count == 0 {
            return (left == 0).then_some(0);
        }
        let (mut pattern, mut sum) = (&self.pattern, 0_usize);
        loop {
            let (from, to) = units(pattern.length());
            (sum, left) = (sum.checked_add((left / from).checked_mul(to)?)?, left % from);
            let Pattern::Record(record) = pattern else { return (left == 0).then_some(sum) };
            for field in &record.fields {
                let (from, to) = units(field.length());
                if left < from {
                    pattern = &field.pattern;
                    break;
                }
                (sum, left) = (sum.checked_add(to)?, left - from);
            }
            if left == 0 {
                return Some(sum);
            }
        }
    }
}

impl<S: Scalar> Pattern<S> {
    fn length(&self) -> Length {
        match self {
            Self::Scalar(scalar) => Length { bytes: scalar.size(), scalars: 1 },
            Self::Record(record) => record.length,
        }
    }

    /// Whether both are the same scalar, or the very same record.
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Scalar(one), Self::Scalar(other)) => one == other,
            (Self::Record(one), Self::Record(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}

/// Leaves out the fields, which may be too many or too deep to print.
impl<S> fmt::Debug for Record<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record").field("length", &self.length).finish_non_exhaustive()
    }
}

/// Records may be nested too deeply to be dropped by recursion.
impl<S> Drop for Record<S> {
    fn drop(&mut self) {
        let mut fields = mem::take(&mut self.fields);
        while let Some(field) = fields.pop() {
            if let Pattern::Record(record) = field.pattern
                && let Some(mut unshared) = Arc::into_inner(record)
            {
                fields.append(&mut unshared.fields);
            }
        }
    }
}
