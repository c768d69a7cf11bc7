//! Where the bytes of a message lie, as a tree that is no larger than the calls that made it.

use std::sync::Arc;
use std::{fmt, mem};

use crate::address::Address;
use crate::error::{Error, Result};
use crate::row::{gather, scatter};

/// Checks the result of arithmetic on the length of a message.
#[inline]
pub(crate) fn valid_len(len: Option<usize>) -> Result<usize> {
    len.filter(|&len| isize::try_from(len).is_ok()).ok_or(Error::TooLarge)
}

/// Trees up to this deep are walked and dropped by recursion. Deeper ones need a stack on the heap,
/// since the thread's own may be small.
pub(crate) const MAX_RECURSION: usize = 4;

/// Runs of bytes at raw addresses, in message order. [`Layout::at`](crate::Layout::at) makes one,
/// and cloning one is cheap.
///
/// This is for memory that is not a slice: a C caller's buffer, several allocations at once, or a
/// device's. It borrows nothing, so packing it is `unsafe`. For a slice, use a
/// [`View`](crate::View).
///
/// ```
/// use convertor::{Layout, Shape};
///
/// let (header, text) = (*b">", *b"a.b.c");
/// let letters = Layout::of::<u8>().vector(3, 1, 2)?.at(text.as_ptr().expose_provenance(), 1)?;
/// let shape = Shape::joined([Shape::run(header.as_ptr().expose_provenance(), 1), letters])?;
///
/// let mut message = [0; 4];
/// // SAFETY: the runs lie in `header` and `text`, which are still alive.
/// unsafe { shape.pack(0, &mut message) };
/// assert_eq!(&message, b">abc");
/// # Ok::<(), convertor::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct Shape {
    /// An address, or a displacement if the shape is part of another or of a layout.
    pub(crate) at: isize,
    pub(crate) len: usize,
    /// `None` for a single run.
    pub(crate) node: Option<Arc<Node>>,
}

pub(crate) struct Node {
    /// The number of nodes on the longest path down from here, counting this one.
    depth: usize,
    pub(crate) form: Form,
}

/// How a shape is made of others. No part is empty.
pub(crate) enum Form {
    Repeat(Elements),
    /// Each part with the offset in the message at which it ends.
    List(Vec<(usize, Shape)>),
    /// A compact list, whose parts are all runs or else all consist of the same elements.
    Indexed(Vec<Entry>, Option<Elements>),
}

/// Copies of a shape, `stride` apart. The length of whatever holds them says how many there are.
#[derive(Debug, Clone)]
pub(crate) struct Elements {
    pub(crate) each: Shape,
    pub(crate) stride: isize,
}

/// One block of an indexed shape. A program may have many millions, so it takes only 12 bytes.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Entry {
    pub(crate) at: isize,
    /// The offset in the message at which the block ends.
    pub(crate) end: u32,
}

impl Shape {
    /// A message of no bytes.
    pub const EMPTY: Self = Self::run(0, 0);

    /// The `len` consecutive bytes at `address`.
    #[inline]
    pub const fn run(address: usize, len: usize) -> Self {
        Self { at: address as isize, len, node: None }
    }

    /// The `len` bytes that `form` describes.
    pub(crate) fn nested(len: usize, form: Form) -> Self {
        let below = match &form {
            Form::Repeat(elements) | Form::Indexed(_, Some(elements)) => elements.each.depth(),
            Form::List(parts) => parts.iter().map(|(_, part)| part.depth()).max().unwrap_or(0),
            Form::Indexed(_, None) => 0,
        };
        Self { at: 0, len, node: Some(Arc::new(Node { depth: below + 1, form })) }
    }

    /// The message's length in bytes.
    #[inline]
    pub fn packed_len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.node.as_ref().map_or(0, |node| node.depth)
    }

    #[inline]
    pub(crate) fn is_run(&self) -> bool {
        self.node.is_none()
    }

    #[inline]
    pub(crate) fn shifted(self, by: isize) -> Self {
        Self { at: self.at.wrapping_add(by), ..self }
    }

    /// `count` of these, `stride` apart.
    #[inline]
    pub(crate) fn repeated(&self, count: usize, stride: isize) -> Result<Self> {
        let len = valid_len(self.len.checked_mul(count))?;
        Ok(match self.node {
            _ if len == 0 => Self::EMPTY,
            _ if count == 1 => self.clone(),
            None if stride == self.len as isize => Self::run(self.at as usize, len),
            _ => Self::nested(len, Form::Repeat(Elements { each: self.clone(), stride })),
        })
    }

    /// The address of the whole message, if it is a single run and so needs no packing.
    #[inline]
    pub fn contiguous(&self) -> Option<usize> {
        self.is_run().then_some(self.at as usize)
    }

    /// Calls `visit(address, len)` for each run that holds some of the message's `len` bytes at
    /// `offset`, in order. This serves memory that has to be copied by other means.
    ///
    /// # Panics
    ///
    /// If those bytes reach beyond the message.
    pub fn for_each_run(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, usize)) {
        self.rows(Address(0), offset, len, |row| row.starts().for_each(|at| visit(at.0, row.len)));
    }

    /// Fills `out` with the message's bytes from `offset` on.
    ///
    /// # Safety
    ///
    /// Those bytes are initialised memory whose provenance has been
    /// [exposed](std::ptr#exposed-provenance). Nothing writes them during the call, and `out` does
    /// not overlap them.
    ///
    /// # Panics
    ///
    /// If the message ends before `out` is full.
    pub unsafe fn pack(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: the rows are the bytes that the caller vouches for.
        self.rows(Address(0), offset, out.len(), unsafe { gather(out) });
    }

    /// Stores `data` as the message's bytes from `offset` on.
    ///
    /// # Safety
    ///
    /// Those bytes are writable memory whose provenance has been
    /// [exposed](std::ptr#exposed-provenance). Nothing else uses them during the call, and `data`
    /// does not overlap them.
    ///
    /// # Panics
    ///
    /// If the message ends before `data` does.
    pub unsafe fn unpack(&self, offset: usize, data: &[u8]) {
        // SAFETY: the rows are the bytes that the caller vouches for.
        self.rows(Address(0), offset, data.len(), unsafe { scatter(data) });
    }
}

/// Leaves out the children, which may be too many or too deep to print.
impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("depth", &self.depth).finish_non_exhaustive()
    }
}

impl Node {
    /// Moves out the children that are too deep to be dropped by recursion.
    fn take_deep_children(&mut self, deep: &mut Vec<Arc<Self>>) {
        let mut take = |child: &mut Shape| {
            deep.extend(child.node.take_if(|node| node.depth > MAX_RECURSION));
        };
        match &mut self.form {
            Form::Repeat(elements) | Form::Indexed(_, Some(elements)) => take(&mut elements.each),
            Form::List(parts) => mem::take(parts).iter_mut().for_each(|(_, part)| take(part)),
            Form::Indexed(_, None) => {}
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.depth <= MAX_RECURSION {
            return;
        }
        let mut deep = Vec::new();
        self.take_deep_children(&mut deep);
        while let Some(child) = deep.pop() {
            if let Some(mut unshared) = Arc::into_inner(child) {
                unshared.take_deep_children(&mut deep);
            }
        }
    }
}
