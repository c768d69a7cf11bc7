//! The protocol, a carrier and a thread, put together as a [`Btl`].

mod engine;
mod poll_set;
mod progress_thread;
mod wakeup;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Instant;
use std::{fmt, io, mem, process};

use btl::{
    Armed, Btl, Error, ErrorKind, Event, Identity, Inspect, Kind, Peer, Reading, Result, Secret,
    SendError,
};

use crate::carrier::Carrier;
use crate::proto::{Config, Endpoint, VERSION};
use crate::reassembly::Message;
use crate::udp::Udp;
use engine::{Engine, now};
use poll_set::PollSet;
use progress_thread::{Owner, Shared};

btl::counters! {
    struct Counters {
        /// Turns that the background thread has taken while the owner made no call.
        background_turns: Counter,
    }
}

/// One endpoint of the transport, on one device. Its methods are those of [`Btl`].
///
/// It has a thread that sleeps while the owner polls, and otherwise flushes, acknowledges,
/// retransmits and answers heartbeats in the owner's place.
#[derive(Debug)]
pub struct Usnic<C: Carrier = Udp> {
    shared: Arc<Shared<C>>,
    thread: Option<JoinHandle<()>>,
    /// The process that the progress thread runs in.
    process: u32,
    poll_set: PollSet,
    /// The wire's version, the secret, and the carrier's location.
    address: Vec<u8>,
    /// The last event's message, kept outside the lock.
    lent: Option<Message>,
}

static_assertions::assert_impl_all!(Usnic: Send);

impl<C: Carrier> Usnic<C> {
    /// Starts an endpoint on `carrier`, with a fresh secret.
    pub fn new(carrier: C, identity: Identity, config: Config) -> Result<Self> {
        let secret = Secret::random()?;
        let core = Endpoint::new(identity, secret, carrier.medium(), config)?;
        let address = [&[VERSION][..], &secret.0, &carrier.location()].concat();
        let device = carrier.device();
        Self::start(Engine::new(core, carrier), address)
            .map_err(|error| Error::os(format_args!("starting {device}"), error))
    }

    fn start(engine: Engine<C>, address: Vec<u8>) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(engine)?);
        let poll_set = PollSet::new(shared.wake_event.as_fd())?;
        let thread = Some(shared.spawn()?);
        Ok(Self { shared, thread, process: process::id(), poll_set, address, lent: None })
    }

    /// Runs one call of the owner's.
    #[inline]
    fn call<T>(&self, work: impl FnOnce(&mut Engine<C>) -> T) -> T {
        let mut state = self.shared.lock();
        let result = work(&mut state.engine);
        self.shared.end_owner_call(state);
        result
    }

    #[inline]
    fn submit(
        &self,
        peer: Peer,
        kind: Kind,
        len: usize,
        source: &[u8],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        self.call(|engine| {
            let now = now();
            engine.core.send(now, peer, kind, len, fill)?;
            engine.core.note_source(source);
            engine.transmit_at(now);
            Ok(())
        })
    }
}

/// The secret and the carrier's location in an endpoint's address.
fn parse(address: &[u8]) -> Result<(Secret, &[u8])> {
    let invalid = |message| Err(Error::new(ErrorKind::Invalid, message));
    match address.split_first_chunk::<17>() {
        Some((&[VERSION, secret @ ..], location)) => Ok((Secret(secret), location)),
        Some((&[other, ..], _)) => invalid(format!(
            "the peer speaks version {other} of the UDP protocol and we speak {VERSION}"
        )),
        None => invalid(format!("an address of {} bytes is too short", address.len())),
    }
}

// SAFETY: it has no `Rma`, and neither it nor its carrier invents a message.
unsafe impl<C: Carrier> Btl for Usnic<C> {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn affinity(&self, address: &[u8]) -> Option<u8> {
        let (_, location) = parse(address).ok()?;
        let (_, affinity) = self.shared.lock().engine.carrier.locate(location).ok()?;
        Some(affinity)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let (secret, location) = parse(address)?;
        self.call(|engine| {
            let (to, _) = engine.carrier.locate(location)?;
            engine.core.connect(now(), peer, to, secret)?;
            engine.transmit();
            Ok(())
        })
    }

