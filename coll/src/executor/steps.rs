//! Taking one step of a schedule.

use std::ptr;

use pml::{Dest, Pattern, Port, Raw};

use super::Executor;
use super::convertors::Reducer;
use super::memory::combine;
use super::transfers::{Expected, Outcome, Trouble};
use crate::schedule::{Peer, Span, Step};
use crate::{Cause, tag};

impl Executor {
    #[inline(always)]
    fn dest(&self, to: Peer, is_synchronous: bool) -> (u32, Dest) {
        let tag = tag::of_data(self.signature, self.number, to.is_last);
        let dest = self.members.dest(to.rank as usize, self.lane, tag);
        (to.rank, if is_synchronous { dest.synchronous() } else { dest })
    }

    #[inline(always)]
    fn expect(&self, from: Peer, into: Span) -> (Expected, Pattern) {
        let tag = tag::of_data(self.signature, self.number, from.is_last);
        let pattern = self.members.pattern(from.rank as usize, self.lane);
        (Expected { from: from.rank, tag, len: into.len }, pattern)
    }

    /// Takes the next step if that needs no convertor and no bounce buffer.
    #[inline(always)]
    pub(super) fn try_plain_step(&mut self, port: &mut Port<'_>) -> Outcome<Option<()>> {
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
    pub(super) fn take_step(&mut self, port: &mut Port<'_>) -> Outcome {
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

    /// When a convertor fails, the worker does not report the message's tag. It is then unknown
    /// whether more messages follow, so the group is revoked. A failure outside a convertor revokes
    /// it too, so that the outcome does not depend on the length of the data.
    #[cold]
    fn memory_failed(&self, message: String) -> Box<Trouble> {
        Trouble::Local(self.local_error((Cause::Buffer, message)).revoking()).into()
    }
}
