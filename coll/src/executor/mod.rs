//! Running a schedule on a worker. Every form of every collective goes through here.

mod convertors;
mod failure;
mod memory;
mod transfers;

use std::ptr;
use std::sync::Arc;
use std::task::Poll;

use pml::btl::Classifier;
use pml::{Context, Dest, Pattern, Port, Raw, Task};

use self::convertors::Reducer;
use self::failure::Draining;
use self::memory::{Memory, combine};
use self::transfers::{Expected, Outcome, Transfers, Trouble};
use crate::buffer::Region;
use crate::form::{Form, Key, Operands, Problem};
use crate::members::{Channel, Members};
use crate::op::Erased;
use crate::schedule::{Kind, Peer, Plan, Schedule, Span, Step, Topology};
use crate::{Cause, Error, Result, tag};

/// One rank's part in one collective at a time. It keeps its memory for the next.
pub(crate) struct Executor {
    members: Arc<Members>,
    lane: Channel,
    schedule: Schedule,
    signature: u64,
    /// The arguments that the schedule is for, if it is a single pass that can simply run again.
    repeatable: Option<Key>,
    /// The number of the next step of the pass.
    next: usize,
    state: State,
    memory: Memory,
    transfers: Transfers,
    draining: Draining,
    /// The first error, which is the one that the program gets.
    error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The pass has yet to get its scratch memory.
    BeforePass,
    Working,
    /// The arguments were bad, and the other ranks have yet to be told.
    Refusing,
    /// It has failed, and takes the messages that are still to come.
    Draining,
    /// The group is revoked, and what was started is being taken back.
    Stopping,
}

impl Executor {
    #[cold]
    pub(crate) fn new(members: &Arc<Members>, topology: &Topology) -> Box<Self> {
        Box::new(Self {
            members: Arc::clone(members),
            lane: Channel::lane(0),
            schedule: Schedule::new(Plan::empty(Kind::Barrier), topology.clone()),
            signature: 0,
            repeatable: None,
            next: 0,
            state: State::Stopping,
            memory: Memory::default(),
            transfers: Transfers::default(),
            draining: Draining::default(),
            error: None,
        })
    }

    /// Whether it was made for these.
    pub(crate) fn serves(&self, members: &Arc<Members>, topology: &Topology) -> bool {
        Arc::ptr_eq(&self.members, members) && self.schedule.topology.is_same(topology)
    }

    #[inline]
    pub(crate) fn classifier(&self) -> &Classifier {
        &self.members.resources.classifier
    }

    fn local_error(&self, (cause, message): Problem) -> Error {
        Error::local(self.members.own_job_rank(), cause, message)
    }

    /// Gets ready to run the last collective again, if this one differs only in its addresses. Most
    /// programs repeat theirs, and for a short one planning would take as long as the messages.
    ///
    /// # Safety
    ///
    /// As for [`begin`](Self::begin), for the regions that `key` was made from.
    #[inline(always)]
    pub(crate) unsafe fn repeat(
        &mut self,
        key: Key,
        addresses: [usize; 2],
        operator: Option<Erased>,
    ) -> bool {
        let is_same = self.repeatable == Some(key) && self.members.revoked().is_none();
        if is_same {
            // SAFETY: as the caller promises, and the key has the regions' lengths.
            unsafe { self.memory.rebind(addresses, operator) };
            self.next = 0;
        }
        is_same
    }

