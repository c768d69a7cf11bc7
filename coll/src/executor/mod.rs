//! Running a schedule on a worker. Every form of every collective goes through here.

mod convertors;
mod failure;
mod memory;
mod transfers;

use std::sync::Arc;
use std::task::Poll;

use pml::btl::Classifier;
use pml::{Context, Pattern, Port, Task};

use self::convertors::Reducer;
use self::failure::{Draining, Trouble};
use self::memory::{Location, Memory};
use self::transfers::{Expected, Transfers};
use crate::buffer::Region;
use crate::form::{Form, Operands, Problem};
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
    /// The number of the next step of the pass.
    next: usize,
    state: State,
    memory: Memory,
    transfers: Transfers,
    /// The first error, which is the one that the program gets.
    error: Option<Error>,
}

enum State {
    /// The pass has yet to get its scratch memory.
    BeforePass,
    Working,
    /// The arguments were bad, and the other ranks have yet to be told.
    Refusing,
    /// It has failed, and takes the messages that are still to come.
    Draining(Box<Draining>),
    /// The group is revoked, and what was started is being taken back.
    Stopping,
}

impl Executor {
    pub(crate) fn new(members: Arc<Members>, topology: Topology) -> Box<Self> {
        Box::new(Self {
            members,
            lane: Channel::Lane(0),
            schedule: Schedule::new(Plan::empty(Kind::Barrier), topology),
            signature: 0,
            next: 0,
            state: State::Stopping,
            memory: Memory::new(),
            transfers: Transfers::default(),
            error: None,
        })
    }

    /// Whether it was made for these.
    pub(crate) fn serves(&self, members: &Arc<Members>, topology: &Topology) -> bool {
        Arc::ptr_eq(&self.members, members) && self.schedule.topology.hosts == topology.hosts
    }

    #[inline]
    pub(crate) fn classifier(&self) -> &Classifier {
        &self.members.resources.classifier
    }

    fn local_error(&self, (cause, message): Problem) -> Error {
        Error::local(self.members.own_job_rank(), cause, message)
    }

    /// Starts on a new collective, which then needs [`begin`](Self::begin) or
    /// [`begin_failed`](Self::begin_failed).
    ///
    /// # Errors
    ///
    /// This rank can take no part in it.
    #[inline]
    pub(crate) fn outline(&mut self, form: &Form, operands: Operands) -> Result<()> {
        if let Some(fault) = self.members.revoked() {
            return Err(fault.into());
        }
        match form.outline(operands, self.members.size()) {
            Ok(plan) => self.schedule.plan = plan,
            Err(problem) => {
                let error = self.local_error(problem);
                let _ = self.members.failed.set(error.fault());
                return Err(error);
            }
        }
        self.transfers.clear();
        self.error = None;
        Ok(())
    }

    /// # Safety
    ///
    /// The regions and the operator stay valid for as long as this advances, and only the ports of
    /// the group's worker advance it.
    #[inline]
    pub(crate) unsafe fn begin(
        &mut self,
        form: &Form,
        unit: usize,
        regions: (Region, Region),
        operator: Option<Erased>,
    ) {
        let (me, size, plan) = (self.members.me, self.members.size(), &mut self.schedule.plan);
        if let Err(problem) = form.measure(plan, (me, size), unit, (&regions.0, &regions.1)) {
            return self.begin_failed(problem);
        }
        self.signature = plan.signature(size);
        // SAFETY: as the caller promises, and a schedule stays within the plan that was measured.
        unsafe { self.memory.bind(regions, operator) };
        self.first_pass(State::BeforePass);
    }

    #[cold]
    pub(crate) fn begin_failed(&mut self, problem: Problem) {
        self.error = Some(self.local_error(problem));
        self.schedule.plan.forget_lengths();
        self.first_pass(State::Refusing);
    }

    #[inline]
    fn first_pass(&mut self, state: State) {
        self.schedule.rewind();
        self.schedule.next_pass();
        (self.next, self.state) = (0, state);
    }

    /// Puts it in a lane, and gives the context that orders it among the group's other collectives.
    #[inline]
    pub(crate) fn enter_lane(&mut self, lane: u32) -> Context {
        self.lane = Channel::Lane(lane);
        self.members.context(self.lane)
    }

    /// How the collective went, once the worker has run it.
    #[inline]
    pub(crate) fn outcome(&mut self, ran: pml::Result<()>) -> Result<()> {
        let refused = |error| Error::of_worker(self.members.own_job_rank(), &error);
        self.error.take().map_or(ran.map_err(refused), Err)
    }

