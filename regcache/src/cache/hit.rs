//! The path of a hit: a shortcut, or else the index, and a question to the kernel if need be.

use super::{Shared, Source};
use crate::key::{Key, Kind};
use crate::lock::lock;
use crate::slot::Ref;
use crate::{Error, Guard, Reason, Registrar, Request};

impl<R: Registrar> Shared<R> {
    #[inline(always)]
    pub(super) fn get(
        &self,
        request: Request,
        argument: &R::Argument,
    ) -> Result<Guard<R>, Error<R::Error>> {
        if let Some(need) = request.key()
            && self.process.is_current()
            && let Some(entry) = match self.without_asking(need) {
                Some(trusted) => self.shortcuts.take(&trusted),
                None => self.take_watched(&need),
            }
        {
            return Ok(Guard(entry));
        }
        self.get_slowly(request, argument)
    }

    /// Follows a shortcut once the kernel has vouched for it.
    ///
    /// The processor cannot run ahead across a system call, but a prefetch goes on during one. This
    /// is inlined because a return just after the call is mispredicted.
    #[inline(always)]
    fn take_watched(&self, need: &Key) -> Option<Ref<R>> {
        let (monitor, lead) = (self.monitor()?, self.shortcuts.lead(need)?);
        lead.prefetch();
        monitor.synchronize().ok()?;
        self.catch_up(monitor.log());
        lead.take(need)
    }

    /// Serves a request that no shortcut did.
    #[inline(never)]
    fn get_slowly(
        &self,
        request: Request,
        argument: &R::Argument,
    ) -> Result<Guard<R>, Error<R::Error>> {
        let Request { address, len, allocation, .. } = request;
        let Some(need) = request.key() else { return Err(Error::InvalidRange { address, len }) };
        if !self.process.is_current() {
            return self.register_uncached(need, Reason::Forked, argument);
        }
        let monitor = self.monitor_for(&need);
        if let Some(trusted) = self.without_asking(need) {
            // A shortcut to a watched registration shows that no owned one is worth searching for.
            let watched = monitor.is_some()
                && self.shortcuts.promises(&need)
                && !self.shortcuts.promises(&trusted);
            if !watched && let Some(guard) = self.search(&trusted) {
                return Ok(guard);
            }
        }

        let cacheable = match (self.source, monitor) {
            (_, Some(monitor)) => monitor.synchronize(),
            (Source::None(reason @ Reason::Configured), _) => Err(reason),
            (Source::None(reason), _) if need.kind == Kind::Plain => Err(reason),
            _ => Ok(()),
        };
        if let Err(reason) = cacheable {
            let _turn = self.take_turn();
            return self.register_uncached(need, reason, argument);
        }
        if let Some(monitor) = monitor {
            self.catch_up(monitor.log());
            if let Some(guard) =
                self.shortcuts.take(&need).map(Guard).or_else(|| self.search(&need))
            {
                return Ok(guard);
            }
        }
        self.miss(need, allocation, argument)
    }

    /// Narrows `need` to the registrations that can be trusted without asking the kernel, unless
    /// there can be none.
    #[inline(always)]
    fn without_asking(&self, need: Key) -> Option<Key> {
        if self.monitor_for(&need).is_none() {
            return Some(need);
        }
        self.owned.load().covers(need.span).then_some(Key { kind: Kind::Owned, ..need })
    }

    pub(super) fn search(&self, need: &Key) -> Option<Guard<R>> {
        lock(&self.state).index.find(need, &self.shortcuts).map(Guard)
    }
}
