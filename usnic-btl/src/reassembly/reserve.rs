//! Growing a queue without aborting when the heap has run out.

use std::collections::VecDeque;

/// Whether `queue` can now hold `len` entries in all without allocating.
#[inline]
pub(crate) fn make_room<T>(queue: &mut VecDeque<T>, len: usize) -> bool {
    len <= queue.capacity() || grow(queue, len)
}

/// Whether `queue` can now take one more entry without allocating.
#[inline]
pub(crate) fn room_for_one<T>(queue: &mut VecDeque<T>) -> bool {
    make_room(queue, queue.len() + 1)
}

#[cold]
#[inline(never)]
fn grow<T>(queue: &mut VecDeque<T>, len: usize) -> bool {
    queue.try_reserve(len - queue.len()).is_ok()
}
