//! Checking a collective's arguments, and turning them into a plan.

use pml::Rank;

use crate::buffer::{Plain, Region};
use crate::schedule::{Kind, Plan, Split};
use crate::{Blocks, Cause, Neighbours};

/// What is wrong with the arguments.
pub(crate) type Problem = (Cause, String);

/// A collective's arguments other than its buffers and its operator.
#[derive(Debug)]
pub(crate) struct Form {
    pub(crate) kind: Kind,
    pub(crate) root: Rank,
    pub(crate) abstention: Option<u8>,
    /// Whether it stays within one side of an intergroup.
    pub(crate) is_local: bool,
    /// Apart, so that the forms without any are quick to make and to compare.
    pub(crate) lists: Option<Box<Lists>>,
}

#[derive(Debug, Default)]
pub(crate) struct Lists {
    pub(crate) sent: Option<Blocks>,
    pub(crate) received: Option<Blocks>,
    pub(crate) neighbours: Option<Neighbours>,
}

static NO_LISTS: Lists = Lists { sent: None, received: None, neighbours: None };

/// All that the plan of a collective with no lists depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key(usize, usize, usize, usize, usize);

/// What a plan needs to know of the element type and the operator.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Operands {
    /// The bytes in an element, as [`Blocks`] count them.
    pub(crate) unit: usize,
    /// The bytes in an operand.
    pub(crate) element: usize,
    pub(crate) commutes: bool,
    pub(crate) runs_on_arrival: bool,
}

#[cold]
fn mismatch(message: impl ToString) -> Problem {
    (Cause::Mismatch, message.to_string())
}

#[inline]
fn fits(len: usize, room: usize) -> Result<(), Problem> {
    #[cold]
    fn misfit(len: usize, room: usize) -> Problem {
        let cause = if len > room { Cause::Truncated } else { Cause::Mismatch };
        (cause, format!("the output has {room} bytes where the input needs {len}"))
    }
    if len == room { Ok(()) } else { Err(misfit(len, room)) }
}

/// Divides the `len` bytes of a buffer into `count` blocks: those that are given, or equal ones.
#[inline]
fn split(
    name: &str,
    blocks: Option<&Blocks>,
    len: usize,
    count: usize,
    unit: usize,
) -> Result<Split, Problem> {
    let Some(blocks) = blocks else {
        let each = len.checked_div(count).unwrap_or(0);
        return match each * count == len && each.is_multiple_of(unit) {
            true => Ok(Split::Equal(each)),
            false => Err(mismatch(format_args!(
                "the {len} bytes of the {name} do not divide into {count} equal blocks"
            ))),
        };
    };
    let given = blocks.ranges.len();
    if given != count {
        return Err(mismatch(format_args!("the {name} has {given} blocks for {count} ranks")));
    }
    if blocks.end.checked_mul(unit).is_none_or(|end| end > len) {
        return Err(mismatch(format_args!("a block ends beyond the {len} bytes of the {name}")));
    }
    Ok(Split::Varying(blocks.ranges.clone(), unit))
}

impl Form {
    #[inline(always)]
    pub(crate) const fn new(kind: Kind) -> Self {
        Self { kind, root: Rank(0), abstention: None, is_local: false, lists: None }
    }

    pub(crate) fn lists_mut(&mut self) -> &mut Lists {
        self.lists.get_or_insert_default()
    }

    fn lists(&self) -> &Lists {
        self.lists.as_deref().unwrap_or(&NO_LISTS)
    }

    /// The key for these buffers, if there is no more to the plan than that.
    #[inline(always)]
    pub(crate) fn key(&self, operands: Operands, input: Plain, output: Plain) -> Option<Key> {
        let flags = usize::from(input.is_in_place)
            | usize::from(output.is_in_place) << 1
            | usize::from(operands.commutes) << 2
            | usize::from(operands.runs_on_arrival) << 3;
        let form = flags | (self.kind as usize) << 4 | (self.root.0 as usize) << 8;
        let key = Key(form, input.len, output.len, operands.element, operands.unit);
        (self.abstention.is_none() && !self.is_local && self.lists.is_none()).then_some(key)
    }

