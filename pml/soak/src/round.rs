//! One rank's part in a round.
//!
//! It starts its sends and, for each message due, a receive that may be a wildcard, or be
//! cancelled. Then it sweeps each sender's contexts up to their [`LAST`] message, tells each
//! receiver which of its sends did not succeed, and audits what it got.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use pml::{Deadline, Dest, Error, Pattern, Rank, Status, Tag, Waitable, Worker};
use testkit::{OutOfMemory, without_failures};

use crate::audit::{self, Account, Entry, Outcome, Verdicts, Wanted};
use crate::buffer::{Buffer, InFlight};
use crate::orders::Job;
use crate::plan::{LAST, Message, Style, magnitude, seeded};
use crate::scenario::{Fault, Transport};
use crate::transports::Devices;

/// The context in which ranks tell each other how their sends went.
const REPORTS: usize = 3;

/// In a report, stands for a send that broke off, and which the receiver may or may not have met.
const IN_DOUBT: u32 = u32::MAX;

btl::counters! {
    pub(crate) struct Actions {
        /// Sends that wait for their receive.
        sends_synchronous: Counter,
        /// Sends through the attached buffer.
        sends_buffered: Counter,
        /// Sends by a blocking call.
        sends_blocking: Counter,
        /// Sends whose request was dropped.
        sends_dropped: Counter,
        /// Sends that were taken back in time.
        sends_retracted: Counter,
        /// Receives by a blocking call, with or without a deadline.
        receives_blocking: Counter,
        /// Receives and probes for any source or any tag, apart from the sweep's.
        receives_wildcard: Counter,
        /// Receives that were cancelled in time.
        receives_cancelled: Counter,
        /// Receives that were dropped, and so must have consumed nothing.
        receives_dropped: Counter,
        /// Probes and matched probes that found a message.
        probes_answered: Counter,
        /// Buffers behind a convertor.
        converted_buffers: Counter,
        /// Buffers on the GPU.
        device_buffers: Counter,
        /// Allocations that were made to fail.
        allocations_failed: Counter,
        /// Operations that ended for want of memory.
        errors_out_of_memory: Counter,
        /// Operations that ended with their peer.
        errors_peer_gone: Counter,
    }
}

struct Sending<'a> {
    to: Rank,
    at: usize,
    in_flight: InFlight<'a>,
}

struct Receiving<'a> {
    entry: usize,
    sweeps: bool,
    in_flight: InFlight<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sweep {
    Idle,
    Posted,
    Over,
}

pub(crate) struct Round<'a> {
    worker: &'a Worker,
    devices: &'a Devices,
    actions: &'a mut Actions,
    job: Job,
    style: Style,
    random: Rng,
    sends: Vec<Sending<'a>>,
    receives: Vec<Receiving<'a>>,
    log: Vec<Entry>,
    /// These three are by rank.
    accounts: Vec<Account>,
    unsent: Vec<Vec<u32>>,
    sweeps: Vec<Vec<Sweep>>,
}

fn ranks(worker: &Worker) -> impl Iterator<Item = Rank> + Clone + use<> {
    (0..worker.size()).map(Rank)
}

/// Whether the faults of `job` explain `error`.
pub(crate) fn is_expected(job: Job, error: &Error) -> bool {
    let starved = job.scenario.fault == Fault::Starved;
    let victim = job.victim.filter(|victim| error.rank() == Some(Rank(victim.rank)));
    match error {
        // There was no buffer to stage device memory in, here or at the sender.
        Error::Buffer { .. } | Error::Aborted { .. } => starved && job.scenario.cuda,
        // A rank that cannot keep a peer's messages cuts that peer off.
        Error::OutOfMemory | Error::NoPeers => starved,
        Error::PeerFailed { .. } => starved || victim.is_some_and(|victim| victim.killed),
        Error::Unreachable { .. } => starved || victim.is_some(),
        Error::PeerClosed { .. } => victim.is_some_and(|victim| !victim.killed),
        _ => false,
    }
}

/// Whether `error` says that a peer has gone for good.
fn is_permanent(error: &Error) -> bool {
    use Error::{NoPeers, PeerClosed, PeerFailed, Unreachable};
    matches!(error, PeerFailed { .. } | PeerClosed { .. } | Unreachable { .. } | NoPeers)
}

