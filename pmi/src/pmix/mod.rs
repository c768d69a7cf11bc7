//! PMIx, through the libpmix that is installed with the launcher.

mod ffi;
mod server;

use std::error::Error as _;
use std::ffi::CString;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use self::ffi::{Found, Library, Proc, Status};
use self::server::Server;
use crate::manager::{Awaited, Manager, Notices, Position};
use crate::{Error, Result};

/// Ends every value, because libpmix does not carry empty ones.
const TERMINATOR: u8 = 1;

#[derive(Debug)]
pub(crate) struct Pmix {
    caller: Caller,
    me: Proc,
    position: Position,
    appnum: Option<u32>,
    launcher_pid: Option<u32>,
    uncommitted: bool,
}

impl Pmix {
    pub(crate) fn init(timeout: Duration) -> Result<Self> {
        let server = Server::find();
        let library = load(server.as_ref().and_then(|server| server.library.as_deref()))?;
        let caller = Caller { library, timeout };
        let awaited = Awaited::Greeting;
        let (me, size, appnum) = caller.call(awaited, |library| {
            let me = library.init()?;
            let size = library.get(me.job(), c"pmix.job.size")?;
            let appnum = match library.get(me, c"pmix.appnum") {
                Ok(Found::Number(appnum)) => Some(appnum),
                Ok(Found::Bytes(_)) | Err(_) => None,
            };
            Ok((me, size, appnum))
        })?;
        let position = match size {
            Found::Number(size) => Position::new(me.rank, size),
            Found::Bytes(_) => None,
        };
        let position = position.ok_or_else(|| Error::Protocol {
            awaited: awaited.to_string(),
            answer: format!("rank {} and the size {size:?}", me.rank),
        })?;
        let launcher_pid = server.map(|server| server.pid);
        Ok(Self { caller, me, position, appnum, launcher_pid, uncommitted: false })
    }
}

impl Manager for Pmix {
    fn protocol(&self) -> &'static str {
        "PMIx"
    }

    fn position(&self) -> Position {
        self.position
    }

    fn appnum(&self) -> Option<u32> {
        self.appnum
    }

    fn launcher_pid(&self) -> Option<u32> {
        self.launcher_pid
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let (name, value) = (qualify(key), [value, &[TERMINATOR]].concat());
        self.uncommitted = true;
        self.caller.call(Awaited::Put { key }, move |library| library.put(&name, &value))
    }

    fn fence(&mut self) -> Result<()> {
        let (job, uncommitted) = (self.me.job(), self.uncommitted);
        self.caller.call(Awaited::Fence { size: self.position.size }, move |library| {
            if uncommitted {
                library.commit()?;
            }
            library.fence(job)
        })?;
        self.uncommitted = false;
        Ok(())
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Option<Vec<u8>>> {
        let (owner, name, awaited) = (self.me.peer(rank), qualify(key), Awaited::Get { rank, key });
        let found = self.caller.call(awaited, move |library| match library.get(owner, &name) {
            Err(Status::NOT_FOUND) => Ok(None),
            found => found.map(Some),
        })?;
        match found {
            None => Ok(None),
            Some(Found::Bytes(mut value)) if value.ends_with(&[TERMINATOR]) => {
                value.pop();
                Ok(Some(value))
            }
            Some(_) => {
                let answer = "a value that this library did not put".to_owned();
                Err(Error::Protocol { awaited: awaited.to_string(), answer })
            }
        }
    }

    fn notices(&self) -> Box<dyn Notices> {
        Box::new(self.caller)
    }

    fn finalize(&mut self) -> Result<()> {
        self.caller.call(Awaited::Finalize, Library::finalize)
    }
}

/// Calls libpmix with a time-out.
#[derive(Clone, Copy, Debug)]
struct Caller {
    library: Library,
    timeout: Duration,
}

impl Caller {
    /// Runs `request` on a thread that is left behind if it takes too long. PMIx has a time-out of
    /// its own, but it is the server that keeps it, and only some do.
    fn call<T: Send + 'static>(
        &self,
        awaited: Awaited<'_>,
        request: impl FnOnce(Library) -> Result<T, Status> + Send + 'static,
    ) -> Result<T> {
        let Self { library, timeout } = *self;
        let (answer, answered) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("pmix".to_owned())
            .spawn(move || answer.send(request(library)))
            .map_err(Error::Resources)?;
        let awaited = || awaited.to_string();
        let Ok(result) = answered.recv_timeout(timeout) else {
            return Err(Error::Timeout { awaited: awaited(), after: timeout });
        };
        // It has only to exit, and must not be found still doing so when the process ends.
        let _ = thread.join();
        result.map_err(|status| match (status, library.describe(status)) {
            (Status::UNREACHABLE | Status::LOST_CONNECTION, cause) => {
                Error::Disconnected { awaited: awaited(), cause: io::Error::other(cause) }
            }
            (_, reason) => Error::Refused { awaited: awaited(), reason },
        })
    }
}

impl Notices for Caller {
    fn abort(&self, status: i32, message: &str) -> bool {
        let message = c_string(message);
        self.call(Awaited::Finalize, move |library| library.abort(status, &message)).is_ok()
    }
}

/// Loads the server's own copy, which is sure to understand it, or else the system's.
fn load(servers_copy: Option<&Path>) -> Result<Library> {
    if let Some(Ok(library)) = servers_copy.map(Library::load) {
        return Ok(library);
    }
    Library::load(Path::new("libpmix.so.2")).map_err(|error| {
        Error::Library(error.source().map_or_else(|| error.to_string(), ToString::to_string))
    })
}

/// Keeps our keys apart from the reserved ones, and from those of an MPI in the same process.
fn qualify(key: &str) -> CString {
    c_string(&format!("tagwire.{key}"))
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).expect("every NUL was replaced")
}