    /// Gets ready to run a collective. Bad arguments make that fail on all ranks.
    ///
    /// # Errors
    ///
    /// This rank can take no part in it.
    ///
    /// # Safety
    ///
    /// The regions and the operator stay valid for as long as this advances, and only the ports of
    /// the group's worker advance it.
    #[inline(never)]
    pub(crate) unsafe fn begin(
        &mut self,
        (form, operands): (&Form, Operands),
        regions: Result<[Region; 2], convertor::Error>,
        operator: Option<Erased>,
    ) -> Result<()> {
        if let Some(fault) = self.members.revoked() {
            return Err(fault.into());
        }
        let (me, size) = (self.members.me, self.members.size());
        self.schedule.plan = form.outline(operands, size).map_err(|problem| {
            let error = self.local_error(problem);
            let _ = self.members.failed.set(error.fault());
            error
        })?;
        let regions = regions.map_err(|error| (Cause::Buffer, error.to_string())).and_then(|it| {
            form.measure(&mut self.schedule.plan, (me, size), operands.unit, &it).map(|()| it)
        });
        match regions {
            Ok(regions) => {
                self.signature = self.schedule.plan.signature(size);
                let plain = regions[0].plain().zip(regions[1].plain());
                self.repeatable =
                    plain.and_then(|(input, output)| form.key(operands, input, output));
                // SAFETY: as the caller promises.
                unsafe { self.memory.bind(regions, operator) };
                self.state = State::BeforePass;
            }
            Err(problem) => {
                self.schedule.plan.forget_lengths();
                (self.error, self.repeatable) = (Some(self.local_error(problem)), None);
                self.state = State::Refusing;
            }
        }
        self.schedule.rewind();
        self.schedule.next_pass();
        self.next = 0;
        Ok(())
    }

    /// Puts it in a lane, and gives the context that orders it among the group's other collectives.
    #[inline]
    pub(crate) fn enter_lane(&mut self, lane: u32) -> Context {
        self.lane = Channel::lane(lane);
        self.members.context(self.lane)
    }

    /// How the collective went, once the worker has run it.
    #[inline(always)]
    pub(crate) fn outcome(&mut self, ran: pml::Result<()>) -> Result<()> {
        if let Err(error) = ran {
            self.abandon(error);
        }
        self.error.take().map_or(Ok(()), Err)
    }

    /// Forgets a collective that the worker has refused, or has ended by closing.
    #[cold]
    fn abandon(&mut self, error: pml::Error) {
        (self.repeatable, self.transfers) = Default::default();
        self.error.get_or_insert(Error::of_worker(self.members.own_job_rank(), &error));
    }

    /// Takes steps until one has to wait, and says whether they are all done.
    #[inline(always)]
    fn work(&mut self, port: &mut Port<'_>) -> Outcome<bool> {
        loop {
            let Some(step) = self.schedule.pass().steps.get(self.next) else {
                if !self.schedule.has_more() {
                    return self.transfers.reap(port, 0);
                }
                if !self.next_pass(port)? {
                    return Ok(false);
                }
                continue;
            };
            if let Step::Wait { sends_left } = *step {
                if !self.transfers.reap(port, sends_left)? {
                    return Ok(false);
                }
            } else if self.try_plain_step(port)?.is_none() {
                self.take_step(port)?;
            }
            self.next += 1;
        }
    }

    #[inline(never)]
    fn next_pass(&mut self, port: &mut Port<'_>) -> Outcome<bool> {
        self.schedule.next_pass();
        (self.next, self.state, self.repeatable) = (0, State::BeforePass, None);
        self.provide_scratch(port)
    }

    /// Says whether the pass can start. Scratch memory moves only when no transfer is using it.
    #[inline(never)]
    fn provide_scratch(&mut self, port: &mut Port<'_>) -> Outcome<bool> {
        while let Err(needed) = self.memory.lay_out(&self.schedule.plan, self.schedule.pass()) {
            if !self.transfers.reap(port, 0)? {
                return Ok(false);
            }
            if !self.memory.grow(needed, &self.members.resources.scratch) {
                let message = format!("cannot allocate {needed} bytes of scratch memory");
                return Err(Trouble::Local(self.local_error((Cause::OutOfMemory, message))).into());
            }
        }
        self.state = State::Working;
        Ok(true)
    }

    #[inline(always)]
    fn dest(&self, to: Peer, is_synchronous: bool) -> (u32, Dest) {
        let tag = tag::of_data(self.signature, to.is_last);
        let dest = self.members.dest(to.rank as usize, self.lane, tag);
        (to.rank, if is_synchronous { dest.synchronous() } else { dest })
    }

