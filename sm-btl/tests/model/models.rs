//! What must hold in every interleaving.

use std::sync::Arc;

use loom::thread::{spawn, yield_now};

use super::copy_queue::{CopyEntry, CopyQueue};
use super::ring::{Header, Reader, SLOT, Writer};
use super::shm::segment::{CAPACITY, Plain, Segment};
use super::stores::{StorePolicy, Stores};
use super::sync::Ordering::{Relaxed, SeqCst};
use super::sync::fence;

/// Lengths that take one slot and two.
const SHORT: usize = 8;
const LONG: usize = 40;

fn ring(stores: Stores) -> (Writer, Reader) {
    let (segment, policy) = (Segment::default(), StorePolicy::new(stores));
    (Writer::new(segment.clone(), policy), Reader::new(segment, policy))
}

/// Sends a record that holds its own position, and returns whether the reader must be signalled.
fn send(writer: &mut Writer, len: usize) -> bool {
    while !writer.fits(len) && !writer.reclaim(len) {
        yield_now();
    }
    let (segment, position) = (writer.segment(), writer.position());
    segment.payload(position).write(position + 1);
    if len == LONG {
        // The worst payload there is: the header that is due at its place in the next lap.
        let inside = position + SLOT as u64;
        segment.header(inside).store(Header::new(inside + CAPACITY as u64, 0, SHORT).0, Relaxed);
    }
    writer.publish(0, len) && writer.must_signal()
}

fn receive(reader: &mut Reader) {
    let header = loop {
        match reader.peek() {
            Some(header) => break header,
            None => yield_now(),
        }
    };
    if reader.should_release() {
        reader.release();
    }
    let position = reader.take(header);
    assert_eq!(reader.segment().payload(position).read(), position + 1);
}

/// A ring that has room for no more than the slot before its end.
fn nearly_full(stores: Stores) -> (Writer, Reader) {
    let (mut writer, reader) = ring(stores);
    [LONG, LONG, LONG, SHORT].into_iter().for_each(|len| _ = send(&mut writer, len));
    assert!(!writer.reclaim(SHORT));
    (writer, reader)
}

pub(crate) fn a_record_is_whole_when_its_header_shows() {
    let (mut writer, mut reader) = ring(Stores::Plain);
    spawn(move || [SHORT, LONG].map(|len| send(&mut writer, len)));
    (0..2).for_each(|_| receive(&mut reader));
}

pub(crate) fn room_is_reused_only_after_its_release_and_old_payload_stays_old() {
    let (mut writer, mut reader) = nearly_full(Stores::Plain);
    // The second of these starts the next lap, and ends where a forged header lies.
    spawn(move || (0..2).for_each(|_| _ = send(&mut writer, SHORT)));
    (0..6).for_each(|_| receive(&mut reader));
    assert!(reader.peek().is_none(), "old payload was taken for a record");
}

pub(crate) fn lines_are_claimed_only_while_nobody_else_uses_them() {
    claim_and_send(Stores::Claiming);
}

pub(crate) fn lines_are_reserved_only_while_nobody_else_uses_them() {
    claim_and_send(Stores::Reserving);
}

fn claim_and_send(stores: Stores) {
    let (mut writer, mut reader) = nearly_full(stores);
    spawn(move || {
        assert_eq!(writer.on_idle(1), stores == Stores::Reserving);
        while writer.reserve() {}
        (0..2).for_each(|_| _ = send(&mut writer, SHORT));
    });
    (0..6).for_each(|_| receive(&mut reader));
}

pub(crate) fn parking_misses_no_record() {
    let (mut writer, reader) = ring(Stores::Plain);
    reader.unpark(false);
    let signalled = spawn(move || send(&mut writer, SHORT));
    reader.park(false);
    fence(SeqCst);
    let seen = reader.peek().is_some();
    assert!(signalled.join().unwrap() || seen, "the record was missed");
}

pub(crate) fn a_waiting_writer_misses_no_room() {
    let (mut writer, mut reader) = nearly_full(Stores::Plain);
    receive(&mut reader);
    let found = spawn(move || writer.reclaim_or_wait(SHORT));
    let woke = reader.release();
    assert!(found.join().unwrap() || woke, "the room was missed");
}

pub(crate) fn a_get_completes_only_once_every_share_is_written() {
    let (copy_queue, target) =
        (Arc::new(CopyQueue::default()), Arc::new([(); 3].map(|()| Plain::default())));
    copy_queue.post(0, CopyEntry { start: 0, len: 3, into: 0, exposure: 0, offset: 0 }, 1);
    let (their_queue, their_target) = (copy_queue.clone(), target.clone());
    spawn(move || {
        // The helper writes one share, and hands the next one back.
        for written in [true, false] {
            let Some(share) = their_queue.take_helper_share(1) else { return };
            if written {
                their_target[share.start as usize].write(1);
            }
            their_queue.finish_helper_share(written);
        }
    });
    loop {
        match copy_queue.take_share(1) {
            Some(share) => target[share.start as usize].write(1),
            None => yield_now(),
        }
        if copy_queue.copied(0) == 3 {
            return assert!(target.iter().all(|byte| byte.read() == 1), "a share was lost");
        }
    }
}

pub(crate) fn a_staged_share_counts_only_once_it_is_taken_from_the_ring() {
    let copy_queue = Arc::new(CopyQueue::default());
    copy_queue.post(0, CopyEntry { start: 0, len: 2, into: 0, exposure: 0, offset: 0 }, 1);
    let theirs = copy_queue.clone();
    spawn(move || {
        while let Some(share) = theirs.take_helper_share(1) {
            theirs.note_staged(share.end);
            theirs.finish_helper_share(true);
        }
    });
    for unstaged in [0, 1] {
        yield_now();
        assert!(copy_queue.copied(unstaged) <= unstaged, "a share still in the ring was counted");
    }
}

pub(crate) fn nobody_writes_after_the_gate_is_closed() {
    let (copy_queue, target) = (Arc::new(CopyQueue::default()), Arc::new(Plain::default()));
    let (their_queue, their_target) = (copy_queue.clone(), target.clone());
    spawn(move || {
        if their_queue.write_gate.enter(1) {
            their_target.write(1);
            their_queue.write_gate.leave();
        }
    });
    while !copy_queue.write_gate.close() {
        yield_now();
    }
    target.write(2);
}
