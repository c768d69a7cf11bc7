//! Accepted messages, and cutting them into datagrams.
//!
//! Messages form one stream, which is cut wherever a datagram is full. Short ones thus share a
//! datagram, and all datagrams but the last have one length, as segmentation offload requires.

use std::collections::VecDeque;

use super::wire::{self, CHUNK_HEADER, Count};
use crate::reassembly::{Buffers, Chunk, Message, room_for_one};

/// A place in the stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cursor {
    message: Count,
    offset: u32,
}

/// What went into the body of a datagram.
#[derive(Debug, Clone, Copy)]
pub(super) struct Packed {
    pub(super) len: usize,
    pub(super) chunks: usize,
}

/// Every message that the peer has not acknowledged in full.
#[derive(Debug)]
pub(super) struct Backlog {
    messages: VecDeque<Message>,
    /// The number of the front message.
    first: Count,
    /// Where the next new datagram starts.
    cursor: Cursor,
    /// The bytes from there on, with one chunk header for each message.
    unpacked: usize,
}

impl Backlog {
    pub(super) fn new() -> Self {
        let cursor = Cursor { message: Count::ORIGIN, offset: 0 };
        Self { messages: VecDeque::new(), first: Count::ORIGIN, cursor, unpacked: 0 }
    }

    /// Whether there is memory for a [`push`](Self::push).
    #[inline]
    pub(super) fn make_room(&mut self) -> bool {
        room_for_one(&mut self.messages)
    }

    #[inline]
    pub(super) fn push(&mut self, message: Message) {
        self.unpacked += CHUNK_HEADER + message.data().len();
        self.messages.push_back(message);
    }

    #[inline]
    pub(super) fn cursor(&self) -> Cursor {
        self.cursor
    }

    #[inline]
    pub(super) fn unpacked(&self) -> usize {
        self.unpacked
    }

    /// Fills `body` with what has not been sent yet, or with as much as there is.
    #[inline]
    pub(super) fn pack_next(&mut self, body: &mut [u8]) -> Packed {
        let (packed, end, bytes) = self.pack(self.cursor, body);
        self.unpacked -= bytes + CHUNK_HEADER * end.message.lead(self.cursor.message);
        self.cursor = end;
        packed
    }

    /// Writes a body again, given where it started and a buffer of exactly its length.
    pub(super) fn repack(&self, start: Cursor, body: &mut [u8]) {
        self.pack(start, body);
    }

    /// Also returns where it stopped, and how many bytes of messages it copied.
    #[inline]
    fn pack(&self, mut at: Cursor, body: &mut [u8]) -> (Packed, Cursor, usize) {
        let capacity = body.len();
        let (mut rest, mut chunks, mut bytes) = (body, 0, 0);
        while let Some(message) = self.messages.get(at.message.lead(self.first)) {
            let Some(room) = rest.len().checked_sub(CHUNK_HEADER) else {
                rest.fill(0);
                rest = &mut [];
                break;
            };
            let tail = &message.data()[at.offset as usize..];
            let data = &tail[..tail.len().min(room)];
            let (kind, total) = (message.kind(), message.len());
            let chunk = Chunk { message: at.message.0, kind, total, offset: at.offset, data };
            rest = wire::write_chunk(chunk, rest);
            (chunks, bytes) = (chunks + 1, bytes + data.len());
            if data.len() < tail.len() {
                at.offset += data.len() as u32;
                break;
            }
            at = Cursor { message: at.message.plus(1), offset: 0 };
        }
        (Packed { len: capacity - rest.len(), chunks }, at, bytes)
    }

    /// Frees the messages that lie wholly before `needed`.
    #[inline]
    pub(super) fn release(&mut self, needed: Cursor, buffers: &mut Buffers) {
        for message in self.messages.drain(..needed.message.lead(self.first)) {
            buffers.recycle(message);
        }
        self.first = needed.message;
    }

    /// Frees them all.
    pub(super) fn discard(self, buffers: &mut Buffers) {
        self.messages.into_iter().for_each(|message| buffers.recycle(message));
    }
}
