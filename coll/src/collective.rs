//! A collective as a value: its buffers and arguments, before any group runs it.

use std::fmt;
use std::marker::PhantomData;

use crate::buffer::Region;
use crate::executor::Executor;
use crate::form::{Form, Operands};
use crate::op::{Erased, NoOperator, Operator};
use crate::schedule::Kind;
use crate::{Input, Output, Result};

/// One rank's arguments for a collective on elements of type `T`. Functions such as
/// [`all_reduce`](crate::all_reduce) make one, and a group [runs](crate::Group::run) or
/// [starts](crate::Group::start) it.
#[must_use = "it does nothing until a group runs or starts it"]
pub struct Collective<T, I, O, R = NoOperator> {
    /// What this rank contributes.
    pub input: I,
    /// Where its result goes.
    pub output: O,
    pub(crate) operator: Option<R>,
    pub(crate) form: Form,
    element: PhantomData<fn(T) -> T>,
}

impl<T, I, O, R> fmt::Debug for Collective<T, I, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Collective").field(&self.form.kind).finish_non_exhaustive()
    }
}

impl<T, I, O, R> Collective<T, I, O, R> {
    #[inline(always)]
    pub(crate) fn new(kind: Kind, input: I, output: O, operator: Option<R>) -> Self {
        Self { input, output, operator, form: Form::new(kind), element: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn with(mut self, change: impl FnOnce(&mut Form)) -> Self {
        change(&mut self.form);
        self
    }

    /// Makes it fail, for a rank that has no valid arguments but must not leave the others waiting.
    /// The buffers are not used. Every rank whose result depends on this one gets
    /// [`Cause::Abstained`](crate::Cause::Abstained) with `code` modulo 32, and the next collective
    /// works.
    #[inline]
    pub fn abstain(self, code: u8) -> Self {
        self.with(|form| form.abstention = Some(code % 32))
    }
}

impl<T, I: Input<T>, O: Output<T>, R: Operator<T>> Collective<T, I, O, R> {
    /// Sets `executor` up for this collective. Bad arguments make it fail on all ranks.
    ///
    /// # Errors
    ///
    /// As for [`Executor::begin`].
    ///
    /// # Safety
    ///
    /// `self` stays in place, and as if borrowed, for as long as the executor advances.
    #[inline(always)]
    pub(crate) unsafe fn load(&mut self, executor: &mut Executor) -> Result<()> {
        let (operands, operator) = self.operator();
        // SAFETY: as the caller promises.
        unsafe {
            if let Some(input) = self.input.plain_input(executor.classifier())
                && let Some(output) = self.output.plain_output(executor.classifier())
                && let Some(key) = self.form.key(operands, input, output)
                && executor.repeat(key, [input.address, output.address], operator)
            {
                return Ok(());
            }
            self.load_anew(executor)
        }
    }

    /// # Safety
    ///
    /// As for [`load`](Self::load).
    #[inline(never)]
    unsafe fn load_anew(&mut self, executor: &mut Executor) -> Result<()> {
        let (classifier, (operands, operator)) = (executor.classifier(), self.operator());
        let plain = |plain| Ok(Region::Plain(plain));
        let input = self.input.plain_input(classifier);
        let input = input.map_or_else(|| self.input.other_input(classifier), plain);
        let output = self.output.plain_output(classifier);
        let output = output.map_or_else(|| self.output.other_output(classifier), plain);
        let regions = input.and_then(|input| Ok([input, output?]));
        // SAFETY: as the caller promises.
        unsafe { executor.begin((&self.form, operands), regions, operator) }
    }

    #[inline(always)]
    fn operator(&self) -> (Operands, Option<Erased>) {
        let unit = size_of::<T>();
        let Some(operator) = &self.operator else {
            return (Operands { unit, element: 1, commutes: true, runs_on_arrival: false }, None);
        };
        let (element, commutes) = (operator.element_len().max(1), operator.commutes());
        let runs_on_arrival = operator.runs_on_arrival();
        (Operands { unit, element, commutes, runs_on_arrival }, Some(Erased::new::<T, R>(operator)))
    }
}