    fn send(&mut self, peer: Peer, kind: Kind, head: &[u8], body: &[u8]) -> Result<(), SendError> {
        self.submit(peer, kind, head.len() + body.len(), body, |message| {
            let (front, back) = message.split_at_mut(head.len());
            front.copy_from_slice(head);
            back.copy_from_slice(body);
        })
    }

    fn send_with(
        &mut self,
        peer: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        self.submit(peer, kind, len, &[], fill)
    }

    fn flush(&mut self) {
        self.call(Engine::flush);
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let mut state = self.shared.lock();
        if mem::replace(&mut state.owner, Owner::Awake) == Owner::Woken {
            self.shared.wake_event.clear();
        }
        if let Some(message) = self.lent.take() {
            state.engine.core.recycle(message);
        }
        if state.lease_has_expired() || !state.engine.core.has_event() {
            let now = state.engine.turn();
            self.poll_set.count_turn(&state.engine.carrier);
            self.shared.note_owner_turn(&mut state, now);
        } else if state.engine.core.is_bursting() {
            state.engine.flush();
        }
        let engine = &mut state.engine;
        let delivery = engine.core.next_delivery();
        if delivery.is_none() {
            engine.transmit();
        }
        self.shared.end_owner_call(state);
        Some(delivery?.lend(&mut self.lent))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poll_set.as_fd()
    }

    fn arm(&mut self) -> Armed {
        let mut state = self.shared.lock();
        let engine = &mut state.engine;
        engine.flush();
        let armed = match engine.deadline() {
            _ if !self.poll_set.include(&engine.carrier) => Armed::Ready,
            _ if engine.core.has_event() || engine.core.take_progress() => Armed::Ready,
            Some(deadline) => match deadline.checked_sub(now()) {
                Some(time) => Armed::Until(Instant::now() + time),
                None => Armed::Ready,
            },
            None => Armed::Idle,
        };
        if armed != Armed::Ready && state.owner == Owner::Awake {
            state.owner = Owner::Armed;
        }
        self.shared.end_owner_call(state);
        armed
    }

    fn disconnect(&mut self, peer: Peer) {
        self.call(|engine| {
            engine.core.disconnect(peer);
            engine.transmit();
        });
    }

    fn close(&mut self) -> Poll<()> {
        self.call(|engine| {
            let closed = engine.core.close();
            engine.transmit();
            closed
        })
    }
}

impl<C: Carrier> Inspect for Usnic<C> {
    fn family(&self) -> &'static str {
        self.shared.lock().engine.carrier.family()
    }

    fn device(&self) -> String {
        self.shared.lock().engine.carrier.device()
    }

    fn counters(&self) -> Vec<Reading> {
        let state = self.shared.lock();
        let own = Counters { background_turns: state.turns };
        [state.engine.core.counters().readings(), state.engine.carrier.counters(), own.readings()]
            .concat()
    }

    fn dump(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        // `out` may be slow, and the progress thread must not wait for it.
        let mut text = String::new();
        self.shared.lock().engine.core.dump(&mut text)?;
        out.write_str(&text)
    }
}

impl<C: Carrier> Drop for Usnic<C> {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if process::id() != self.process {
            // In the child of a fork there is no progress thread, and the connections are the
            // parent's.
            return mem::forget(thread);
        }
        self.shared.stop();
        // A progress thread that has panicked has said so already.
        let _ = thread.join();
        // Tell the peers, which might otherwise wait for their time-out.
        let engine = &mut self.shared.lock().engine;
        self.lent.take().into_iter().for_each(|message| engine.core.recycle(message));
        engine.flush();
        engine.core.abort();
        engine.transmit_all();
    }
}
