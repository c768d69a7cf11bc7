//! The incoming rings: a few hot ones that every poll looks at, and the parked rest.

use std::collections::VecDeque;
use std::{iter, mem};

use btl::Peer;

use crate::counters::Counters;
use crate::doorbell::Doorbell;
use crate::ring::{Header, Reader};
use crate::sync::{self, Ordering::SeqCst, fence};

/// Not `None`: comparing options can read the unset value first, which valgrind reports.
const UNSWEPT: u64 = u64::MAX;

/// One peer's ring.
#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) peer: Peer,
    pub(crate) reader: Reader,
    /// The writer fences for itself, because our heavy fence would not reach it.
    fenced: bool,
    /// The reader's position at the last sweep, or [`UNSWEPT`].
    swept: u64,
}

#[derive(Debug)]
pub(crate) struct Inbox {
    /// The hot ring whose turn it is. There is one unless `waiting` is empty too.
    pub(crate) current: Option<Source>,
    /// The other hot rings, in the order of their turns.
    waiting: VecDeque<Source>,
    /// The parked rings, by their doorbell button.
    parked: Box<[Vec<Source>]>,
    pub(crate) doorbell: Doorbell,
    /// Whether this process can make and receive heavy fences.
    pub(crate) enrolled: bool,
}

impl Inbox {
    pub(crate) fn new(doorbell: Doorbell) -> Self {
        let parked = iter::repeat_with(Vec::new).take(Doorbell::BUTTONS).collect();
        Self { current: None, waiting: VecDeque::new(), parked, doorbell, enrolled: sync::enrol() }
    }

    pub(crate) fn add(&mut self, peer: Peer, reader: Reader, peer_enrolled: bool) {
        let fenced = !(peer_enrolled && self.enrolled);
        self.make_hot(Source { peer, reader, fenced, swept: UNSWEPT });
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        self.take_parked(peer);
        self.waiting.retain(|source| source.peer != peer);
        if self.current.as_ref().is_some_and(|source| source.peer == peer) {
            self.current = self.waiting.pop_front();
        }
    }

    pub(crate) fn hot(&self) -> impl Iterator<Item = &Source> {
        self.current.iter().chain(&self.waiting)
    }

    pub(crate) fn reader(&self, peer: Peer) -> Option<&Reader> {
        let mut sources = self.hot().chain(&self.parked[Doorbell::button(peer)]);
        sources.find(|source| source.peer == peer).map(|source| &source.reader)
    }

    /// The peers that may have hung up since the last call.
    pub(crate) fn take_hang_ups(&self) -> Vec<Peer> {
        let buttons = self.doorbell.take_hang_ups();
        let peers = self.hot().chain(self.parked.iter().flatten()).map(|source| source.peer);
        peers.filter(|&peer| buttons >> Doorbell::button(peer) & 1 != 0).collect()
    }

    /// The next record of the current ring.
    #[inline]
    pub(crate) fn peek(&self) -> Option<Header> {
        self.current.as_ref()?.reader.peek()
    }

    /// Whether only the current ring can have a record.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.waiting.is_empty() && !self.doorbell.has_rung()
    }

    /// Gives the turn to the next other ring that has a record, if any has.
    pub(crate) fn pass_turn(&mut self) -> Option<Header> {
        if self.doorbell.has_rung() {
            self.answer_doorbell();
        }
        let mut sources = self.waiting.iter().enumerate();
        let (index, header) = sources.find_map(|(at, source)| Some((at, source.reader.peek()?)))?;
        self.waiting.rotate_left(index);
        let previous = mem::replace(&mut self.current, self.waiting.pop_front());
        self.waiting.extend(previous);
        Some(header)
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        let mut buttons = self.doorbell.answer();
        while buttons != 0 {
            let button = buttons.trailing_zeros() as usize;
            buttons &= buttons - 1;
            let mut parked = mem::take(&mut self.parked[button]);
            for source in parked.extract_if(.., |source| !source.reader.is_parked()) {
                self.make_hot(source);
            }
            self.parked[button] = parked;
        }
    }

    /// Polls the ring of `peer` again, if it is parked and has a record.
    pub(crate) fn look_at(&mut self, peer: Peer) {
        // A ring whose writer has spent its one notice must be hot even if it is empty.
        let stirred = |reader: &Reader| reader.peek().is_some() || !reader.is_parked();
        if self.reader(peer).is_some_and(stirred)
            && let Some(source) = self.take_parked(peer)
        {
            self.make_hot(source);
        }
    }

    fn take_parked(&mut self, peer: Peer) -> Option<Source> {
        let parked = &mut self.parked[Doorbell::button(peer)];
        Some(parked.swap_remove(parked.iter().position(|source| source.peer == peer)?))
    }

    fn make_hot(&mut self, mut source: Source) {
        source.swept = UNSWEPT;
        source.reader.unpark(source.fenced);
        match self.current {
            None => self.current = Some(source),
            Some(_) => self.waiting.push_back(source),
        }
    }

    /// Parks the rings that have been idle since the last sweep, but for the current one.
    pub(crate) fn sweep(&mut self, counters: &mut Counters) {
        self.park(counters, |source| source.swept == source.reader.position());
        for source in &mut self.waiting {
            source.swept = source.reader.position();
        }
    }

    /// Parks every ring that is empty, and says whether that was all of them.
    pub(crate) fn park_all(&mut self, counters: &mut Counters) -> bool {
        self.waiting.extend(self.current.take());
        self.park(counters, |_| true);
        self.current = self.waiting.pop_front();
        self.current.is_none()
    }

    fn park(&mut self, counters: &mut Counters, chosen: impl Fn(&Source) -> bool) {
        let mut heavy = false;
        for source in self.waiting.iter().filter(|source| chosen(source)) {
            source.reader.park(source.fenced);
            heavy |= !source.fenced;
        }
        fence(SeqCst);
        if heavy && !sync::heavy_fence() {
            return self.do_without_heavy_fences();
        }
        for _ in 0..self.waiting.len() {
            let Some(source) = self.waiting.pop_front() else { break };
            if !chosen(&source) {
                self.waiting.push_back(source);
            } else if source.reader.peek().is_some() {
                source.reader.unpark(source.fenced);
                self.waiting.push_back(source);
            } else {
                counters.parks += 1;
                self.parked[Doorbell::button(source.peer)].push(source);
            }
        }
    }

    /// A policy installed since we opened denies the call, so writers must fence from now on.
    #[cold]
    fn do_without_heavy_fences(&mut self) {
        self.enrolled = false;
        self.parked.iter_mut().flatten().for_each(|source| source.fenced = true);
        for source in self.current.iter_mut().chain(&mut self.waiting) {
            source.fenced = true;
            source.reader.unpark(true);
        }
        // Nothing can now order us against a send that has just skipped its fence, so outwait
        // it: a store lingers in a core for well under a microsecond. This happens once.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