impl<'a> Round<'a> {
    pub(crate) fn new(
        worker: &'a Worker,
        devices: &'a Devices,
        actions: &'a mut Actions,
        job: Job,
        round: u64,
    ) -> Self {
        let (style, me) = (Style::of(job, round), worker.rank());
        let account =
            |from| Account { messages: style.messages(from, me), unsent: None, failed: false };
        Self {
            worker,
            devices,
            actions,
            job,
            random: seeded(&[job.seed, round, me.0.into()]),
            sends: Vec::new(),
            receives: Vec::new(),
            log: Vec::new(),
            accounts: ranks(worker).map(account).collect(),
            unsent: ranks(worker).map(|_| Vec::new()).collect(),
            sweeps: ranks(worker).map(|_| vec![Sweep::Idle; style.contexts]).collect(),
            style,
        }
    }

    pub(crate) fn run(mut self, verdicts: &mut Verdicts) {
        // RDMA needs memory to connect. A peer would not hear of a failure then, and wait for ever.
        let may_fail = self.style.round > 0 || self.job.scenario.transport != Transport::Verbs;
        if may_fail {
            self.devices.inject_failures(&mut self.random);
        }
        if self.job.scenario.fault == Fault::Starved && may_fail {
            let smallest = self.job.scenario.smallest_failure(&mut self.random);
            // Where more can fail, each must fail less often, or no job would get far.
            let odds = 2 << self.random.u32(if smallest == usize::MAX { 0..4 } else { 2..9 });
            let out_of_memory = OutOfMemory { seed: self.random.u64(..), odds, smallest };
            self.actions.allocations_failed += out_of_memory.during(|| self.exchange()).1;
        } else {
            self.exchange();
        }
        for (source, account) in ranks(self.worker).zip(&self.accounts) {
            let has_left = self
                .job
                .victim
                .is_some_and(|it| it.rank == source.0 && it.round <= self.style.round);
            let excused = account.failed || has_left || self.job.scenario.fault == Fault::Starved;
            assert!(account.unsent.is_some() || excused, "the report of {source} was lost");
            audit::check(source, account, &self.log, verdicts);
        }
    }

    fn exchange(&mut self) {
        let (mut sends, mut receives) = without_failures(|| self.schedule());
        // Some ranks post all their receives first, and some start all their sends.
        let eagerness = [0, 128, 128, 256][self.random.usize(..4)];
        while !(sends.is_empty() && receives.is_empty()) {
            let sends_next = self.random.u16(..256) < eagerness || receives.is_empty();
            if sends_next && let Some((to, at, message)) = sends.pop_front() {
                self.send(to, at, message);
            } else if let Some((source, message)) = receives.pop_front() {
                self.receive(source, message);
            }
            self.cancel_or_progress();
        }
        if self.style.exact {
            for receiving in std::mem::take(&mut self.receives) {
                self.finish_receive(receiving);
            }
        }
        self.sweep();
        self.exchange_reports();
    }

    /// The sends to start and the messages to post receives for, each in order.
    #[expect(clippy::type_complexity, reason = "used once")]
    fn schedule(&mut self) -> (VecDeque<(Rank, usize, Message)>, VecDeque<(Rank, Message)>) {
        let (me, ranks, style) = (self.worker.rank(), ranks(self.worker), &self.style);
        let outgoing: Vec<_> = ranks.clone().map(|to| style.messages(me, to)).collect();
        let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
        // Each rank's turn lasts for this many messages.
        let (all, turn) =
            (style.count + style.contexts, 1 + magnitude(&mut self.random, style.count));
        for first in (0..all).step_by(turn) {
            for ((rank, out), account) in ranks.clone().zip(&outgoing).zip(&self.accounts) {
                let turn = first..all.min(first + turn);
                sends.extend(turn.clone().map(|at| (rank, at, out[at])));
                let due = account.messages[turn].iter().filter(|message| message.tag != LAST);
                receives.extend(due.map(|&message| (rank, message)));
            }
        }
        for at in 0..receives.len() {
            if style.shuffled.hit(&mut self.random) {
                receives.swap(at, at - magnitude(&mut self.random, at));
            }
        }
        (sends, receives)
    }

