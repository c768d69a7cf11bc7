//! The sends and receives that one collective has in flight.

use std::marker;

use pml::{Convert, Dest, Operation, Pattern, Port, Sink, Source, Status, Tag, Unpack};

use super::convertors::Window;
use crate::Error;
use crate::pinned::Pinned;

/// The message that a receive is for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Expected {
    pub(super) from: u32,
    pub(super) tag: Tag,
    pub(super) len: usize,
}

impl Expected {
    #[inline(always)]
    fn check(self, Status { tag, len, .. }: Status) -> Outcome {
        if tag == self.tag && len == self.len { Ok(()) } else { Err(self.got(tag, len)) }
    }

    #[cold]
    fn got(self, tag: Tag, len: usize) -> Box<Trouble> {
        Box::new(Trouble::Message(self, tag, len))
    }
}

/// No message is this long.
const NO_LENGTH: usize = usize::MAX;

#[derive(Clone, Copy)]
struct Send {
    operation: Operation,
    to: u32,
    /// The number of sends that started before it.
    number: usize,
}

/// Why a collective cannot go on. It is boxed wherever it is returned, so that success is a
/// register.
pub(super) enum Trouble {
    /// Another message came than the one that was expected. This is its tag and its full length.
    Message(Expected, Tag, usize),
    /// A transfer with this member failed.
    Transfer(u32, pml::Error),
    Local(Error),
}

pub(super) type Outcome<T = ()> = Result<T, Box<Trouble>>;

#[cold]
fn failed(peer: u32, error: pml::Error) -> Box<Trouble> {
    Box::new(Trouble::Transfer(peer, error))
}

/// Every operation stays here until it has ended, and is then forgotten. All the ports that one
/// value is given are one worker's.
#[derive(Default)]
pub(super) struct Transfers {
    sends: Vec<Send>,
    receives: Vec<(Operation, Expected)>,
    /// Those of the operations that have one.
    convertors: Vec<(Operation, Pinned<dyn marker::Send>)>,
    started_sends: usize,
}

