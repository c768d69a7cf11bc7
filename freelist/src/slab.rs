//! One allocation, cut into items.
//!
//! ```text
//! | pad | node | buffer | pad | node | buffer | pad |
//!              ^ aligned             ^ aligned
//!       |<------ stride ----->|
//! ```
//!
//! The padding goes before a node, so a buffer always starts where its node ends.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::shared::Shared;

/// The part of an item that precedes its buffer.
pub(crate) struct Node<H, S> {
    /// Written once, when the item is first taken.
    pub(crate) slab: NonNull<Slab<S>>,
    /// Initialised only while an `Item` owns the node.
    pub(crate) header: H,
}

/// What the items of one allocation have in common. It never changes.
pub(crate) struct Slab<S> {
    pub(crate) shared: NonNull<Shared<S>>,
    pub(crate) buffer_len: usize,
    /// Declared before the memory, so that a registration ends before its pages are freed.
    pub(crate) value: S,
    pub(crate) memory: Memory,
}

/// Where the nodes of a slab lie.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    /// The offset of the first node.
    pub(crate) first: usize,
    pub(crate) stride: usize,
    pub(crate) layout: Layout,
}

impl Geometry {
    /// Lays out `items` nodes of layout `node` with their buffers, in a slab whose address and
    /// length are multiples of `granule`. Gives `None` if that overflows.
    pub(crate) fn new(
        node: Layout,
        buffer: Layout,
        items: usize,
        granule: usize,
    ) -> Option<Geometry> {
        // A node's size is a multiple of its alignment, so one that ends aligned starts aligned.
        let align = buffer.align().max(node.align());
        let first = node.size().checked_next_multiple_of(align)? - node.size();
        let item = node.size().checked_add(buffer.size())?;
        let stride = item.checked_next_multiple_of(align)?;
        let len =
            stride.checked_mul(items.checked_sub(1)?)?.checked_add(first)?.checked_add(item)?;
        let len = len.checked_next_multiple_of(granule)?;
        let layout = Layout::from_size_align(len, align.max(granule)).ok()?;
        Some(Geometry { first, stride, layout })
    }
}

/// Heap memory that starts as zeros.
pub(crate) struct Memory {
    start: NonNull<u8>,
    layout: Layout,
}

impl Memory {
    pub(crate) fn zeroed(layout: Layout) -> Option<Memory> {
        assert_ne!(layout.size(), 0, "a slab holds at least one node");
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Memory { start, layout })
    }

    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.layout.size())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated this address with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