    /// Takes steps until one has to wait.
    #[inline(always)]
    fn work(&mut self, port: &mut Port<'_>) -> Result<Poll<()>, Trouble> {
        loop {
            if matches!(self.state, State::BeforePass) && !self.provide_scratch(port)? {
                return Ok(Poll::Pending);
            }
            while let Some(&step) = self.schedule.pass().steps.get(self.next) {
                if let Step::Wait { sends_left } = step
                    && !self.is_over(port, sends_left)?
                {
                    return Ok(Poll::Pending);
                }
                self.take(port, step)?;
                self.next += 1;
            }
            if !self.schedule.has_more() {
                return Ok(if self.is_over(port, 0)? { Poll::Ready(()) } else { Poll::Pending });
            }
            self.schedule.next_pass();
            (self.next, self.state) = (0, State::BeforePass);
        }
    }

    #[inline(always)]
    fn is_over(&mut self, port: &mut Port<'_>, sends_left: usize) -> Result<bool, Trouble> {
        self.transfers.reap(port)?;
        Ok(self.transfers.are_over(sends_left))
    }

    /// Says whether the pass can start. Scratch memory moves only when no transfer is using it.
    #[inline(always)]
    fn provide_scratch(&mut self, port: &mut Port<'_>) -> Result<bool, Trouble> {
        if let Some(fault) = self.members.revoked() {
            return Err(Trouble::Own(fault.into()));
        }
        while let Err(needed) = self.memory.lay_out(&self.schedule.plan, self.schedule.pass()) {
            if !self.is_over(port, 0)? {
                return Ok(false);
            }
            if !self.memory.grow(needed, &self.members.resources.scratch) {
                let message = format!("cannot allocate {needed} bytes of scratch memory");
                return Err(Trouble::Own(self.local_error((Cause::OutOfMemory, message))));
            }
        }
        self.state = State::Working;
        Ok(true)
    }

    #[inline(always)]
    fn expect(&self, from: Peer, into: Span) -> (Expected, Pattern) {
        let tag = tag::of_data(self.signature, from.is_last);
        let pattern = self.members.pattern(from.rank as usize, self.lane);
        (Expected { from: from.rank, tag, len: into.len }, pattern)
    }

    #[inline(always)]
    fn take(&mut self, port: &mut Port<'_>, step: Step) -> Result<(), Trouble> {
        // SAFETY: the memory lasts until the collective ends, which is after its last transfer. A
        // schedule writes no span that a transfer is using, as its simulation checks.
        let local = unsafe {
            match step {
                Step::Send { to, data } => {
                    let tag = tag::of_data(self.signature, to.is_last);
                    let dest = (to.rank, self.members.dest(to.rank as usize, self.lane, tag));
                    return Ok(self.transfers.send(
                        port,
                        dest,
                        self.memory.locate(data),
                        data.len,
                    )?);
                }
                Step::Receive { from, into } => {
                    let expected = self.expect(from, into);
                    return Ok(self.transfers.receive(port, expected, self.memory.locate(into))?);
                }
                Step::ReceiveReduce { from, side, held, into } => {
                    let (Location::Host(held), Location::Host(out)) =
                        (self.memory.locate(held), self.memory.locate(into))
                    else {
                        unreachable!("only plain memory is reduced as data arrives")
                    };
                    let operator = (self.memory.operator(), self.schedule.plan.element);
                    let reducer = Reducer::new(operator, side, (held, out), into.len);
                    return Ok(self.transfers.receive_through(
                        port,
                        self.expect(from, into),
                        reducer,
                    )?);
                }
                Step::Copy { from, to } => self.memory.copy(from, to),
                Step::Reduce { left, right, into } => self.memory.reduce(left, right, into),
                Step::Wait { .. } | Step::Agreed => Ok(()),
            }
        };
        // A convertor's failure loses its message's tag, so that it has to revoke the group. The same
        // failure here does so too, or the outcome would depend on the length of the data.
        local.map_err(|message| Trouble::Own(self.local_error((Cause::Buffer, message)).revoking()))
    }
}

impl Task for Executor {
    fn advance(&mut self, port: &mut Port<'_>) -> Poll<()> {
        let poll = match self.state {
            State::BeforePass | State::Working => {
                self.work(port).unwrap_or_else(|trouble| self.fail(port, trouble))
            }
            _ => self.unwind(port),
        };
        if poll.is_ready() {
            self.memory.release(&self.members.resources.scratch);
        }
        poll
    }
}