    /// The plan with no data, which is all that a rank needs to find its partners.
    #[inline]
    pub(crate) fn outline(
        &self,
        operands: Operands,
        (size, remote): (usize, usize),
    ) -> Result<Plan, Problem> {
        let remote = if self.is_local { 0 } else { remote };
        if remote > 0 && matches!(self.kind, Kind::Scan | Kind::ExclusiveScan | Kind::Neighbours) {
            return Err(mismatch("an intergroup has no scan and no neighbour exchange"));
        }
        let size = size + remote;
        let neighbours = &self.lists().neighbours;
        let highest = neighbours.as_ref().and_then(Neighbours::highest).unwrap_or(self.root);
        if highest.0 as usize >= size {
            return Err((
                Cause::InvalidRank,
                format!("there is no {highest} in a group of {size}"),
            ));
        }
        Ok(Plan {
            is_varying: self.lists.is_some(),
            commutes: operands.commutes,
            reduces_on_arrival: operands.runs_on_arrival,
            root: self.root.0 as usize,
            remote,
            element: operands.element,
            neighbours: neighbours.clone(),
            ..Plan::empty(self.kind)
        })
    }

    /// Fills the lengths in. After a success, every span of the plan lies within its region.
    #[inline]
    pub(crate) fn measure(
        &self,
        plan: &mut Plan,
        (me, size): (usize, usize),
        unit: usize,
        [input, output]: &[Region; 2],
    ) -> Result<(), Problem> {
        if let Some(code) = self.abstention {
            return Err((Cause::Abstained(code), "this rank abstained".into()));
        }
        plan.is_plain = input.plain().and(output.plain()).is_some();
        match plan.remote {
            0 => self.measure_within(plan, (me, size), unit, [input, output])?,
            _ => self.measure_across(plan, (me, size), unit, [input, output])?,
        }
        match plan.element == 1 || plan.len.is_multiple_of(plan.element) {
            true => Ok(()),
            false => Err(mismatch("the data is not a whole number of the operator's elements")),
        }
    }

    #[inline]
    fn measure_within(
        &self,
        plan: &mut Plan,
        (me, size): (usize, usize),
        unit: usize,
        [input, output]: [&Region; 2],
    ) -> Result<(), Problem> {
        let is_root = me == plan.root;
        let (missing, present) =
            if self.kind == Kind::Scatter { (output, input) } else { (input, output) };
        plan.in_place = missing.is_in_place();
        let may_be_in_place = match self.kind {
            Kind::Gather | Kind::Scatter => is_root,
            kind => kind != Kind::Neighbours,
        };
        if present.is_in_place() || plan.in_place && !may_be_in_place {
            return Err(mismatch("that buffer cannot be in place on this rank"));
        }
        plan.len = if plan.in_place { present.len() } else { missing.len() };
        match self.kind {
            Kind::Barrier | Kind::Broadcast => {}
            Kind::Reduce | Kind::Gather | Kind::Scatter if !is_root => {}
            Kind::Reduce | Kind::AllReduce | Kind::Scan | Kind::ExclusiveScan => {
                fits(plan.len, output.len())?;
            }
            _ => self.measure_blocks(plan, (me, size), unit, (input.len(), output.len()))?,
        }
        Ok(())
    }