    fn buffer(&mut self, len: usize) -> Buffer {
        let convert = self.style.converted.hit(&mut self.random);
        let buffer = Buffer::new(len, self.devices.gpu(), convert, &mut self.random);
        self.actions.device_buffers += u64::from(buffer.is_on_device());
        self.actions.converted_buffers += u64::from(convert && !buffer.is_on_device());
        buffer
    }

    fn may_block_on(&mut self, peer: Rank) -> bool {
        let me = self.worker.rank();
        self.style.blocker == me && peer != me && self.style.blocking.hit(&mut self.random)
    }

    fn send(&mut self, to: Rank, at: usize, message: Message) {
        let worker = self.worker;
        let mut dest = Dest::new(to, message.tag).context(self.style.context(message.context));
        if message.tag == LAST {
            return without_failures(|| drop(worker.isend(dest, &[0_u8; 0])));
        }
        let mut buffer = self.buffer(message.len);
        buffer.fill(message.payload());
        if self.style.buffered.hit(&mut self.random) {
            let outcome = buffer.send(worker, dest.buffered());
            if !matches!(outcome, Err(Error::NoBufferSpace { .. })) {
                self.actions.sends_buffered += 1;
                return self.note_send(to, at, outcome, buffer);
            }
        }
        if self.style.synchronous.hit(&mut self.random) {
            self.actions.sends_synchronous += 1;
            dest = dest.synchronous();
        }
        if self.may_block_on(to) {
            self.actions.sends_blocking += 1;
            self.note_send(to, at, buffer.send(worker, dest), buffer);
        } else if self.style.dropped.hit(&mut self.random) {
            self.actions.sends_dropped += 1;
            let request = worker.isend(dest, without_failures(|| message.payload().to_vec()));
            self.note_send(to, at, request.outcome().transpose().map(drop), buffer);
        } else {
            let in_flight = buffer.isend(worker, dest);
            without_failures(|| self.sends.push(Sending { to, at, in_flight }));
        }
    }

    fn note_send(&mut self, to: Rank, at: usize, outcome: pml::Result<()>, buffer: Buffer) {
        buffer.overwrite();
        let at = if matches!(outcome, Err(Error::Buffer { .. })) { IN_DOUBT } else { at as u32 };
        match outcome {
            Ok(()) => return,
            Err(Error::Cancelled) => self.actions.sends_retracted += 1,
            Err(error) => self.note_error(&error),
        }
        without_failures(|| self.unsent[to.0 as usize].push(at));
    }

    fn note_error(&mut self, error: &Error) {
        assert!(is_expected(self.job, error), "nothing explains this error: {error}");
        match error {
            _ if is_permanent(error) => self.actions.errors_peer_gone += 1,
            _ => self.actions.errors_out_of_memory += 1,
        }
        if let Error::PeerFailed { rank, .. } | Error::Unreachable { rank, .. } = error {
            self.accounts[rank.0 as usize].failed = true;
        }
    }

    fn pattern(&self, wanted: Wanted) -> Pattern {
        Pattern::new(wanted.source, wanted.tag).context(self.style.context(wanted.context))
    }

    /// Adds an entry to the log, and returns its position.
    fn enter(&mut self, wanted: Wanted, outcome: Outcome) -> usize {
        without_failures(|| self.log.push(Entry { wanted, outcome }));
        self.log.len() - 1
    }

