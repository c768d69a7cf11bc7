//! A registrar that only records its calls.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use regcache::{Access, Cache, Config, Policy, Registrar, Request};

use crate::support::pages;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("full")]
    Full,
    #[error("forbidden")]
    Forbidden,
}

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Records {
    /// By serial number.
    pub(crate) live: BTreeMap<u64, Range<usize>>,
    pub(crate) made: u64,
    /// More bytes than this are `Full`.
    pub(crate) capacity: Option<usize>,
    /// A range that holds this address is `Forbidden`.
    pub(crate) forbidden: Option<usize>,
    /// Runs inside the next call of `register`.
    pub(crate) during_register: Option<Hook>,
    /// Runs inside the next call of `deregister`.
    pub(crate) during_deregister: Option<Hook>,
}

#[derive(Clone, Default)]
pub(crate) struct Mock(Arc<Mutex<Records>>);

impl Mock {
    pub(crate) fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap()
    }

    pub(crate) fn live(&self) -> Vec<u64> {
        self.records().live.keys().copied().collect()
    }
}

impl Registrar for Mock {
    /// A serial number, from 1.
    type Registration = u64;
    type Argument = ();
    type Error = Refusal;

    fn register(&self, range: Range<usize>, _: Access, _: &()) -> Result<u64, Refusal> {
        let hook = self.records().during_register.take();
        hook.into_iter().for_each(|hook| hook());

        let records = &mut *self.records();
        let bytes = || records.live.values().map(Range::len).sum::<usize>();
        if records.forbidden.is_some_and(|address| range.contains(&address)) {
            return Err(Refusal::Forbidden);
        } else if records.capacity.is_some_and(|capacity| bytes() + range.len() > capacity) {
            return Err(Refusal::Full);
        }
        records.made += 1;
        records.live.insert(records.made, range);
        Ok(records.made)
    }

    fn deregister(&self, serial: u64) {
        let hook = self.records().during_deregister.take();
        hook.into_iter().for_each(|hook| hook());
        self.records().live.remove(&serial).expect("released once");
    }

    fn is_exhausted(&self, refusal: &Refusal) -> bool {
        *refusal == Refusal::Full
    }
}

pub(crate) const EXPLICIT: Config = Config::new(Policy::Explicit);

pub(crate) fn mocked(config: Config) -> (Cache<Mock>, Mock) {
    let mock = Mock::default();
    (Cache::new(mock.clone(), config), mock)
}

/// Asks for the pages with these numbers, which need not exist.
pub(crate) fn at(numbers: Range<usize>) -> Request {
    Request::new(pages(numbers.start), pages(numbers.len()), Access::empty())
}