    #[inline(always)]
    fn expect(&self, from: Peer, into: Span) -> (Expected, Pattern) {
        let tag = tag::of_data(self.signature, from.is_last);
        let pattern = self.members.pattern(from.rank as usize, self.lane);
        (Expected { from: from.rank, tag, len: into.len }, pattern)
    }

    /// Takes the next step if that needs no convertor and no bounce buffer.
    #[inline(always)]
    fn try_plain_step(&mut self, port: &mut Port<'_>) -> Outcome<Option<()>> {
        let memory = &self.memory;
        // SAFETY: the memory lasts until the collective ends, which is after its last transfer. A
        // schedule writes no span that a transfer is using, as its simulation checks.
        unsafe {
            match self.schedule.pass().steps[self.next] {
                Step::Send { to, data, is_synchronous } => {
                    let Some(at) = memory.host(data) else { return Ok(None) };
                    self.transfers.send(
                        port,
                        self.dest(to, is_synchronous),
                        &Raw::host(at, data.len),
                    )?;
                }
                Step::Receive { from, into } => {
                    let Some(at) = memory.host(into) else { return Ok(None) };
                    self.transfers.receive(
                        port,
                        self.expect(from, into),
                        &mut Raw::host(at, into.len),
                    )?;
                }
                Step::Copy { from, to } => {
                    let (Some(from), Some(at)) = (memory.host(from), memory.host(to)) else {
                        return Ok(None);
                    };
                    ptr::copy(from, at, to.len);
                }
                Step::Reduce { left, right, into } => {
                    let (Some(left), Some(right), Some(out)) =
                        (memory.host(left), memory.host(right), memory.host(into))
                    else {
                        return Ok(None);
                    };
                    combine(memory.operator(), (left, right), out, into.len)
                        .map_err(|it| self.memory_failed(it))?;
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(()))
    }

    /// Takes a next step that is not plain.
    #[inline(never)]
    fn take_step(&mut self, port: &mut Port<'_>) -> Outcome {
        let memory = &self.memory;
        // SAFETY: as for a plain step.
        unsafe {
            match self.schedule.pass().steps[self.next] {
                Step::Send { to, data, is_synchronous } => self.transfers.send_window(
                    port,
                    self.dest(to, is_synchronous),
                    memory.window(data),
                ),
                Step::Receive { from, into } => self.transfers.receive_window(
                    port,
                    self.expect(from, into),
                    memory.window(into),
                ),
                Step::ReceiveReduce { from, side, held, into } => {
                    let both = memory.host(held).zip(memory.host(into));
                    let both = both.expect("only plain memory is reduced as data arrives");
                    let operator = (memory.operator(), self.schedule.plan.element);
                    let reducer = Reducer::new(operator, side, both, into.len);
                    self.transfers.receive_through(port, self.expect(from, into), reducer)
                }
                Step::Copy { from, to } => {
                    memory.copy(from, to).map_err(|it| self.memory_failed(it))
                }
                Step::Reduce { left, right, into } => {
                    memory.reduce(left, right, into).map_err(|it| self.memory_failed(it))
                }
                Step::Wait { .. } | Step::Agreed => Ok(()),
            }
        }
    }

    /// A convertor's failure loses its message's tag, so that it has to revoke the group. The same
    /// failure here does so too, or the outcome would depend on the length of the data.
    #[cold]
    fn memory_failed(&self, message: String) -> Box<Trouble> {
        Trouble::Local(self.local_error((Cause::Buffer, message)).revoking()).into()
    }
}

impl Task for Executor {
    fn advance(&mut self, port: &mut Port<'_>) -> Poll<()> {
        let can_work = match self.state {
            _ if self.members.revoked().is_some() => return self.unwind(port),
            State::Working => Ok(true),
            State::BeforePass => self.provide_scratch(port),
            _ => return self.unwind(port),
        };
        match can_work.and_then(
            #[inline(always)]
            |can_work| Ok(can_work && self.work(port)?),
        ) {
            Ok(false) => Poll::Pending,
            Ok(true) => {
                if self.memory.release(&self.members.resources.scratch) {
                    self.state = State::BeforePass;
                }
                Poll::Ready(())
            }
            Err(trouble) => self.fail(port, *trouble),
        }
    }
}
