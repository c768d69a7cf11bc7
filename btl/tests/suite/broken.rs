//! The suite fails a transport that breaks the contract, and says how.

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::task::Poll;
use std::time::Duration;

use btl::conformance::{Case, cases};
use btl::faulty::{Faults, Faulty};
use btl::local::Local;
use btl::{
    Access, Armed, Btl, Completion, Declined, Error, ErrorKind, Event, Exposure, Inspect, Kind,
    Note, Outcome, Peer, Region, Result, Rma, SendError, Token,
};

use crate::network;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    Reorders,
    Drops,
    Duplicates,
    LosesTheKindsTopBit,
    FillsWhenBusy,
    WaitsForAFlush,
    NeverWakes,
    NeverSleeps,
    HidesDeath,
    CallsDeathAGoodbye,
    NeverSaysGoodbye,
    IgnoresDisconnect,
    CutsOnlyWhatIsUp,
    IgnoresOffsets,
    CopiesOneByteLess,
    ClampsRanges,
    LosesCompletions,
    OutlivesItsDrop,
}

struct Broken {
    inner: ManuallyDrop<Local>,
    flaw: Flaw,
    accepted: u32,
    kept: Option<(Peer, Kind, Vec<u8>)>,
    /// Never readable.
    silence: (std::io::PipeReader, std::io::PipeWriter),
}

impl Broken {
    fn send_kept(&mut self) {
        self.kept.take_if(|(peer, kind, data)| self.inner.send(*peer, *kind, data, &[]).is_ok());
    }

    fn distort<'a>(&self, offset: u64, local: Region<'a>) -> (u64, Region<'a>) {
        match self.flaw {
            Flaw::IgnoresOffsets => (0, local),
            Flaw::ClampsRanges => (offset.min(1 << 19), local),
            Flaw::CopiesOneByteLess => (offset, local.part(0, local.len - 1).unwrap()),
            _ => (offset, local),
        }
    }
}

impl Drop for Broken {
    fn drop(&mut self) {
        if self.flaw != Flaw::OutlivesItsDrop {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.inner) }
        }
    }
}

impl Inspect for Broken {
    fn family(&self) -> &'static str {
        "broken"
    }
}

// SAFETY: it is its own `Rma`. The suite frees no memory before every rank has finished with it.
unsafe impl Btl for Broken {
    fn address(&self) -> &[u8] {
        self.inner.address()
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.inner.connect(peer, address)
    }

    fn send_with(
        &mut self,
        peer: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        let mut filled = || {
            let mut message = vec![0; len];
            fill(&mut message);
            message
        };
        match (self.flaw, self.accepted) {
            (Flaw::Drops, 1000) => {}
            (Flaw::Reorders, 1000) | (Flaw::WaitsForAFlush, 0) => {
                self.kept = Some((peer, kind, filled()));
            }
            (Flaw::Duplicates, 1000) => {
                let message = filled();
                self.inner.send(peer, kind, &message, &[])?;
                self.kept = Some((peer, kind, message));
            }
            (Flaw::FillsWhenBusy, _) => self.inner.send(peer, kind, &filled(), &[])?,
            (Flaw::LosesTheKindsTopBit, _) => {
                self.inner.send_with(peer, Kind(kind.0 & 0x7f), len, fill)?;
            }
            _ => {
                self.inner.send_with(peer, kind, len, fill)?;
                self.send_kept();
            }
        }
        self.accepted += 1;
        Ok(())
    }

    fn flush(&mut self) {
        if self.flaw == Flaw::WaitsForAFlush {
            self.send_kept();
        }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.flush();
        match (self.flaw, self.inner.poll()?) {
            (Flaw::HidesDeath, Event::Failed { .. }) => None,
            (Flaw::CallsDeathAGoodbye, Event::Failed { peer, .. }) => Some(Event::Closed { peer }),
            (Flaw::NeverSaysGoodbye, Event::Closed { peer }) => {
                Some(Event::Failed { peer, error: Error::new(ErrorKind::Lost, "gone") })
            }
            (_, event) => Some(event),
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        match self.flaw {
            Flaw::NeverWakes => std::os::fd::AsFd::as_fd(&self.silence.0),
            _ => self.inner.descriptor(),
        }
    }

    fn arm(&mut self) -> Armed {
        if self.flaw == Flaw::NeverSleeps { Armed::Ready } else { self.inner.arm() }
    }

    fn disconnect(&mut self, peer: Peer) {
        let probe = self.inner.send_with(peer, Kind(0), usize::MAX, &mut |_| ());
        match self.flaw {
            Flaw::IgnoresDisconnect => {}
            Flaw::CutsOnlyWhatIsUp if probe == Err(SendError::NotConnected) => {}
            _ => self.inner.disconnect(peer),
        }
    }

    fn close(&mut self) -> Poll<()> {
        self.inner.close()
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}

// SAFETY: it moves the wrong bytes on purpose, but only within regions that it was given.
unsafe impl Rma for Broken {
    unsafe fn expose(
        &mut self,
        peer: Peer,
        region: Region<'_>,
        access: Access,
    ) -> Result<(Exposure, Note), Declined> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.expose(peer, region, access) }
    }

