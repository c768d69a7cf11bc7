//! Non-blocking and persistent collectives.

use std::cell::RefCell;

use coll::op::Operator;
use coll::{Collective, Failed, Group, Input, Output, Persistent, Request};
use pml::Holder;

use crate::abi::*;
use crate::activity::Activity;
use crate::error::{Result, error};

/// A collective that owns its arguments, so that it can outlast its call.
pub(crate) trait Detached: Sized + 'static {
    fn start<H: Holder>(
        group: &mut Group<H>,
        collective: Persistent<Self>,
    ) -> Result<Request<H, Self>, Failed<Self>>;
}

impl<I, O, R> Detached for Collective<u8, I, O, R>
where
    I: Input<u8> + Send + 'static,
    O: Output<u8> + Send + 'static,
    R: Operator<u8> + Send + 'static,
{
    fn start<H: Holder>(
        group: &mut Group<H>,
        collective: Persistent<Self>,
    ) -> Result<Request<H, Self>, Failed<Self>> {
        group.start(collective)
    }
}

enum State<H: Holder, C> {
    Inactive(Persistent<C>),
    Active(Request<H, C>),
    Over(Persistent<C>, Option<coll::Error>),
}

struct CollectiveRequest<H: Holder, C> {
    /// `None` only while it changes.
    state: RefCell<Option<State<H, C>>>,
    /// A persistent collective has a group of its own, since ranks may start such collectives in
    /// different orders.
    group: Option<RefCell<Group<H>>>,
}

pub(crate) fn start<H: Holder + 'static, C: Detached>(
    group: &mut Group<H>,
    collective: Persistent<C>,
) -> Result<Box<dyn Activity>> {
    let request = C::start(group, collective).map_err(coll::Error::from)?;
    Ok(Box::new(CollectiveRequest { state: Some(State::Active(request)).into(), group: None }))
}

/// It is a collective of `group`.
pub(crate) fn make_persistent<H: Holder + 'static, C: Detached>(
    group: &mut Group<H>,
    collective: Persistent<C>,
) -> Result<Box<dyn Activity>> {
    let group = Some(group.duplicate()?.into());
    Ok(Box::new(CollectiveRequest { state: Some(State::Inactive(collective)).into(), group }))
}

impl<H: Holder, C: Detached> CollectiveRequest<H, C> {
    fn change<T>(&self, change: impl FnOnce(State<H, C>) -> (State<H, C>, T)) -> T {
        let (state, result) = change(self.state.take().expect("one thread uses a request"));
        *self.state.borrow_mut() = Some(state);
        result
    }

    /// Takes the collective back from the worker, with its error.
    fn end(state: State<H, C>) -> (Persistent<C>, Option<coll::Error>) {
        match state {
            State::Inactive(collective) => (collective, None),
            State::Over(collective, error) => (collective, error),
            State::Active(request) => match request.wait() {
                Ok(collective) => (collective, None),
                Err(failed) => (failed.collective, Some(failed.error)),
            },
        }
    }
}

impl<H: Holder, C: Detached> Activity for CollectiveRequest<H, C> {
    fn is_over(&self) -> Option<bool> {
        match self.state.borrow().as_ref()? {
            State::Inactive(_) => None,
            State::Active(request) => Some(request.is_over()),
            State::Over(..) => Some(true),
        }
    }

    fn outcome(&self) -> Result<()> {
        self.change(|state| {
            let (collective, error) = Self::end(state);
            (State::Over(collective, error.clone()), error.map_or(Ok(()), |it| Err(it.into())))
        })
    }

    fn finish(&self) -> bool {
        self.change(|state| (State::Inactive(Self::end(state).0), self.group.is_some()))
    }

    fn start(&self) -> Result<()> {
        self.change(|state| match (state, &self.group) {
            (State::Inactive(it), Some(group)) => match C::start(&mut group.borrow_mut(), it) {
                Ok(request) => (State::Active(request), Ok(())),
                Err(failed) => (State::Inactive(failed.collective), Err(failed.error.into())),
            },
            (state, _) => {
                (state, Err(error!(MPI_ERR_REQUEST, "the request is active, or not persistent")))
            }
        })
    }
}