impl Transfers {
    /// # Safety
    ///
    /// As for [`Port::send`], until the send has ended here.
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        port: &mut Port<'_>,
        (to, dest): (u32, Dest),
        data: &impl Source,
    ) -> Outcome<Option<Operation>> {
        // SAFETY: as the caller promises.
        let started = unsafe { port.send(dest, data) }.map_err(|error| failed(to, error))?;
        if let Some(operation) = started {
            self.sends.push(Send { operation, to, number: self.started_sends });
        }
        self.started_sends += 1;
        Ok(started)
    }

    /// # Safety
    ///
    /// As for [`Port::receive`], until the receive has ended here.
    #[inline(always)]
    pub(super) unsafe fn receive(
        &mut self,
        port: &mut Port<'_>,
        (expected, from): (Expected, Pattern),
        into: &mut impl Sink,
    ) -> Outcome<Operation> {
        // SAFETY: as the caller promises.
        let started = unsafe { port.receive(from, into) };
        let operation = started.map_err(|error| failed(expected.from, error))?;
        self.receives.push((operation, expected));
        Ok(operation)
    }

    /// # Safety
    ///
    /// The bytes of `window` stay valid for the send until it has ended here.
    pub(super) unsafe fn send_window(
        &mut self,
        port: &mut Port<'_>,
        to: (u32, Dest),
        window: Window,
    ) -> Outcome {
        // SAFETY: as the caller promises, and the convertor is kept with its operation.
        unsafe {
            if let Some(raw) = window.as_raw() {
                return self.send(port, to, &raw).map(drop);
            }
            let convertor = Pinned::new(Box::new(Convert(window)));
            let started = self.send(port, to, convertor.get())?;
            self.convertors.extend(started.map(|operation| (operation, convertor.erase())));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The bytes of `window` stay valid for the receive until it has ended here.
    pub(super) unsafe fn receive_window(
        &mut self,
        port: &mut Port<'_>,
        from: (Expected, Pattern),
        window: Window,
    ) -> Outcome {
        // SAFETY: as the caller promises.
        unsafe {
            match window.as_raw() {
                Some(mut raw) => self.receive(port, from, &mut raw).map(drop),
                None => self.receive_through(port, from, window),
            }
        }
    }

    /// # Safety
    ///
    /// The memory that `convertor` writes stays valid for it until the receive has ended here.
    pub(super) unsafe fn receive_through(
        &mut self,
        port: &mut Port<'_>,
        from: (Expected, Pattern),
        convertor: impl Unpack + 'static,
    ) -> Outcome {
        let mut convertor = Pinned::new(Box::new(Convert(convertor)));
        // SAFETY: as the caller promises, and the convertor is kept with its operation.
        let operation = unsafe { self.receive(port, from, convertor.get_mut()) }?;
        self.convertors.push((operation, convertor.erase()));
        Ok(())
    }

    pub(super) fn send_empty(&mut self, port: &mut Port<'_>, to: (u32, Dest)) -> Outcome {
        // SAFETY: the message has no bytes.
        unsafe { self.send(port, to, &[0_u8; 0]) }.map(drop)
    }

    /// Starts a receive that drops its message, and ends as one that was not expected.
    pub(super) fn discard(&mut self, port: &mut Port<'_>, from: u32, pattern: Pattern) -> Outcome {
        let expected = Expected { from, tag: Tag(0), len: NO_LENGTH };
        // SAFETY: the buffer has no bytes.
        unsafe { self.receive(port, (expected, pattern), &mut [0_u8; 0]) }.map(drop)
    }

    /// Ends the transfers that are over, up to the first trouble. Says whether no receive is left,
    /// and no send but some of the newest `sends_left`.
    #[inline(always)]
    pub(super) fn reap(&mut self, port: &mut Port<'_>, sends_left: usize) -> Outcome<bool> {
        // The most common cases come first: nothing at all, and one receive of plain bytes.
        if self.sends.is_empty() {
            let (operation, expected) = match *self.receives {
                [] => return Ok(true),
                [only] if self.convertors.is_empty() => only,
                _ => return self.reap_all(port, sends_left),
            };
            if !port.try_wait(operation) {
                return Ok(false);
            }
            if let Some(status) = port.try_finish(operation) {
                self.receives.clear();
                return expected.check(status).map(|()| true);
            }
        }
        self.reap_all(port, sends_left)
    }

    #[inline(never)]
    fn reap_all(&mut self, port: &mut Port<'_>, sends_left: usize) -> Outcome<bool> {
        let mut at = 0;
        while let Some(&(operation, expected)) = self.receives.get(at) {
            if !port.is_over(operation) {
                at += 1;
                continue;
            }
            self.receives.swap_remove(at);
            match self.finish(port, operation) {
                Ok(status) | Err(pml::Error::Truncated { status, .. }) => expected.check(status)?,
                Err(error) => return Err(failed(expected.from, error)),
            }
        }
        let (mut at, mut are_over) = (0, self.receives.is_empty());
        while let Some(&Send { operation, to, number }) = self.sends.get(at) {
            if !port.is_over(operation) {
                are_over &= self.started_sends - number <= sends_left;
                at += 1;
                continue;
            }
            self.sends.swap_remove(at);
            self.finish(port, operation).map_err(|error| failed(to, error))?;
        }
        Ok(are_over)
    }

    #[inline(always)]
    fn finish(&mut self, port: &mut Port<'_>, operation: Operation) -> pml::Result<Status> {
        if let Some(at) = self.convertors.iter().position(|it| it.0 == operation) {
            self.convertors.swap_remove(at);
        }
        port.try_finish(operation).map_or_else(|| port.finish(operation), Ok)
    }

    /// Makes each receive in flight end as one that was not expected, and says what they expected.
    pub(super) fn stop_expecting(&mut self) -> Vec<Expected> {
        let expected = self.receives.iter().map(|&(_, expected)| expected).collect();
        self.receives.iter_mut().for_each(|(_, expected)| expected.len = NO_LENGTH);
        expected
    }

    /// Takes back every transfer that nothing has matched.
    pub(super) fn cancel(&self, port: &mut Port<'_>) {
        let sends = self.sends.iter().map(|it| it.operation);
        self.receives.iter().map(|it| it.0).chain(sends).for_each(|it| port.cancel(it));
    }
}