    fn withdraw(&mut self, exposure: Exposure, outcome: Outcome<'_>) -> Poll<()> {
        self.inner.withdraw(exposure, outcome)
    }

    unsafe fn get(
        &mut self,
        peer: Peer,
        key: &[u8],
        offset: u64,
        into: Region<'_>,
        token: Token,
    ) -> Result<(), Declined> {
        let (offset, into) = self.distort(offset, into);
        // SAFETY: the caller's promise covers this part of its region.
        unsafe { self.inner.get(peer, key, offset, into, token) }
    }

    unsafe fn put(
        &mut self,
        peer: Peer,
        key: &[u8],
        offset: u64,
        from: Region<'_>,
        token: Token,
    ) -> Result<(), Declined> {
        let (offset, from) = self.distort(offset, from);
        // SAFETY: the caller's promise covers this part of its region.
        unsafe { self.inner.put(peer, key, offset, from, token) }
    }

    fn completed(&mut self) -> Option<Completion> {
        self.inner.completed().filter(|_| self.flaw != Flaw::LosesCompletions)
    }
}

fn run(flaw: Flaw, case: Case) {
    let network = network(|_| ());
    case.threads(|identity| Broken {
        inner: ManuallyDrop::new(network.open(identity).unwrap()),
        flaw,
        accepted: 0,
        kept: None,
        silence: std::io::pipe().unwrap(),
    });
}

/// One test for each `name: flaw, case => what the failure says`.
macro_rules! caught {
    ($($name:ident: $flaw:ident, $case:expr => $complaint:literal;)+) => {$(
        #[test]
        #[should_panic = $complaint]
        fn $name() {
            run(Flaw::$flaw, $case);
        }
    )+};
}

/// For a case that the flaw hangs. A stall can only bring the same complaint sooner.
fn hanging(case: Case) -> Case {
    case.with_timeout(Duration::from_millis(300))
}

caught! {
    reordering_is_caught: Reorders, cases::messages_keep_their_order()
        => "message 1000 from peer 1 is lost, overtaken or damaged";
    a_dropped_message_is_caught: Drops, cases::messages_keep_their_order()
        => "message 1000 from peer 1 is lost, overtaken or damaged";
    a_duplicate_is_caught: Duplicates, cases::messages_keep_their_order()
        => "is lost, overtaken or damaged";
    a_narrow_kind_is_caught: LosesTheKindsTopBit, cases::every_kind_arrives_as_it_was_sent()
        => "Kind(128)";
    a_fill_that_runs_when_busy_is_caught: FillsWhenBusy,
        cases::busy_consumes_nothing_and_room_wakes_the_sender()
        => "Err(Busy), and the fill ran 1 times";
    a_message_that_waits_for_its_sender_is_caught: WaitsForAFlush,
        hanging(cases::messages_arrive_while_their_sender_makes_no_call()) => "waited in vain";
    a_missed_wake_up_is_caught: NeverWakes, hanging(cases::a_sleeper_is_woken_by_each_event())
        => "waited in vain";
    a_transport_that_never_sleeps_is_caught: NeverSleeps,
        hanging(cases::a_sleeper_is_woken_by_each_event()) => "waited in vain";
    an_unnoticed_death_is_caught: HidesDeath, hanging(cases::the_death_of_an_idle_peer_is_noticed())
        => "waited in vain";
    a_death_reported_as_a_goodbye_is_caught: CallsDeathAGoodbye,
        cases::a_killed_peer_fails_and_no_other() => "the end of peer 2";
    a_goodbye_reported_as_a_death_is_caught: NeverSaysGoodbye,
        cases::close_delivers_all_that_was_accepted() => "the end of peer 0";
    an_ignored_disconnect_is_caught: IgnoresDisconnect,
        cases::disconnect_silences_one_peer_and_fails_it() => "a send after the end";
    a_disconnect_that_needs_a_connection_is_caught: CutsOnlyWhatIsUp,
        cases::a_peer_that_is_cut_off_before_it_is_connected_stays_out() => "was Disconnected";
    an_exposure_that_outlives_its_provider_is_caught: OutlivesItsDrop,
        cases::a_region_comes_back_when_its_provider_is_dropped() => "a withdrawn region";
    an_ignored_offset_is_caught: IgnoresOffsets, cases::a_get_reads_exactly_its_range()
        => "the first wrong byte of a get";
    a_short_put_is_caught: CopiesOneByteLess, cases::a_put_writes_exactly_its_range()
        => "the first wrong byte of the region";
    an_unchecked_range_is_caught: ClampsRanges, cases::a_range_beyond_the_region_moves_nothing()
        => "a bad transfer went well";
    a_lost_completion_is_caught: LosesCompletions,
        hanging(cases::transfers_complete_after_a_disconnect()) => "waited in vain";
}

#[test]
#[should_panic = "declined or failed every time"]
fn declining_every_transfer_is_no_way_to_pass() {
    let (network, mut faults) = (network(|_| ()), Faults::default());
    (faults.decline_get, faults.decline_put) = (1.0, 1.0);
    cases::a_range_beyond_the_region_moves_nothing()
        .threads(|identity| Faulty::new(network.open(identity).unwrap(), 0, faults));
}
