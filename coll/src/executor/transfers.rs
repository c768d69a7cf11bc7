//! The sends and receives that one collective has in flight.

use std::ptr::with_exposed_provenance_mut;

use pml::{Convert, Dest, Operation, Pattern, Port, Raw, Status, Tag};

use super::convertors::Window;
use super::memory::Location;
use crate::pinned::Pinned;

/// A receive in flight, and the message that it expects.
#[derive(Debug, Clone, Copy)]
pub(super) struct Expected {
    pub(super) from: u32,
    pub(super) tag: Tag,
    pub(super) len: usize,
}

/// No message is this long, so a receive that expects it always ends in a surprise.
const NO_LENGTH: usize = usize::MAX;

struct Transfer<T> {
    operation: Operation,
    about: T,
    _convertor: Option<Pinned<dyn Send>>,
}

/// A send's receiver, and the number of sends that started before it.
#[derive(Clone, Copy)]
struct Sent {
    to: u32,
    number: usize,
}

/// How a transfer has ended, if not as expected.
pub(super) enum Surprise {
    /// Another message came, which may have been cut short.
    Message(Expected, Status),
    /// A transfer with this member failed.
    Failure(u32, pml::Error),
}

/// Every operation stays here until it has ended, and is then forgotten.
#[derive(Default)]
pub(super) struct Transfers {
    sends: Vec<Transfer<Sent>>,
    receives: Vec<Transfer<Expected>>,
    started_sends: usize,
}

/// The bytes at `start` of a device's buffer, if that has no gaps. The worker can move those itself.
///
/// # Safety
///
/// As for [`Raw::new`].
unsafe fn as_raw(window: &Window) -> Option<Raw> {
    let address = window.shape.shape().contiguous()? + window.start;
    // SAFETY: as the caller promises.
    Some(unsafe { Raw::new(with_exposed_provenance_mut(address), window.len) })
}

