//! The receiving half of a connection: which datagrams have come, and when to say so.

use std::fmt;

use super::counters::{Counters, raise};
use super::wire::{self, CHUNK_HEADER, Count, Fault, Flags, Header, SPAN};
use super::{MICROSECOND, NEVER, Nanos};
use crate::reassembly::{Buffers, Message, Reassembler, Refusal};

/// How long an acknowledgement waits for a data datagram to carry it.
const ACK_DELAY: Nanos = 500 * MICROSECOND;

const WORDS: usize = SPAN / 64;

#[derive(Debug)]
pub(super) struct Receiver {
    /// The first sequence number that is missing.
    next: Count,
    /// One past the highest that has come.
    end: Count,
    /// A ring of bits for those in between.
    seen: [u64; WORDS],
    /// One past the newest serial number that has come.
    echo: Count,
    /// The sequence number of the peer's goodbye.
    fin: Option<Count>,
    /// When an acknowledgement must leave: 0 for at once.
    ack_at: Nanos,
    messages: Reassembler,
    window: usize,
    /// The cost of the messages popped, and how much of it the peer has been told.
    credit: Count,
    advertised: Count,
}

impl Receiver {
    pub(super) fn new(window: usize) -> Self {
        Self {
            next: Count::ORIGIN,
            end: Count::ORIGIN,
            seen: [0; WORDS],
            echo: Count::ORIGIN,
            fin: None,
            ack_at: NEVER,
            messages: Reassembler::new(Count::ORIGIN.0, window),
            window,
            credit: Count::ORIGIN,
            advertised: Count::ORIGIN,
        }
    }

    /// Gives up what has not been popped.
    pub(super) fn discard(self, buffers: &mut Buffers) {
        self.messages.discard(buffers);
    }

    /// Takes in a data datagram. One that is refused is not acknowledged, so it will come again.
    #[inline]
    pub(super) fn on_data(
        &mut self,
        now: Nanos,
        header: &Header,
        mut body: &[u8],
        buffers: &mut Buffers,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let ahead = header.seq.since(self.next);
        if ahead.is_some_and(|ahead| ahead >= SPAN) {
            return Err(Fault::OutOfWindow);
        }
        if header.serial.since(self.echo).is_some() {
            self.echo = header.serial.plus(1);
        }
        // A gap or a repeat means that the sender is, or should be, repairing something.
        let orderly = header.seq == self.next && self.end == self.next;
        self.ack_at = if orderly { self.ack_at.min(now + ACK_DELAY) } else { 0 };
        if !orderly && (ahead.is_none() || self.bits_from(header.seq) & 1 != 0) {
            return Err(Fault::Duplicate);
        }

        while body.len() >= CHUNK_HEADER {
            let (chunk, rest) = wire::parse_chunk(body).ok_or(Fault::Malformed)?;
            self.messages.insert(buffers, chunk).map_err(|refusal| match refusal {
                Refusal::Malformed => Fault::Malformed,
                Refusal::OutOfWindow => Fault::OutOfWindow,
                Refusal::NoMemory => Fault::NoMemory,
            })?;
            counters.chunks_received += 1;
            body = rest;
        }
        raise(&mut counters.receive_window, self.messages.held());
        if header.flags.contains(Flags::FIN) {
            self.fin = Some(header.seq);
        }
        if orderly {
            self.next = self.next.plus(1);
            self.end = self.next;
        } else {
            self.note_out_of_order(header.seq);
        }
        Ok(())
    }

    fn note_out_of_order(&mut self, seq: Count) {
        self.flip(seq);
        if seq.since(self.end).is_some() {
            self.end = seq.plus(1);
        }
        while self.bits_from(self.next) & 1 != 0 {
            self.flip(self.next);
            self.next = self.next.plus(1);
        }
    }

    fn flip(&mut self, seq: Count) {
        self.seen[seq.0 as usize / 64 % WORDS] ^= 1 << (seq.0 % 64);
    }

    /// The bits of `seq` and the 63 numbers after it.
    fn bits_from(&self, seq: Count) -> u64 {
        let word = |index: usize| u128::from(self.seen[index % WORDS]);
        let index = seq.0 as usize / 64;
        ((word(index + 1) << 64 | word(index)) >> (seq.0 % 64)) as u64
    }

    /// The number of bits that tell all that has come out of order.
    #[inline]
    fn sack_bits(&self) -> usize {
        self.end.lead(self.next).saturating_sub(1)
    }

    /// Puts as much of the acknowledgement as fits into a header that is about to leave.
    #[inline]
    pub(super) fn piggyback(&mut self, header: &mut Header) {
        (header.ack, header.echo, header.credit) = (self.next, self.echo, self.credit);
        self.advertised = self.credit;
        if self.sack_bits() > 0 {
            header.sack = self.bits_from(self.next.plus(1)) as u32;
        }
        if self.sack_bits() > u32::BITS as usize {
            header.flags |= Flags::PARTIAL;
        } else {
            self.ack_at = NEVER;
        }
    }

    /// Writes the whole acknowledgement, and returns the length of its body.
    pub(super) fn write_ack(&mut self, header: &mut Header, body: &mut [u8]) -> usize {
        self.piggyback(header);
        self.ack_at = NEVER;
        if !header.flags.contains(Flags::PARTIAL) {
            return 0;
        }
        header.flags -= Flags::PARTIAL;
        let len = self.sack_bits().div_ceil(64) * 8;
        for (index, word) in body[..len].as_chunks_mut().0.iter_mut().enumerate() {
            *word = self.bits_from(self.next.plus(1 + 64 * index)).to_le_bytes();
        }
        len
    }

    #[inline]
    pub(super) fn ack_now(&mut self) {
        self.ack_at = 0;
    }

    #[inline]
    pub(super) fn owes_ack(&self) -> bool {
        self.ack_at == 0
    }

    #[inline]
    pub(super) fn deadline(&self) -> Nanos {
        if self.owes_ack() { NEVER } else { self.ack_at }
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        if self.ack_at <= now {
            self.ack_now();
        }
    }

    /// Whether the peer has said goodbye and nothing before that is missing.
    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.fin.is_some_and(|fin| self.next.lead(fin) > 0)
    }

    #[inline]
    pub(super) fn has_message(&self) -> bool {
        self.messages.is_ready()
    }

    /// Takes the next message out, which gives its room in the window back to the peer.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Message> {
        let message = self.messages.pop()?;
        self.credit = self.credit.plus(message.len() as usize + Reassembler::OVERHEAD);
        if self.credit.lead(self.advertised) >= self.window / 4 {
            self.ack_now();
        }
        Some(message)
    }
}

impl fmt::Display for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (next, ahead, held) = (self.next.0, self.end.lead(self.next), self.messages.held());
        write!(f, "expects {next} and has seen {ahead} ahead, holds {held} of {} B", self.window)
    }
}