    /// Posts a receive that would accept `message`, though another may get there first.
    fn receive(&mut self, source: Rank, message: Message) {
        let (worker, patient) = (self.worker, self.style.exact && self.may_block_on(source));
        let Self { style, random, .. } = self;
        let wanted = Wanted {
            context: message.context,
            source: (!style.any_source.hit(random)).then_some(source),
            tag: (!style.any_tag.hit(random)).then_some(message.tag),
        };
        let until = match random.u8(..32) {
            _ if patient => Deadline::Never,
            0 => Duration::from_micros(20).into(),
            _ => Deadline::Now,
        };
        let (probed, timed) = (style.probed.hit(random), style.timed.hit(random));
        let capacity =
            if style.truncated.hit(random) { random.usize(..=message.len) } else { style.longest };
        self.actions.receives_wildcard +=
            u64::from(wanted.source.is_none() || wanted.tag.is_none());
        let (pattern, mut buffer) = (self.pattern(wanted), self.buffer(capacity));

        if self.style.dropped.hit(&mut self.random) {
            self.drop_a_receive(pattern, message.len);
        }
        if probed && self.random.bool() {
            if let Some(status) = self.found(worker.probe(pattern, until)) {
                self.enter(wanted, Outcome::Seen(status));
            }
        } else if probed && let Some(claimed) = self.found(worker.mprobe(pattern, until)) {
            let entry = self.enter(wanted, Outcome::Matched(claimed.status()));
            if self.random.u8(..16) > 0 {
                let in_flight = buffer.irecv_matched(claimed);
                without_failures(|| {
                    self.receives.push(Receiving { entry, sweeps: false, in_flight })
                });
            } else {
                self.note_status(wanted, claimed.status());
            }
            return;
        }
        if patient || timed {
            let outcome = buffer.recv(worker, pattern, until);
            if outcome != Err(Error::TimedOut) {
                self.actions.receives_blocking += 1;
                let entry = self.enter(wanted, Outcome::Nothing);
                return self.note_receive(entry, outcome, buffer);
            }
        }
        self.post(wanted, buffer, false);
    }

    /// Posts a receive that may be too short, and drops it at some stage. The audit is not told.
    fn drop_a_receive(&mut self, pattern: Pattern, len: usize) {
        let capacity = self.random.usize(len / 2..=2 * len);
        let receive = self.worker.irecv(pattern, without_failures(|| vec![0_u8; capacity]));
        if self.random.bool() {
            self.worker.progress();
        }
        drop(receive);
        self.actions.receives_dropped += 1;
    }

    fn found<T>(&mut self, probed: pml::Result<T>) -> Option<T> {
        match &probed {
            Ok(_) => self.actions.probes_answered += 1,
            Err(Error::TimedOut) => {}
            Err(error) => self.note_error(error),
        }
        probed.ok()
    }

    fn post(&mut self, wanted: Wanted, buffer: Buffer, sweeps: bool) {
        let entry = self.enter(wanted, Outcome::Nothing);
        let in_flight = buffer.irecv(self.worker, self.pattern(wanted));
        without_failures(|| self.receives.push(Receiving { entry, sweeps, in_flight }));
    }

    fn note_status(&mut self, wanted: Wanted, status: Status) {
        if status.tag == LAST {
            self.sweeps[status.rank.0 as usize][wanted.context] = Sweep::Over;
        }
    }

    fn note_receive(&mut self, entry: usize, outcome: pml::Result<Status>, buffer: Buffer) {
        let status = match outcome {
            Ok(status) if status.len <= buffer.len() => status,
            Err(Error::Truncated { status, .. }) if status.len > buffer.len() => status,
            Ok(status) => panic!("{status:?} is said to fit {} bytes", buffer.len()),
            Err(Error::Cancelled) => return self.actions.receives_cancelled += 1,
            Err(error) => {
                // A matched message whose receive cannot start goes back, so it is not yet taken.
                if !is_permanent(&error) {
                    self.log[entry].outcome = Outcome::OutOfMemory;
                }
                return self.note_error(&error);
            }
        };
        self.note_status(self.log[entry].wanted, status);
        let outcome = &mut self.log[entry].outcome;
        if let Outcome::Matched(claimed) = *outcome {
            assert_eq!(status, claimed, "another message was received than claimed");
        }
        *outcome = Outcome::Received(status, buffer);
    }

    fn finish_receive(&mut self, Receiving { entry, sweeps, in_flight }: Receiving<'_>) {
        let (outcome, buffer) = in_flight.finish();
        if let Wanted { context, source: Some(source), .. } = self.log[entry].wanted
            && sweeps
            && let sweep @ Sweep::Posted = &mut self.sweeps[source.0 as usize][context]
        {
            let is_gone = outcome.as_ref().is_err_and(is_permanent);
            *sweep = if is_gone { Sweep::Over } else { Sweep::Idle };
        }
        self.note_receive(entry, outcome, buffer);
    }

    fn cancel(&self, receiving: &Receiving<'_>) {
        if receiving.in_flight.operation.cancel() {
            let (entry, later) = self.log[receiving.entry..].split_first().expect("its own entry");
            audit::check_cancelled(entry.wanted, later);
        }
    }