impl Transfers {
    /// # Safety
    ///
    /// The `len` bytes at `data` stay valid for the send until it has ended here, and all the ports
    /// that this value is given are one worker's.
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        port: &mut Port<'_>,
        (to, dest): (u32, Dest),
        data: Location<'_>,
        len: usize,
    ) -> Result<(), Surprise> {
        let mut convertor = None;
        // SAFETY: as the caller promises, and a convertor is kept with its operation.
        let started = unsafe {
            match data {
                Location::Host(address) => port.send(dest, &Raw::host(address, len)),
                Location::Other(shape, start) => send_window(
                    port,
                    dest,
                    Window { shape: shape.clone(), start, len },
                    &mut convertor,
                ),
            }
        };
        if let Some(operation) = started.map_err(|error| Surprise::Failure(to, error))? {
            let about = Sent { to, number: self.started_sends };
            self.sends.push(Transfer { operation, about, _convertor: convertor });
        }
        self.started_sends += 1;
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send), for a receive into the expected number of bytes.
    #[inline(always)]
    pub(super) unsafe fn receive(
        &mut self,
        port: &mut Port<'_>,
        (about, from): (Expected, Pattern),
        into: Location<'_>,
    ) -> Result<(), Surprise> {
        // SAFETY: as the caller promises.
        unsafe {
            match into {
                Location::Host(address) => self.add_receive(
                    about,
                    port.receive(from, &mut Raw::host(address, about.len)),
                    None,
                ),
                Location::Other(shape, start) => self.receive_window(
                    port,
                    (about, from),
                    Window { shape: shape.clone(), start, len: about.len },
                ),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn receive_window(
        &mut self,
        port: &mut Port<'_>,
        (about, from): (Expected, Pattern),
        window: Window,
    ) -> Result<(), Surprise> {
        // SAFETY: as the caller promises.
        unsafe {
            match as_raw(&window) {
                Some(mut raw) => self.add_receive(about, port.receive(from, &mut raw), None),
                None => self.receive_through(port, (about, from), window),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive), for the memory that `convertor` writes.
    #[inline(never)]
    pub(super) unsafe fn receive_through(
        &mut self,
        port: &mut Port<'_>,
        (about, from): (Expected, Pattern),
        convertor: impl pml::Unpack + 'static,
    ) -> Result<(), Surprise> {
        let mut convertor = Pinned::new(Box::new(Convert(convertor)));
        // SAFETY: as the caller promises, and the convertor is kept with its operation.
        let started = unsafe { port.receive(from, convertor.get_mut()) };
        self.add_receive(about, started, Some(convertor.erase()))
    }

    #[inline(always)]
    fn add_receive(
        &mut self,
        about: Expected,
        started: pml::Result<Operation>,
        convertor: Option<Pinned<dyn Send>>,
    ) -> Result<(), Surprise> {
        let operation = started.map_err(|error| Surprise::Failure(about.from, error))?;
        self.receives.push(Transfer { operation, about, _convertor: convertor });
        Ok(())
    }

    /// Ends the transfers that are over, up to the first surprise.
    #[inline(always)]
    pub(super) fn reap(&mut self, port: &mut Port<'_>) -> Result<(), Surprise> {
        let mut at = 0;
        while let Some(&Transfer { operation, about, .. }) = self.receives.get(at) {
            let Some(outcome) = port.finish(operation) else {
                at += 1;
                continue;
            };
            self.receives.swap_remove(at);
            match outcome {
                Ok(status) if status.tag == about.tag && status.len == about.len => {}
                Ok(status) | Err(pml::Error::Truncated { status, .. }) => {
                    return Err(Surprise::Message(about, status));
                }
                Err(error) => return Err(Surprise::Failure(about.from, error)),
            }
        }
        let mut at = 0;
        while let Some(&Transfer { operation, about, .. }) = self.sends.get(at) {
            let Some(outcome) = port.finish(operation) else {
                at += 1;
                continue;
            };
            self.sends.swap_remove(at);
            outcome.map_err(|error| Surprise::Failure(about.to, error))?;
        }
        Ok(())
    }

    /// Whether no receive is left, and no send but some of the newest `sends_left`.
    #[inline]
    pub(super) fn are_over(&self, sends_left: usize) -> bool {
        self.receives.is_empty()
            && self.sends.iter().all(|it| self.started_sends - it.about.number <= sends_left)
    }

    /// Makes each receive in flight a surprise when it ends, and says what they expected.
    pub(super) fn stop_expecting(&mut self) -> Vec<Expected> {
        let expected = self.receives.iter().map(|it| it.about).collect();
        self.receives.iter_mut().for_each(|it| it.about.len = NO_LENGTH);
        expected
    }

    /// Starts a receive that drops its message, and ends in a surprise.
    pub(super) fn discard(
        &mut self,
        port: &mut Port<'_>,
        (from, pattern): (u32, Pattern),
    ) -> Result<(), Surprise> {
        // SAFETY: the buffer has no bytes, and the operation is kept here.
        let started = unsafe { port.receive(pattern, &mut [0_u8; 0]) };
        self.add_receive(Expected { from, tag: Tag(0), len: NO_LENGTH }, started, None)
    }

    /// Takes back every transfer that nothing has matched.
    pub(super) fn cancel(&self, port: &mut Port<'_>) {
        let sends = self.sends.iter().map(|it| it.operation);
        self.receives.iter().map(|it| it.operation).chain(sends).for_each(|it| port.cancel(it));
    }

    /// Forgets what was in flight when the worker closed.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.sends.clear();
        self.receives.clear();
    }
}

/// # Safety
///
/// As for [`Transfers::send`]. The convertor that this leaves in `kept` outlives the operation.
#[inline(never)]
unsafe fn send_window(
    port: &mut Port<'_>,
    dest: Dest,
    window: Window,
    kept: &mut Option<Pinned<dyn Send>>,
) -> pml::Result<Option<Operation>> {
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(raw) = as_raw(&window) {
            return port.send(dest, &raw);
        }
        let convertor = Pinned::new(Box::new(Convert(window)));
        let started = port.send(dest, convertor.get());
        *kept = Some(convertor.erase());
        started
    }
}