    /// Blocks are for the ranks of the other side, except that a reduce-scatter divides the other
    /// side's result among this one's.
    fn measure_across(
        &self,
        plan: &mut Plan,
        (me, size): (usize, usize),
        unit: usize,
        [input, output]: [&Region; 2],
    ) -> Result<(), Problem> {
        let len = |region: &Region| match region.is_in_place() {
            true => Err((Cause::Buffer, "nothing can be in place in an intergroup".into())),
            false => Ok(region.len()),
        };
        let (remote, is_root) = (plan.remote, me == plan.root);
        match self.kind {
            Kind::Barrier => {}
            kind if kind.is_rooted() && plan.root < size && !is_root => {}
            Kind::Broadcast => plan.len = len(output)?,
            Kind::Reduce => plan.len = len(if is_root { output } else { input })?,
            Kind::Gather if is_root => plan.received = self.received(len(output)?, remote, unit)?,
            Kind::Gather => plan.len = len(input)?,
            Kind::Scatter if is_root => plan.sent = self.sent(len(input)?, remote, unit)?,
            Kind::Scatter => plan.len = len(output)?,
            Kind::AllGather => {
                (plan.len, plan.received) =
                    (len(input)?, self.received(len(output)?, remote, unit)?);
            }
            Kind::AllToAll => {
                plan.sent = self.sent(len(input)?, remote, unit)?;
                plan.received = self.received(len(output)?, remote, unit)?;
            }
            Kind::ReduceScatter => {
                plan.len = len(input)?;
                plan.sent = self.scattered(plan, size, unit)?;
                fits(plan.sent.block(me).len(), len(output)?)?;
            }
            _ => {
                plan.len = len(input)?;
                fits(plan.len, len(output)?)?;
            }
        }
        Ok(())
    }

    /// The `count` blocks of an input of `len` bytes.
    fn sent(&self, len: usize, count: usize, unit: usize) -> Result<Split, Problem> {
        split("input", self.lists().sent.as_ref(), len, count, unit)
    }

    /// The same for an output.
    fn received(&self, len: usize, count: usize, unit: usize) -> Result<Split, Problem> {
        match &self.lists().received {
            Some(blocks) if blocks.overlaps => Err(mismatch("blocks of the output overlap")),
            blocks => split("output", blocks.as_ref(), len, count, unit),
        }
    }

    /// The blocks of a reduce-scatter's vector.
    fn scattered(&self, plan: &Plan, size: usize, unit: usize) -> Result<Split, Problem> {
        let blocks = self.sent(plan.len, size, unit)?;
        let is_whole = |rank| blocks.block(rank).len().is_multiple_of(plan.element);
        if self.lists().sent.as_ref().is_some_and(|it| !it.is_dense || !(0..size).all(is_whole)) {
            return Err(mismatch("the blocks have gaps, or are not whole operands"));
        }
        Ok(blocks)
    }

    fn measure_blocks(
        &self,
        plan: &mut Plan,
        (me, size): (usize, usize),
        unit: usize,
        (input, output): (usize, usize),
    ) -> Result<(), Problem> {
        let sent = |len, count| self.sent(len, count, unit);
        let received = |count| self.received(output, count, unit);
        // This rank's own block, in the input and in the output.
        let (from, to) = match (self.kind, &self.lists().neighbours) {
            (_, Some(neighbours)) => {
                plan.sent = sent(input, neighbours.destinations().len())?;
                plan.received = received(neighbours.sources().len())?;
                return Ok(());
            }
            (Kind::Scatter, _) => {
                plan.sent = sent(input, size)?;
                (Some(plan.sent.block(me).len()), Some(output).filter(|_| !plan.in_place))
            }
            (Kind::ReduceScatter, _) => {
                plan.sent = self.scattered(plan, size, unit)?;
                (Some(plan.sent.block(me).len()), Some(output).filter(|_| !plan.in_place))
            }
            (Kind::AllToAll, _) => {
                plan.received = received(size)?;
                plan.sent = if plan.in_place { plan.received.clone() } else { sent(input, size)? };
                (Some(plan.sent.block(me).len()), Some(plan.received.block(me).len()))
            }
            _ => {
                plan.received = received(size)?;
                (Some(input).filter(|_| !plan.in_place), Some(plan.received.block(me).len()))
            }
        };
        plan.len = from.or(to).unwrap_or(0);
        fits(plan.len, to.unwrap_or(plan.len))
    }
}
