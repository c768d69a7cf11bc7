//! The modes of a send, and the buffer that buffered sends use.

use std::sync::Mutex;

use pml::Dest;

use crate::abi::*;
use crate::datatype::Data;
use crate::error::{Result, ensure};
use crate::link::{Link, zeroed};
use crate::orphans::Orphans;
use crate::threads::lock;
use crate::transfer::Transfer;

/// A ready send is a standard one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

impl Mode {
    /// A `dest` of `None` is `MPI_PROC_NULL`.
    pub(crate) fn send(self, link: &'static Link, dest: Option<Dest>, data: &Data) -> Result<()> {
        let Some(dest) = dest else { return Ok(()) };
        let dest = match self {
            Self::Standard => dest,
            Self::Synchronous => dest.synchronous(),
            Self::Buffered => match &mut *lock(&ATTACHED) {
                Some(Attached::Automatic(sends)) => {
                    return link.isend_copy(dest, data).map(|send| sends.adopt(send));
                }
                _ => dest.buffered(),
            },
        };
        Ok(link.send(dest, data)?)
    }

    pub(crate) fn start(
        self,
        link: &'static Link,
        dest: Option<Dest>,
        data: &Data,
    ) -> Result<Transfer> {
        match (self, dest) {
            (Self::Standard, Some(dest)) => Ok(link.isend(dest, data)),
            (Self::Synchronous, Some(dest)) => Ok(link.isend(dest.synchronous(), data)),
            // Neither of the rest has anything to wait for.
            _ => self.send(link, dest, data).map(|()| Transfer::Null),
        }
    }
}

static ATTACHED: Mutex<Option<Attached>> = Mutex::new(None);

/// What `MPI_Buffer_attach` was given.
pub(crate) enum Attached {
    /// The program's buffer, which is only kept to be given back: `pml` owns one as long.
    Fixed(Address, usize),
    /// Each message has a copy of its own.
    Automatic(Orphans),
}

impl Attached {
    pub(crate) fn attach(link: &Link, buffer: Address, size: i64) -> Result<()> {
        let mut attached = lock(&ATTACHED);
        ensure!(attached.is_none(), MPI_ERR_BUFFER, "a buffer is attached already");
        if buffer == MPI_BUFFER_AUTOMATIC {
            *attached = Some(Self::Automatic(Orphans::default()));
            return Ok(());
        }
        ensure!(size >= 0, MPI_ERR_ARG, "a buffer cannot have {size} bytes");
        ensure!(size == 0 || buffer != MPI_BOTTOM, MPI_ERR_BUFFER, "the buffer is null");
        let taken = link.attach_buffer(zeroed(size as usize)?);
        ensure!(taken, MPI_ERR_BUFFER, "the last buffer is still being detached");
        *attached = Some(Self::Fixed(buffer, size as usize));
        Ok(())
    }

    /// Leaves buffered messages to the worker's close, and gives the first error of any so far.
    pub(crate) fn finalize() -> Result<()> {
        let attached = lock(&ATTACHED).take();
        if let Some(Self::Automatic(sends)) = attached { sends.finish_matched() } else { Ok(()) }
    }

    /// Waits until the buffered messages have left, and returns what was attached.
    pub(crate) fn detach(link: &Link) -> Result<(Address, usize)> {
        let attached = lock(&ATTACHED).take();
        match attached {
            Some(Self::Fixed(buffer, size)) => link.detach_buffer().map(|()| (buffer, size)),
            Some(Self::Automatic(sends)) => sends.finish().map(|()| (MPI_BUFFER_AUTOMATIC, 0)),
            None => Ok((Address(0), 0)),
        }
    }
}
