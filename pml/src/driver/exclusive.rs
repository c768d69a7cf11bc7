//! One thread at a time, and no lock.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use btl::Memory;

use super::{Driver, Keeper};
use crate::engine::{Deferred, Dropped, Engine, Owner};
use crate::{Deadline, Error, Result};

/// The parameter of a plain [`Worker`](crate::Worker), which belongs to one thread at a time.
pub struct Exclusive {
    engine: RefCell<Box<Engine>>,
    descriptor: OnceCell<OwnedFd>,
    memory: Option<Arc<dyn Memory>>,
    deferred: Arc<Deferred>,
}

impl Exclusive {
    pub(crate) fn new(engine: Box<Engine>) -> Self {
        let (memory, deferred) = (engine.memory(), engine.deferred());
        Self { engine: RefCell::new(engine), descriptor: OnceCell::new(), memory, deferred }
    }

    pub(crate) fn into_engine(self) -> Box<Engine> {
        self.engine.into_inner()
    }

    pub(crate) fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        if let Some(descriptor) = self.descriptor.get() {
            return Ok(descriptor.as_fd());
        }
        let descriptor = self.try_with(|engine| engine.merge_descriptors())??;
        Ok(self.descriptor.get_or_init(|| descriptor).as_fd())
    }
}

impl Driver for Exclusive {
    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let mut engine = self.engine.try_borrow_mut().ok()?;
        let result = engine.enter(work);
        if let Some(owners) = engine.take_released() {
            drop(engine);
            Owner::release(owners);
        }
        Some(result)
    }

    #[inline(always)]
    fn briefly<R>(&self, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        work(&mut *self.engine.try_borrow_mut().ok()?)
    }

    #[inline(always)]
    fn block<R>(&self, until: Deadline, check: impl FnMut(&mut Engine) -> Option<R>) -> Result<R> {
        match self.with(
            #[inline(always)]
            |engine| engine.block(until, check),
        ) {
            Some(Some(answer)) => Ok(answer),
            Some(None) => Err(Error::TimedOut),
            None => Err(Error::Reentered),
        }
    }

    fn defer(&self, dropped: Dropped) {
        self.deferred.push(dropped);
    }

    fn identity(&self) -> *const () {
        std::ptr::from_ref(self).cast()
    }
}

impl Keeper for Exclusive {
    fn device_memory(&self) -> Option<&Arc<dyn Memory>> {
        self.memory.as_ref()
    }
}

impl fmt::Debug for Exclusive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exclusive")
    }
}
