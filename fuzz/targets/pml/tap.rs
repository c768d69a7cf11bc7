//! A transport whose traffic with one rank the fuzzer can see and change.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use btl::local::Local;
use btl::{Armed, Btl, Error, ErrorKind, Event, Inspect, Kind, Peer, Rma, SendError};
use fuzz::Edit;

pub type Packet = (Kind, Vec<u8>);

/// What is to happen to the packets that come from the watched rank, on any rail.
#[derive(Default)]
pub struct Plan {
    /// The fates of the next ones.
    pub fates: VecDeque<Fate>,
    /// These come first.
    pub forged: VecDeque<Packet>,
    /// Those that have come.
    pub history: Vec<Packet>,
    /// The rank has died.
    pub is_cut: bool,
}

#[derive(Debug, arbitrary::Arbitrary)]
pub enum Fate {
    Intact,
    Lost,
    Altered(Edit),
    Mistaken(u8),
}

pub struct Tap {
    inner: Local,
    plan: Arc<Mutex<Plan>>,
    is_watched: Box<dyn Fn(Peer) -> bool + Send>,
    /// The watched peers whose connections are up.
    up: Vec<Peer>,
    lent: Vec<u8>,
}

impl Tap {
    pub fn new(
        inner: Local,
        plan: Arc<Mutex<Plan>>,
        is_watched: impl Fn(Peer) -> bool + Send + 'static,
    ) -> Self {
        Self { inner, plan, is_watched: Box::new(is_watched), up: Vec::new(), lent: Vec::new() }
    }
}

impl Inspect for Tap {
    fn family(&self) -> &'static str {
        self.inner.family()
    }
}

// SAFETY: it owns the transport inside and lends its `Rma`. That copies as a transfer starts, so no
// altered message can take memory back from under one.
unsafe impl Btl for Tap {
    fn poll(&mut self) -> Option<Event<'_>> {
        let mut plan = self.plan.lock().unwrap();
        if let Some(peer) = self.up.pop_if(|_| plan.is_cut) {
            self.inner.disconnect(peer);
            return Some(Event::Failed { peer, error: Error::new(ErrorKind::Lost, "it died") });
        }
        if let Some(&peer) = self.up.first()
            && let Some((kind, data)) = plan.forged.pop_front()
        {
            self.lent = data;
            return Some(Event::Message { peer, kind, data: &self.lent });
        }
        let event = self.inner.poll()?;
        match event {
            Event::Message { peer, mut kind, data } if (self.is_watched)(peer) => {
                // A buffer of the packet's own, so that a read beyond it is caught.
                self.lent = data.to_vec();
                plan.history.push((kind, data.to_vec()));
                match plan.fates.pop_front().unwrap_or(Fate::Intact) {
                    Fate::Intact => {}
                    Fate::Lost => return None,
                    Fate::Altered(edit) => edit.apply(&mut self.lent),
                    Fate::Mistaken(other) => kind = Kind(other),
                }
                return Some(Event::Message { peer, kind, data: &self.lent });
            }
            Event::Connected { peer, .. } if (self.is_watched)(peer) => self.up.push(peer),
            Event::Closed { peer } | Event::Failed { peer, .. } => self.up.retain(|&up| up != peer),
            _ => {}
        }
        Some(event)
    }

    fn disconnect(&mut self, peer: Peer) {
        self.up.retain(|&up| up != peer);
        self.inner.disconnect(peer);
    }

    fn arm(&mut self) -> Armed {
        let plan = self.plan.lock().unwrap();
        let has_news = !self.up.is_empty() && (plan.is_cut || !plan.forged.is_empty());
        if has_news { Armed::Ready } else { self.inner.arm() }
    }

    fn address(&self) -> &[u8] {
        self.inner.address()
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> btl::Result<()> {
        self.inner.connect(peer, address)
    }

    fn send_with(
        &mut self,
        peer: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        self.inner.send_with(peer, kind, len, fill)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.inner.descriptor()
    }

    fn close(&mut self) -> Poll<()> {
        self.inner.close()
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.inner.rma()
    }
}
