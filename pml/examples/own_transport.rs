//! A transport written outside Tagwire, plugged into two workers: one packet socket between them.
//!
//! It is the least that `pml` needs. `btl`'s own example has addresses, any number of peers and the
//! conformance suite.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;

use pml::btl::{Armed, Btl, Error, Event, Identity, Inspect, Kind, Limits, Peer, SendError};
use pml::{Builder, Rank, Tag};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const MAX_MESSAGE: usize = 8192;

struct Cable {
    socket: OwnedFd,
    peer: Peer,
    state: State,
    /// Whether the last send found no room. Room wakes nobody here, so then we must not sleep.
    full: bool,
    /// A packet: the kind, then the message.
    packet: Vec<u8>,
}

#[derive(PartialEq)]
enum State {
    New,
    Up,
    Over,
}

impl Cable {
    fn new(socket: OwnedFd, identity: Identity) -> Self {
        let (peer, packet) = (Peer(1 - identity.me.0), vec![0; 1 + MAX_MESSAGE]);
        Self { socket, peer, state: State::New, full: false, packet }
    }
}

impl Inspect for Cable {
    fn family(&self) -> &'static str {
        "cable"
    }
}

// SAFETY: it has no `Rma`, and invents no message.
unsafe impl Btl for Cable {
    fn address(&self) -> &[u8] {
        &[]
    }

    fn connect(&mut self, _: Peer, _: &[u8]) -> pml::btl::Result<()> {
        Ok(())
    }

    fn send_with(
        &mut self,
        _: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        if self.state != State::Up {
            return Err(SendError::NotConnected);
        }
        let packet = self.packet.get_mut(..=len).ok_or(SendError::TooLong)?;
        // `fill` may run only for a message that is accepted, so look for room first.
        let room =
            poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], Some(&Timespec::default()));
        self.full = room != Ok(1);
        if self.full {
            return Err(SendError::Busy);
        }
        packet[0] = kind.0;
        fill(&mut packet[1..]);
        // If this fails the peer is gone, which `poll` reports.
        let _ = net::send(&self.socket, packet, SendFlags::NOSIGNAL);
        Ok(())
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let peer = self.peer;
        if self.state == State::New {
            self.state = State::Up;
            return Some(Event::Connected { peer, limits: Limits::new(MAX_MESSAGE) });
        }
        let outcome = match net::recv(&self.socket, &mut self.packet[..], RecvFlags::DONTWAIT) {
            _ if self.state == State::Over => return None,
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Ok((0, _)) => Event::Closed { peer },
            Ok((len, _)) => {
                let (kind, data) = (Kind(self.packet[0]), &self.packet[1..len]);
                return Some(Event::Message { peer, kind, data });
            }
            Err(errno) => Event::Failed { peer, error: Error::os("reading the cable", errno) },
        };
        self.state = State::Over;
        Some(outcome)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn arm(&mut self) -> Armed {
        if self.full || self.state == State::New { Armed::Ready } else { Armed::Idle }
    }

    fn disconnect(&mut self, _: Peer) {
        self.state = State::Over;
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }

    fn close(&mut self) -> Poll<()> {
        self.state = State::Over;
        // What the kernel has accepted outlives us.
        Poll::Ready(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (left, right) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let open = |rank, socket| {
        let builder = Builder::from_env()?.set("btl", "self")?;
        builder.transport(move |identity| Ok(Cable::new(socket, identity))).open(Rank(rank), 2)
    };
    let (first, second) = (open(0, left)?, open(1, right)?);
    let addresses = vec![first.address().to_vec(), second.address().to_vec()];
    let (first, second) = (first.connect(addresses.clone())?, second.connect(addresses)?);

    let squares: Vec<u64> = (0..100_000).map(|number| number * number).collect();
    let expected = squares.clone();
    let sender = std::thread::spawn(move || first.send((Rank(1), Tag(0)), &squares));
    let (status, received) = second.recv_vec::<u64>((Rank(0), Tag(0)))?;
    sender.join().expect("the sender does not panic")?;
    assert!(received == expected);
    println!("{} bytes came over {}", status.len, second.snapshot()?.devices[1]);
    Ok(())
}

#[test]
fn a_long_message_crosses_the_cable() {
    let _watchdog = testkit::watchdog();
    main().unwrap();
}
