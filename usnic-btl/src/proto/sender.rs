//! The sending half of a connection: the sliding window, and finding and repairing loss.
//!
//! Every transmission has a serial number, and the peer echoes the newest that it has seen. What
//! was sent well before that and is not acknowledged has been lost, even if it was itself a repair,
//! and every echo gives an unambiguous round trip.
//!
//! Lists that cannot grow for want of memory act as a narrower window.

use std::collections::{TryReserveError, VecDeque};
use std::{fmt, mem};

use btl::Kind;

use super::backlog::{Backlog, Cursor};
use super::congestion::{Congestion, RoundTrip};
use super::counters::{Counters, raise};
use super::handshake::Path;
use super::wire::{CHUNK_HEADER, Count, Fault, Flags, HEADER, Header, SPAN};
use super::{MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::reassembly::{Buffers, Message, Reassembler, room_for_one};

/// A message that comes this soon after a transmission waits this long for others to share its
/// datagram.
const COALESCE_DELAY: Nanos = 50 * MICROSECOND;
/// Sends are turned down while this many bytes wait for the congestion window.
const MOST_UNPACKED: usize = 256 * 1024;
/// How many later transmissions may overtake one before it counts as lost.
const REORDERING: usize = 2;
/// What the timer adds to the round trip when the peer has been asked to answer at once.
const PROMPT_GRACE: Nanos = 150 * MICROSECOND;
/// What it adds otherwise: enough for a peer that has just begun to compute.
const IDLE_GRACE: Nanos = 3 * MILLISECOND;
/// The timer stops doubling here.
const LONGEST_BACKOFF: Nanos = 200 * MILLISECOND;

/// A datagram in the window. It is packed afresh for each transmission.
#[derive(Debug)]
struct Slot {
    start: Cursor,
    /// The body's length. Only the goodbye has none.
    len: u16,
    state: SlotState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SlotState {
    /// Last sent under this serial number.
    Sent(Count),
    Lost,
    Arrived,
}

#[derive(Debug, Clone, Copy)]
struct Transmission {
    seq: Count,
    at: Nanos,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Goodbye {
    NotYet,
    Due,
    Sent,
}

/// Whether the end of the backlog is held back, to be coalesced with later messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Burst {
    /// Nothing has been accepted since the last flush.
    Quiet,
    Begun,
    Holding,
}

/// A sender's two lists, with the least capacity at which it still delivers everything, if slowly.
#[derive(Debug, Default)]
pub(super) struct SenderQueues {
    slots: VecDeque<Slot>,
    log: VecDeque<Transmission>,
}

impl SenderQueues {
    pub(super) fn reserve() -> Result<Self, TryReserveError> {
        let mut sender_queues = Self::default();
        sender_queues.slots.try_reserve(1)?;
        sender_queues.log.try_reserve(1)?;
        Ok(sender_queues)
    }
}

#[derive(Debug)]
pub(super) struct Sender {
    path: Path,
    backlog: Backlog,
    burst: Burst,
    coalesce_until: Nanos,
    goodbye: Goodbye,

    /// The datagrams from sequence number `first` on.
    slots: VecDeque<Slot>,
    first: Count,
    /// Sequence numbers to send again. Some may have arrived meanwhile.
    lost: VecDeque<Count>,
    /// The transmissions from serial number `unsettled` on.
    log: VecDeque<Transmission>,
    unsettled: Count,
    /// The peer's newest echo. Transmissions from here on are in flight.
    echo: Count,
    /// One past the last serial number that asked for an acknowledgement.
    asked: Count,

    /// The cost of the messages accepted, and how much of it the peer has given back.
    spent: Count,
    credit: Count,
    /// The shortest message that was turned down since there last was room.
    refused: Option<usize>,

    congestion: Congestion,
    round_trip: RoundTrip,
    /// When the timer was last started, and how often it has run out since there was progress.
    timer_from: Nanos,
    backoff: u32,
    /// The timer has run out: send the oldest datagram whatever the congestion window says.
    probe: bool,
    /// A list is full and could not grow. Only a probe is sent until an acknowledgement makes room.
    out_of_memory: bool,
}

impl Sender {
    pub(super) fn new(path: Path, SenderQueues { slots, log }: SenderQueues) -> Self {
        let initial = (96 * 1024 / path.datagram).clamp(8, 64);
        Self {
            path,
            backlog: Backlog::new(),
            burst: Burst::Quiet,
            coalesce_until: 0,
            goodbye: Goodbye::NotYet,
            slots,
            first: Count::ORIGIN,
            lost: VecDeque::new(),
            log,
            unsettled: Count::ORIGIN,
            echo: Count::ORIGIN,
            asked: Count::ORIGIN,
            spent: Count::ORIGIN,
            credit: Count::ORIGIN,
            refused: None,
            congestion: Congestion::new(initial, (path.receive_buffer / path.datagram).min(SPAN)),
            round_trip: RoundTrip::default(),
            timer_from: 0,
            backoff: 0,
            probe: false,
            out_of_memory: false,
        }
    }

    /// Gives up what the peer has not acknowledged.
    pub(super) fn discard(self, buffers: &mut Buffers) {
        self.backlog.discard(buffers);
    }

    #[inline]
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Only what fits the peer's window is accepted, so all of it can be delivered to the peer's
    /// endpoint, and closing can finish, while the peer's program is busy elsewhere.
    #[inline]
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.spent.lead(self.credit) + len + Reassembler::OVERHEAD <= self.path.window
            && self.backlog.unpacked() < MOST_UNPACKED
    }

    /// A buffer for a message to [`accept`](Self::accept), or `None` if memory has run out.
    #[inline]
    pub(super) fn allocate(
        &mut self,
        buffers: &mut Buffers,
        kind: Kind,
        len: usize,
    ) -> Option<Message> {
        self.backlog.make_room().then(|| buffers.take(kind, len as u32))?
    }

    pub(super) fn refuse(&mut self, now: Nanos, len: usize) {
        if self.refused.is_none() && self.slots.is_empty() {
            self.timer_from = now;
        }
        self.refused = Some(self.refused.map_or(len, |other| other.min(len)));
    }

    /// True once, when a message that was turned down would fit.
    #[inline]
    pub(super) fn take_room(&mut self) -> bool {
        self.refused.is_some_and(|len| self.has_room(len)) && self.refused.take().is_some()
    }

    #[inline]
    pub(super) fn accept(&mut self, now: Nanos, message: Message) {
        self.spent = self.spent.plus(message.len() as usize + Reassembler::OVERHEAD);
        self.backlog.push(message);
        let follows = self.burst != Burst::Quiet && now < self.coalesce_until;
        self.burst = if follows { Burst::Holding } else { Burst::Begun };
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        self.burst = Burst::Quiet;
    }

    pub(super) fn close(&mut self) {
        self.flush();
        if self.goodbye == Goodbye::NotYet {
            self.goodbye = Goodbye::Due;
        }
    }

    /// The oldest sequence number that the peer has yet to acknowledge.
    pub(super) fn oldest(&self) -> Option<Count> {
        (!self.slots.is_empty()).then_some(self.first)
    }

    #[inline]
    fn next_serial(&self) -> Count {
        self.unsettled.plus(self.log.len())
    }

    #[inline]
    fn in_flight(&self) -> usize {
        self.next_serial().lead(self.echo)
    }

    /// An acknowledgement is asked for once in this many datagrams.
    #[inline]
    fn stride(&self) -> usize {
        self.congestion.window().div_ceil(4)
    }

    /// Whether a batch should be started now.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        let unpacked = self.backlog.unpacked();
        if unpacked == 0 && self.lost.is_empty() && self.goodbye != Goodbye::Due
            || self.out_of_memory
        {
            return self.probe;
        }
        let room = self.congestion.window().saturating_sub(self.in_flight());
        if self.probe || !self.lost.is_empty() {
            return self.probe || room > 0;
        }
        // A small part of the window is not worth a system call: an acknowledgement is on its way.
        let room = room.min(SPAN - self.slots.len());
        let payload = self.path.datagram - HEADER - CHUNK_HEADER;
        let worthwhile = room >= self.stride().min(self.path.batch) || room * payload > unpacked;
        worthwhile && (self.burst != Burst::Holding || unpacked >= self.path.batch * payload)
    }

    /// Whether one datagram would take all that there is to send.
    #[inline]
    pub(super) fn fits_one_datagram(&self) -> bool {
        self.backlog.unpacked() <= self.path.datagram - HEADER && self.lost.len() <= 1
    }

    /// Writes the next datagram's body and its fields of `header`, and returns the body's length.
    #[inline]
    pub(super) fn write(
        &mut self,
        now: Nanos,
        header: &mut Header,
        body: &mut [u8],
        counters: &mut Counters,
    ) -> Option<usize> {
        if !room_for_one(&mut self.log) {
            self.note_out_of_memory(counters);
            if !self.probe {
                return None;
            }
            // All of them may have been lost, and then no acknowledgement would ever make room.
            self.forget_transmissions();
        }
        let serial = self.next_serial();
        let (index, mut ask) = if mem::take(&mut self.probe) && !self.slots.is_empty() {
            counters.timeout_retransmits += 1;
            (self.rewrite(0, body), true)
        } else if self.in_flight() >= self.congestion.window() {
            return None;
        } else if let Some(index) = self.next_lost() {
            counters.fast_retransmits += 1;
            (self.rewrite(index, body), true)
        } else {
            (self.write_new(now, body, counters)?, false)
        };

        let slot = &mut self.slots[index];
        slot.state = SlotState::Sent(serial);
        let len = usize::from(slot.len);
        (header.seq, header.serial) = (self.first.plus(index), serial);
        self.log.push_back(Transmission { seq: header.seq, at: now });
        self.timer_from = now;

        if len == 0 {
            header.flags |= Flags::FIN;
            ask = true;
        }
        if ask || self.next_serial().lead(self.asked) >= self.stride() {
            header.flags |= Flags::ACK_NOW;
            self.asked = self.next_serial();
        }
        Some(len)
    }

    #[inline]
    fn write_new(&mut self, now: Nanos, body: &mut [u8], counters: &mut Counters) -> Option<usize> {
        let idle = self.backlog.unpacked() == 0;
        if self.slots.len() == SPAN || idle && self.goodbye != Goodbye::Due {
            return None;
        }
        if !room_for_one(&mut self.slots) {
            self.note_out_of_memory(counters);
            return None;
        }
        if idle {
            self.goodbye = Goodbye::Sent;
        }
        let start = self.backlog.cursor();
        let packed = self.backlog.pack_next(body);
        self.slots.push_back(Slot { start, len: packed.len as u16, state: SlotState::Lost });
        self.coalesce_until = now + COALESCE_DELAY;
        counters.chunks_sent += packed.chunks as u64;
        raise(&mut counters.send_window, self.slots.len());
        raise(&mut counters.congestion_window, self.congestion.window());
        Some(self.slots.len() - 1)
    }

    /// Stops sending because a list cannot grow. That cannot stall the connection: a full list
    /// means that datagrams are unacknowledged, so the retransmission timer is running.
    #[cold]
    fn note_out_of_memory(&mut self, counters: &mut Counters) {
        self.out_of_memory = true;
        counters.out_of_memory += 1;
    }

    /// Empties the log. Any loss among these is left for the timer to repair.
    #[inline]
    fn forget_transmissions(&mut self) {
        self.echo = self.next_serial();
        self.unsettled = self.echo;
        self.log.clear();
    }

    fn rewrite(&self, index: usize, body: &mut [u8]) -> usize {
        let slot = &self.slots[index];
        self.backlog.repack(slot.start, &mut body[..slot.len.into()]);
        index
    }

    #[inline]
    fn next_lost(&mut self) -> Option<usize> {
        loop {
            let index = self.lost.pop_front()?.since(self.first);
            if index.is_some_and(|index| self.slots[index].state == SlotState::Lost) {
                return index;
            }
        }
    }

    /// Takes in the acknowledgement in `header`, with the longer `bitmap` if there is one.
    #[inline]
    pub(super) fn on_ack(
        &mut self,
        now: Nanos,
        header: &Header,
        bitmap: &[u8],
        buffers: &mut Buffers,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let old = (header.ack, header.echo, header.credit) == (self.first, self.echo, self.credit);
        if old { Ok(()) } else { self.on_new_ack(now, header, bitmap, buffers, counters) }
    }

    fn on_new_ack(
        &mut self,
        now: Nanos,
        header: &Header,
        bitmap: &[u8],
        buffers: &mut Buffers,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let acked = header.ack.lead(self.first);
        let (echoed, credited) = (header.echo.lead(self.echo), header.credit.lead(self.credit));
        if acked > self.slots.len()
            || echoed > self.in_flight()
            || credited > self.spent.lead(self.credit)
        {
            return Err(Fault::Malformed);
        }
        self.credit = self.credit.plus(credited);
        if acked > 0 {
            self.slots.drain(..acked);
            self.first = header.ack;
            let needed = self.slots.front().map_or(self.backlog.cursor(), |slot| slot.start);
            self.backlog.release(needed, buffers);
        }
        if acked > 0 || echoed > 0 {
            (self.timer_from, self.backoff, self.out_of_memory) = (now, 0, false);
        }
        // An acknowledgement that another has overtaken says nothing about gaps.
        if header.ack == self.first {
            let short = header.sack.to_le_bytes();
            self.mark_arrived(if bitmap.is_empty() { &short } else { bitmap });
            if echoed > 0 && !header.flags.contains(Flags::PARTIAL) {
                self.on_echo(now, header.echo, counters);
            }
        }
        if self.slots.is_empty() {
            // Whatever is still in flight is a needless repeat, which nobody need answer.
            self.forget_transmissions();
            self.lost.clear();
            self.probe = false;
        }
        if self.echo.since(self.asked).is_some() {
            self.asked = self.echo;
        }
        Ok(())
    }

    fn mark_arrived(&mut self, bitmap: &[u8]) {
        for (byte, mut bits) in bitmap.iter().copied().enumerate() {
            while bits != 0 {
                let index = 1 + 8 * byte + bits.trailing_zeros() as usize;
                let Some(slot) = self.slots.get_mut(index) else { return };
                slot.state = SlotState::Arrived;
                bits &= bits - 1;
            }
        }
    }

    /// Decides which of the transmissions before `echo` have been lost.
    fn on_echo(&mut self, now: Nanos, echo: Count, counters: &mut Counters) {
        let (in_flight, count, next) = (self.in_flight(), echo.lead(self.echo), self.next_serial());
        let newest = self.log[echo.lead(self.unsettled) - 1].at;
        self.round_trip.sample(now.saturating_sub(newest));
        self.echo = echo;
        while self.unsettled != echo {
            let Transmission { seq, at } = self.log[0];
            if let Some(slot) = seq.since(self.first).map(|index| &mut self.slots[index])
                && slot.state == SlotState::Sent(self.unsettled)
            {
                let overtaken_by = echo.lead(self.unsettled) - 1;
                if overtaken_by <= REORDERING && at + self.round_trip.mean() / 4 >= newest {
                    break;
                }
                if room_for_one(&mut self.lost) {
                    slot.state = SlotState::Lost;
                    self.lost.push_back(seq);
                } else {
                    // The timer repairs it once it is the oldest.
                    counters.out_of_memory += 1;
                }
                self.congestion.on_loss(next);
            }
            self.log.pop_front();
            self.unsettled = self.unsettled.plus(1);
        }
        self.congestion.on_delivery(count, in_flight, self.unsettled);
    }

    #[inline]
    pub(super) fn deadline(&self) -> Nanos {
        let held = if self.burst == Burst::Holding { self.coalesce_until } else { NEVER };
        held.min(self.timer())
    }

    /// The timer runs while data, or credit that somebody waits for, may have been lost.
    #[inline]
    fn timer(&self) -> Nanos {
        if self.probe || self.slots.is_empty() && self.refused.is_none() {
            return NEVER;
        }
        let prompt = self.asked != self.echo || self.unsettled != self.echo;
        let span = self.round_trip.bound() + if prompt { PROMPT_GRACE } else { IDLE_GRACE };
        self.timer_from + (span << self.backoff).min(span.max(LONGEST_BACKOFF))
    }

    /// Returns whether the peer should be asked for its credit.
    pub(super) fn expire(&mut self, now: Nanos) -> bool {
        if self.burst == Burst::Holding && self.coalesce_until <= now {
            self.burst = Burst::Begun;
        }
        if self.timer() > now {
            return false;
        }
        (self.timer_from, self.backoff) = (now, (self.backoff + 1).min(16));
        self.probe = !self.slots.is_empty();
        !self.probe
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "datagrams of {} B, {} unacknowledged from {}, {} of {} in flight, {} B unpacked, \
             {} of {} B of credit used, round trip {} us",
            self.path.datagram,
            self.slots.len(),
            self.first.0,
            self.in_flight(),
            self.congestion.window(),
            self.backlog.unpacked(),
            self.spent.lead(self.credit),
            self.path.window,
            self.round_trip.mean() / MICROSECOND,
        )
    }
}
