//! The handles of datatypes that are made while the program runs, and how long they stay valid.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{Datatype, Definition, Predefined, State};
use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::object::{Object, Vacant, pooled};

/// A datatype whose handle is not a constant.
#[derive(Clone)]
pub(crate) struct Derived(Arc<Inner>);

struct Inner {
    state: State,
    /// For one of Fortran's parameterized datatypes, the named one that has its operations.
    equivalent: Option<&'static Predefined>,
    /// Counts the program until it frees the handle, and every [`Retained`].
    users: AtomicUsize,
    is_freed: AtomicBool,
}

pooled!(Derived);

impl Derived {
    fn new(state: State, equivalent: Option<&'static Predefined>) -> Self {
        Self(Arc::new(Inner { state, equivalent, users: 1.into(), is_freed: false.into() }))
    }

    /// Gives `definition` a new handle, which the program has to free.
    pub(crate) fn create(definition: Arc<Definition>, is_committed: bool) -> Result<MPI_Datatype> {
        let derived = Self::new(State::new(definition, is_committed, ""), None);
        Ok(MPI_Datatype(Object::new(derived)?.handle()))
    }

    /// Gives `definition` the handle of an unnamed predefined datatype, which is never freed.
    pub(super) fn create_permanent(
        definition: Arc<Definition>,
        equivalent: &'static Predefined,
    ) -> Result<MPI_Datatype> {
        let derived = Self::new(State::new(Arc::clone(&definition), true, ""), Some(equivalent));
        let handle = MPI_Datatype(Object::new(derived)?.handle());
        Ok(*definition.permanent.get_or_init(|| handle))
    }

    /// A handle for each definition: its own if it is predefined, or else a new one. If there is an
    /// error, no handle has been made.
    pub(crate) fn handles(
        definitions: &[Arc<Definition>],
    ) -> Result<impl Iterator<Item = MPI_Datatype>> {
        let derived = definitions.iter().filter(|it| it.permanent.get().is_none());
        let mut slots = derived.map(|_| Vacant::new()).collect::<Result<Vec<_>>>()?;
        Ok(definitions.iter().map(move |definition| {
            definition.permanent.get().copied().unwrap_or_else(|| {
                let derived = Self::new(State::new(Arc::clone(definition), true, ""), None);
                MPI_Datatype(slots.pop().expect("each has a slot").fill(derived).handle())
            })
        }))
    }

    pub(super) fn state(&self) -> &State {
        &self.0.state
    }

    pub(super) fn equivalent(&self) -> Option<&'static Predefined> {
        self.0.equivalent
    }

    /// Ends one use of `handle`, and makes it invalid if that was the last.
    fn release(&self, handle: MPI_Datatype) {
        if self.0.users.fetch_sub(1, AcqRel) == 1 {
            Object::<Self>::free(handle.0);
        }
    }
}

impl Datatype {
    /// Deletes the attributes and gives up the program's `handle`, unless a callback fails.
    pub(crate) fn free(handle: MPI_Datatype) -> Result<()> {
        let datatype = Self::find(handle)?;
        datatype.freeable()?;
        datatype.attributes().clear(handle)?;
        datatype.free_handle(handle)
    }

    /// Gives up `handle`, by which this was found, without calling anything of the program's.
    pub(crate) fn free_handle(&self, handle: MPI_Datatype) -> Result<()> {
        let derived = self.freeable()?;
        let was_freed = derived.0.is_freed.swap(true, Relaxed);
        ensure!(!was_freed, MPI_ERR_TYPE, "{self} has been freed already");
        derived.release(handle);
        Ok(())
    }

    fn freeable(&self) -> Result<&Derived> {
        match self {
            Self::Derived(derived) if derived.equivalent().is_none() => Ok(derived),
            _ => Err(error!(MPI_ERR_TYPE, "{self} is predefined, and cannot be freed")),
        }
    }

    /// Keeps `handle`, by which this was found, valid even if the program frees it.
    pub(crate) fn retain(self, handle: MPI_Datatype) -> Retained {
        if let Self::Derived(derived) = &self {
            derived.0.users.fetch_add(1, Relaxed);
        }
        Retained { datatype: self, handle }
    }
}

/// A datatype whose handle stays valid for as long as this exists. Dropping it may free a slot, so
/// only a library that locks may have a thread of its own do that.
pub(crate) struct Retained {
    datatype: Datatype,
    handle: MPI_Datatype,
}

impl Retained {
    pub(crate) fn handle(&self) -> MPI_Datatype {
        self.handle
    }
}

impl Deref for Retained {
    type Target = Datatype;

    fn deref(&self) -> &Datatype {
        &self.datatype
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        if let Datatype::Derived(derived) = &self.datatype {
            derived.release(self.handle);
        }
    }
}
