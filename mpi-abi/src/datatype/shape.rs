//! Where the bytes of a message lie.

use std::collections::TryReserveError;
use std::mem;
use std::sync::Arc;

use pml::Raw;

use crate::abi::Address;

/// Why a shape or a layout could not be made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShapeError {
    /// The data would not fit the address space.
    TooLarge,
    OutOfMemory,
}

impl From<TryReserveError> for ShapeError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

/// Checks the result of arithmetic on the length of a message.
pub(super) fn valid_len(len: Option<usize>) -> Result<usize, ShapeError> {
    len.filter(|&len| isize::try_from(len).is_ok()).ok_or(ShapeError::TooLarge)
}

/// Trees up to this deep are walked and dropped by recursion. Deeper ones need a stack on the heap,
/// since the thread's own may be small.
pub(super) const MAX_RECURSION: usize = 4;

/// Runs of bytes, in message order, as a tree that is no larger than the calls that made it.
///
/// Positions are relative in a datatype. Shifted by a buffer's address they are absolute, and the
/// shape stands for that memory: whoever makes one keeps the memory valid while it is in use.
#[derive(Debug, Clone, Default)]
pub(crate) struct Shape {
    pub(super) at: isize,
    pub(super) len: usize,
    /// `None` for a single run.
    pub(super) node: Option<Arc<Node>>,
}

#[derive(Debug)]
pub(super) struct Node {
    /// The number of nodes on the longest path down from here, counting this one.
    depth: usize,
    pub(super) form: Form,
}

/// How a shape is made of others. No part is empty.
#[derive(Debug)]
pub(super) enum Form {
    Repeat(Elements),
    /// Each part with the offset in the message at which it ends.
    List(Vec<(usize, Shape)>),
    /// A compact list, whose parts are all runs or else all consist of the same elements.
    Indexed(Vec<Entry>, Option<Elements>),
}

/// Copies of a shape, `stride` apart. The length of whatever holds them says how many there are.
#[derive(Debug, Clone)]
pub(super) struct Elements {
    pub(super) each: Shape,
    pub(super) stride: isize,
}

/// One block of an indexed shape. A program may have many millions, so it takes only 12 bytes.
#[derive(Debug, Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Entry {
    pub(super) at: isize,
    /// The offset in the message at which the block ends.
    pub(super) end: u32,
}

impl Shape {
    pub(crate) const EMPTY: Self = Self::run(0, 0);

    pub(crate) const fn run(at: isize, len: usize) -> Self {
        Self { at, len, node: None }
    }

    /// The memory of `slice`, which must stay borrowed while the shape is in use.
    pub(crate) fn of<T: bytemuck::Pod>(slice: &mut [T]) -> Self {
        Self::run(Address::of(slice.as_mut_ptr()).0 as isize, size_of_val(slice))
    }

    /// The `len` bytes that `form` describes.
    pub(super) fn nested(len: usize, form: Form) -> Self {
        let below = match &form {
            Form::Repeat(elements) | Form::Indexed(_, Some(elements)) => elements.each.depth(),
            Form::List(parts) => parts.iter().map(|(_, part)| part.depth()).max().unwrap_or(0),
            Form::Indexed(_, None) => 0,
        };
        Self { at: 0, len, node: Some(Arc::new(Node { depth: below + 1, form })) }
    }

    /// The length of the message.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn depth(&self) -> usize {
        self.node.as_ref().map_or(0, |node| node.depth)
    }

    #[inline]
    pub(super) fn is_run(&self) -> bool {
        self.node.is_none()
    }

    pub(crate) fn shifted(self, by: isize) -> Self {
        Self { at: self.at.wrapping_add(by), ..self }
    }

    /// `count` of these, `stride` apart.
    pub(crate) fn repeated(&self, count: usize, stride: isize) -> Result<Self, ShapeError> {
        let len = valid_len(self.len.checked_mul(count))?;
        Ok(match self.node {
            _ if len == 0 => Self::EMPTY,
            _ if count == 1 => self.clone(),
            None if stride == self.len as isize => Self::run(self.at, len),
            _ => Self::nested(len, Form::Repeat(Elements { each: self.clone(), stride })),
        })
    }

    /// The start, if it is a single run.
    pub(crate) fn contiguous(&self) -> Option<Address> {
        self.is_run().then_some(Address(self.at as usize))
    }

    pub(crate) fn as_raw(&self) -> Option<Raw> {
        // SAFETY: whoever made the shape keeps its memory valid. That is the C caller's, who answers
        // for what it sends being initialised, or the library's own, which starts as zeros and is
        // written only from messages, from the caller's data and with whole values of operations.
        self.contiguous().map(|start| unsafe { Raw::new(start.as_ptr(), self.len) })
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
