//! PMI-1: lines of `key=value` words on a socket, one request at a time.
//!
//! Only what every manager accepts is sent: short keys, short hexadecimal values, and each line in
//! one write.

mod notices;
mod pieces;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use self::notices::Pmi1Notices;
use self::wire::Wire;
use crate::ancestors::ancestors;
use crate::manager::{Awaited, Manager, Notices, Position};
use crate::{Error, Result};

/// Slurm reads a request with one call for 1,024 bytes, so a value must leave room for the rest.
const MAX_VALUE: usize = 513;

#[derive(Debug)]
pub(crate) struct Pmi1 {
    wire: Wire,
    position: Position,
    appnum: Option<u32>,
    /// The name of the job's key-value store.
    store: String,
    /// The most characters in one value.
    max_value: usize,
    takes_leaving: bool,
}

impl Pmi1 {
    /// Greets the manager at the other end of `socket`.
    pub(crate) fn over(socket: OwnedFd, position: Position, timeout: Duration) -> Result<Self> {
        Self::greet(Wire::new(socket, timeout), position)
    }

    /// Connects to Hydra's port, and learns there which rank the process called `id` is.
    pub(crate) fn dial(address: &str, id: u32, timeout: Duration) -> Result<Self> {
        let awaited = Awaited::Greeting;
        let stream = connect(address, timeout).map_err(|cause| Error::Disconnected {
            awaited: format!("a connection to PMI_PORT={address}"),
            cause,
        })?;
        // Hydra kills a rank that hangs up without finalizing, perhaps before it has printed its
        // error. So the connection lasts as long as the process, as an inherited one does.
        std::mem::forget(stream.try_clone().map_err(Error::Resources)?);
        let mut wire = Wire::new(stream.into(), timeout);
        wire.call(&format!("cmd=initack pmiid={id}"), "initack", awaited)?;
        let size = wire.receive("set", awaited)?.number("size")?;
        let reply = wire.receive("set", awaited)?;
        let position =
            Position::new(reply.number("rank")?, size).ok_or_else(|| reply.unexpected())?;
        let _debug_level = wire.receive("set", awaited)?;
        Self::greet(wire, position)
    }

    fn greet(mut wire: Wire, position: Position) -> Result<Self> {
        let awaited = Awaited::Greeting;
        // Slurm matches this line letter for letter.
        let init =
            wire.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init", awaited)?;
        let takes_leaving = init.field("tagwire_leaving").is_ok();
        let maxes = wire.call("cmd=get_maxes", "maxes", awaited)?;
        // The manager's limit counts a terminating NUL.
        let max_value = maxes.number::<usize>("vallen_max")?.saturating_sub(1).min(MAX_VALUE);
        if max_value < pieces::MIN_LEN {
            return Err(maxes.unexpected());
        }
        let store = wire.call("cmd=get_my_kvsname", "my_kvsname", awaited)?;
        let appnum = match wire.call("cmd=get_appnum", "appnum", awaited) {
            Err(Error::Refused { .. }) => None,
            // A manager that has no number for this process answers -1.
            reply => reply?.number::<i32>("appnum")?.try_into().ok(),
        };
        Ok(Self {
            store: store.field("kvsname")?.to_owned(),
            wire,
            position,
            appnum,
            max_value,
            takes_leaving,
        })
    }

    /// The words that name one piece of a rank's value.
    fn locate(&self, rank: u32, key: &str, piece: usize) -> String {
        format!("kvsname={} key=r{rank}-{piece}-{key}", self.store)
    }
}

impl Manager for Pmi1 {
    fn protocol(&self) -> &'static str {
        "PMI-1"
    }

    fn position(&self) -> Position {
        self.position
    }

    fn appnum(&self) -> Option<u32> {
        self.appnum
    }

    fn launcher_pid(&self) -> Option<u32> {
        self.wire.socket().peer_pid().filter(|&peer| ancestors().any(|pid| pid == peer))
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        for (index, piece) in pieces::split(value, self.max_value).enumerate() {
            let name = self.locate(self.position.rank, key, index);
            let request = format!("cmd=put {name} value={piece}");
            self.wire.call(&request, "put_result", Awaited::Put { key })?;
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        let awaited = Awaited::Fence { size: self.position.size };
        self.wire.call("cmd=barrier_in", "barrier_out", awaited).map(drop)
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        for index in 0.. {
            let request = format!("cmd=get {}", self.locate(rank, key, index));
            let reply = match self.wire.call(&request, "get_result", Awaited::Get { rank, key }) {
                Err(Error::Refused { .. }) => return Ok(None),
                reply => reply?,
            };
            match pieces::append(reply.field("value")?, &mut value) {
                Some(pieces::Rest::More) => {}
                Some(pieces::Rest::End) => break,
                None => return Err(reply.unexpected()),
            }
        }
        Ok(Some(value))
    }

    fn notices(&self) -> Box<dyn Notices> {
        Box::new(Pmi1Notices { socket: self.wire.socket(), takes_leaving: self.takes_leaving })
    }

    fn finalize(&mut self) -> Result<()> {
        self.wire.call("cmd=finalize", "finalize_ack", Awaited::Finalize).map(drop)
    }
}

fn connect(address: &str, timeout: Duration) -> std::io::Result<TcpStream> {
    let mut result = Err(std::io::ErrorKind::AddrNotAvailable.into());
    for address in address.to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    result
}
