//! The common cases alone, for a foreign interface such as the MPI library.

use crate::buffer::{Buf, Loan, Place, Readable, Writable};
use crate::driver::Driver;
use crate::requests::{Id, Role, Ticket};
use crate::{Dest, Pattern, Raw, Request, Source, Status, Worker};

/// A receive in flight as one word, for a foreign interface's handles.
///
/// Unlike a [`Request`], it does nothing when dropped. It ends in
/// [`try_finish`](Worker::try_finish) or through [`resume`](Worker::resume), or else lasts until
/// the worker closes. Its receive always consumes a message that has matched, even if a request for it
/// is dropped.
///
/// ```
/// use pml::{Raw, Tag, Worker};
///
/// let (worker, mut word) = (Worker::join()?, 0_u64);
/// let me = (worker.rank(), Tag(0));
/// worker.send(me, &[7_u64])?;
/// // SAFETY: `word` is left alone until the receive has ended, which the token does only once.
/// let status = unsafe {
///     let buffer = Raw::host((&raw mut word).cast(), 8);
///     match worker.try_post(me, buffer) {
///         Some(token) => match worker.try_finish(token) {
///             Some(status) => status,
///             None => worker.resume(token).unwrap().wait()?.0,
///         },
///         None => worker.irecv(me, buffer).wait()?.0,
///     }
/// };
/// assert_eq!((status.len, word), (8, 7));
/// # Ok::<(), pml::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReceiveToken(Id);

/// The half that holds the index, which is never all ones.
const INVERTED: u64 = u64::MAX << 32;

impl ReceiveToken {
    /// The token as a number. That is odd and above 2³², so it is neither an aligned pointer nor a
    /// small constant.
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        self.0.to_bits() ^ INVERTED
    }

    /// The reverse of [`to_bits`](Self::to_bits); `None` for an even number.
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Option<Self> {
        (bits % 2 == 1).then(|| Self(Id::from_bits(bits ^ INVERTED)))
    }
}

/// # Fast paths for foreign interfaces
///
/// These make no call and need no [`Request`]. Each does its common case and nothing in any other,
/// which it leaves to the usual methods. Which cases are common may change between releases.
impl Worker {
    /// Sends `data` if that takes no more than a few stores, as with a few words to a rank on this
    /// host that has been sent a message before. On `false` nothing has happened.
    #[inline(always)]
    #[must_use]
    pub fn try_send<S: Source + ?Sized>(&self, dest: impl Into<Dest>, data: &S) -> bool {
        // SAFETY: `data` is borrowed during the call, after which it is not used.
        unsafe { self.driver.try_send(dest.into(), Readable::readable(data)) }
    }

    /// Posts a receive if that is all there is to do: the source has been dealt with before, the
    /// buffer is known to be in host memory, and no message waits but perhaps a few words that it
    /// can take at once. On `None` nothing has happened: use [`irecv`](Self::irecv).
    #[inline(always)]
    #[must_use]
    pub fn try_post(&self, from: impl Into<Pattern>, mut buffer: Raw) -> Option<ReceiveToken> {
        let (from, buf) = (from.into(), buffer.writable());
        // SAFETY: whoever made `buffer` promised that it lasts.
        self.driver.without_lock(
            #[inline(always)]
            |engine| unsafe { engine.try_post(from, buf, Role::Token) }.map(ReceiveToken),
        )
    }

    /// Ends the receive if it has succeeded. Makes no progress. On `None` nothing has happened:
    /// [`resume`](Self::resume) tells why, or waits.
    ///
    /// # Safety
    ///
    /// `token` came from this worker's [`try_post`](Self::try_post). If its receive has ended, which
    /// gives `None`, fewer than 2³¹ operations have started since. Once it has ended, no request
    /// that `resume` gave for it is used or dropped.
    #[inline(always)]
    #[must_use]
    pub unsafe fn try_finish(&self, token: ReceiveToken) -> Option<Status> {
        self.driver.try_finish(token.0)
    }

    /// The receive as a request, unless it has ended. Forgetting the request leaves the token good.
    ///
    /// # Safety
    ///
    /// As for [`try_finish`](Self::try_finish).
    #[inline]
    pub unsafe fn resume(&self, token: ReceiveToken) -> Option<Request<&Self, Raw>> {
        let buf = self.driver.without_lock(|engine| {
            engine.requests().get(token.0).filter(|op| op.role() == Role::Token).map(|op| op.buf())
        })?;
        let Buf { len, place: Place::Host(address) } = buf else { return None };
        // SAFETY: these are the bytes that `try_post` was given, with the same promise.
        let loan = Loan::new(unsafe { Raw::host(address, len) });
        Some(Request::owning(self, Ticket::in_flight(token.0), loan))
    }

    /// As [`resume`](Self::resume), but the token ends here, for a request that outlives its handle.
    ///
    /// # Safety
    ///
    /// As for [`try_finish`](Self::try_finish).
    pub unsafe fn take_over(&self, token: ReceiveToken) -> Option<Request<&Self, Raw>> {
        // SAFETY: as the caller promises.
        let request = unsafe { self.resume(token) }?;
        self.driver.with(|engine| engine.requests()[token.0].set_role(Role::Receive));
        Some(request)
    }
}