    /// Perhaps takes back one of the latest operations, and perhaps makes progress.
    fn cancel_or_progress(&mut self) {
        let Self { style, random, .. } = self;
        let recent = |random: &mut Rng, len: usize| (len - 1).saturating_sub(magnitude(random, 32));
        if !self.sends.is_empty() && style.retracted.hit(random) && random.u8(..4) == 0 {
            self.sends[recent(random, self.sends.len())].in_flight.operation.retract();
        }
        if style.polled.hit(random) {
            self.worker.progress();
        }
        if !self.receives.is_empty() && style.cancelled.hit(random) && random.u8(..4) == 0 {
            let at = recent(random, self.receives.len());
            self.cancel(&self.receives[at]);
        }
        if self.random.u8(..) == 0 {
            self.reap();
        }
    }

    /// Takes note of the operations that are over.
    fn reap(&mut self) {
        let (mut sends, mut receives) =
            (std::mem::take(&mut self.sends), std::mem::take(&mut self.receives));
        for Sending { to, at, in_flight } in
            sends.extract_if(.., |it| it.in_flight.operation.is_over())
        {
            let (outcome, buffer) = in_flight.finish();
            let is_as_sent = |status: &Status| (status.rank, status.len) == (to, buffer.len());
            assert!(outcome.iter().all(is_as_sent), "a send to {to} ended with {outcome:?}");
            self.note_send(to, at, outcome.map(drop), buffer);
        }
        for receiving in receives.extract_if(.., |it| it.in_flight.operation.is_over()) {
            self.finish_receive(receiving);
        }
        (self.sends, self.receives) = (sends, receives);
    }

    /// Receives whatever is left, and sees every operation through.
    fn sweep(&mut self) {
        loop {
            self.reap();
            for source in ranks(self.worker) {
                (0..self.style.contexts).for_each(|context| self.sweep_one(source, context));
            }
            if self.sweeps.iter().flatten().all(|&sweep| sweep == Sweep::Over) {
                break;
            }
            let sends = self.sends.iter().map(|it| &it.in_flight);
            let flights = self.receives.iter().rev().map(|it| &it.in_flight).chain(sends);
            let pending: Vec<&dyn Waitable> =
                without_failures(|| flights.map(|it| it.operation.pending()).collect());
            while self.worker.progress() {}
            self.worker.wait_any(&pending, Deadline::Never).expect("they are this worker's");
        }
        self.receives.iter().for_each(|receiving| self.cancel(receiving));
        let flights = self
            .receives
            .iter()
            .map(|it| &it.in_flight)
            .chain(self.sends.iter().map(|it| &it.in_flight));
        let pending: Vec<&dyn Waitable> =
            without_failures(|| flights.map(|it| it.operation.pending()).collect());
        self.worker.wait_all(&pending, Deadline::Never).expect("they are this worker's");
        self.reap();
        assert!(self.sends.is_empty() && self.receives.is_empty(), "wait_all returned early");
    }

    /// Receives anything from `source` in `context`, until a receive has to wait.
    fn sweep_one(&mut self, source: Rank, context: usize) {
        while let sweep @ Sweep::Idle = &mut self.sweeps[source.0 as usize][context] {
            *sweep = Sweep::Posted;
            let buffer = self.buffer(self.style.longest);
            self.post(Wanted { context, source: Some(source), tag: None }, buffer, true);
            if let Some(receiving) = self.receives.pop_if(|it| it.in_flight.operation.is_over()) {
                self.finish_receive(receiving);
            }
        }
    }

    /// Tells every rank which sends to it did not succeed, and hears the same from each.
    fn exchange_reports(&mut self) {
        let (worker, context) = (self.worker, self.style.context(REPORTS));
        without_failures(|| {
            for (to, unsent) in ranks(worker).zip(std::mem::take(&mut self.unsent)) {
                drop(worker.isend(Dest::new(to, Tag(0)).context(context), unsent));
            }
            for source in ranks(worker) {
                match worker.recv_vec(Pattern::from((source, Tag(0))).context(context)) {
                    Ok((_, mut unsent)) => {
                        let account = &mut self.accounts[source.0 as usize];
                        account.failed |= unsent.extract_if(.., |at| *at == IN_DOUBT).count() > 0;
                        account.unsent = Some(unsent);
                    }
                    Err(error) => self.note_error(&error),
                }
            }
        });
    }
}
