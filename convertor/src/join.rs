//! Making one shape of many.

use std::mem;
use std::sync::Arc;

use crate::error::Result;
use crate::shape::{Elements, Entry, Form, Shape, valid_len};

/// Fewer blocks of one kind than this are not worth a node of their own.
const MIN_INDEXED: usize = 16;

impl Shape {
    /// The shapes one after another, as one message.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`](crate::Error::TooLarge) or
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn joined(shapes: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut list = List::default();
        shapes.into_iter().try_for_each(|shape| list.push(shape))?;
        Ok(list.finish())
    }
}

/// The parts of a list so far, each with the offset in the message at which it ends.
#[derive(Default)]
struct List(Vec<(usize, Shape)>);

impl List {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    fn push(&mut self, shape: Shape) -> Result<()> {
        let len = valid_len(self.len().checked_add(shape.len))?;
        match self.0.last_mut() {
            _ if shape.len == 0 => {}
            Some((end, last))
                if last.is_run()
                    && shape.is_run()
                    && last.at.wrapping_add_unsigned(last.len) == shape.at =>
            {
                (*end, last.len) = (len, last.len + shape.len);
            }
            _ => {
                self.0.try_reserve(1)?;
                self.0.push((len, shape));
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Shape {
        match self.0.len() {
            0 | 1 => self.0.pop().map_or(Shape::EMPTY, |(_, only)| only),
            _ => Shape::nested(self.len(), Form::List(self.0)),
        }
    }
}

/// Joins blocks one at a time, and stores consecutive blocks of one kind compactly.
#[derive(Default)]
pub(crate) struct Joiner {
    list: List,
    /// The latest blocks, which are not in the list yet.
    entries: Vec<Entry>,
    /// What those blocks consist of, or `None` if they are runs.
    elements: Option<Elements>,
}

impl Joiner {
    /// Adds `count` copies of `each`, the first at `at`, and `stride` apart.
    pub(crate) fn push(
        &mut self,
        at: isize,
        count: usize,
        stride: isize,
        each: &Shape,
    ) -> Result<()> {
        let len = match u32::try_from(valid_len(each.len.checked_mul(count))?) {
            Ok(0) => return Ok(()),
            Ok(len) => len,
            Err(_) => {
                self.flush()?;
                return self.list.push(each.repeated(count, stride)?.shifted(at));
            }
        };
        let same_elements = self.elements.as_ref().is_some_and(|it| it.are(each, stride));
        let is_run = !same_elements && each.is_run() && (count == 1 || stride == each.len as isize);
        let same_kind = same_elements || is_run && self.elements.is_none();
        if !same_kind || self.end_of(self.entries.len()).checked_add(len).is_none() {
            self.flush()?;
            self.elements = (!is_run).then(|| Elements { each: each.clone(), stride });
        }

        let at = if is_run { at.wrapping_add(each.at) } else { at };
        let end = self.end_of(self.entries.len()) + len;
        let last_start = self.end_of(self.entries.len().saturating_sub(1));
        match self.entries.last_mut() {
            Some(last)
                if is_run && last.at.wrapping_add((last.end - last_start) as isize) == at =>
            {
                last.end = end;
            }
            _ => {
                self.entries.try_reserve(1)?;
                self.entries.push(Entry { at, end });
            }
        }
        Ok(())
    }

    /// The bytes in the first `count` entries.
    fn end_of(&self, count: usize) -> u32 {
        count.checked_sub(1).map_or(0, |last| self.entries[last].end)
    }

    /// Moves the entries to the list.
    fn flush(&mut self) -> Result<()> {
        let elements = self.elements.take();
        if self.entries.len() >= MIN_INDEXED {
            let len = self.end_of(self.entries.len()) as usize;
            let mut entries = mem::take(&mut self.entries);
            entries.shrink_to_fit();
            return self.list.push(Shape::nested(len, Form::Indexed(entries, elements)));
        }
        let mut start = 0;
        for Entry { at, end } in self.entries.drain(..) {
            let len = (end - mem::replace(&mut start, end)) as usize;
            let block = match &elements {
                Some(Elements { each, stride }) => each.repeated(len / each.len, *stride)?,
                None => Shape::run(0, len),
            };
            self.list.push(block.shifted(at))?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Shape> {
        self.flush()?;
        self.list.0.shrink_to_fit();
        Ok(self.list.finish())
    }
}

impl Elements {
    /// Whether these are copies of that very shape, `stride` apart.
    fn are(&self, each: &Shape, stride: isize) -> bool {
        let identity = |shape: &Shape| (shape.at, shape.len, shape.node.as_ref().map(Arc::as_ptr));
        self.stride == stride && identity(&self.each) == identity(each)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::address::Address;

    #[test]
    fn runs_that_touch_become_one() {
        let pair = Shape::joined([Shape::run(8, 4), Shape::EMPTY, Shape::run(12, 4)]).unwrap();
        assert_eq!(pair.repeated(1 << 40, 8).unwrap().contiguous(), Some(8));
        assert_eq!(pair.repeated(2, 12).unwrap().contiguous(), None);
        assert_eq!(pair.repeated(1 << 60, 8).err(), Some(Error::TooLarge));
    }

    #[test]
    fn blocks_may_add_up_to_more_than_an_entry_can_count() {
        for (len, gap) in [(1 << 27, 0), (1 << 27, 1), (1 << 33, 0), (1 << 33, 1)] {
            let mut joiner = Joiner::default();
            let starts = (0..100).map(|block| block * (len + gap));
            for at in starts.clone() {
                joiner.push(at as isize, len, 1, &Shape::run(0, 1)).unwrap();
            }
            let (shape, mut runs) = (joiner.finish().unwrap(), Vec::new());
            shape.rows(Address(0), 0, shape.len, |row| runs.push((row.start.0, row.len)));
            match gap {
                0 => assert_eq!(runs, [(0, 100 * len)]),
                _ => assert_eq!(runs, starts.map(|at| (at, len)).collect::<Vec<_>>()),
            }
        }
    }
}
