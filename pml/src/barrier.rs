//! A dissemination barrier that fails instead of hanging.

use crate::{Context, Dest, Error, Pattern, Rank, Result, Sharing, Tag, Worker};

impl<M: Sharing> Worker<M> {
    /// Returns once every rank has called it, after a logarithmic number of messages.
    ///
    /// # Errors
    ///
    /// A rank ended without calling it. Every other rank then gets an error that names one such.
    pub fn barrier(&self) -> Result<()> {
        let (me, size) = (self.rank.0, self.size);
        let mut failure: Option<Error> = None;
        // A rank that knows of a failure goes through the remaining rounds all the same, and passes
        // the culprit on: others are waiting for it, and may have no way to find out themselves.
        for distance in (0..u32::BITS).map(|round| 1 << round).take_while(|&step| step < size) {
            let (next, previous) = ((me + distance) % size, (me + size - distance) % size);
            let dest = Dest::new(Rank(next), Tag(distance)).context(Context::BARRIER);
            let from = Pattern::from((Rank(previous), Tag(distance))).context(Context::BARRIER);
            let blamed = failure.as_ref().map(|error| error.rank().unwrap_or(self.rank).0);

            let mut heard = [0_u32];
            let received = self.scope(|scope| {
                let receive = scope.irecv(from, &mut heard);
                // If `next` is gone without having taken part, the ranks that wait for it say so.
                let _ = scope.isend(dest, blamed.as_slice()).wait();
                Ok(receive.wait()?.0)
            });
            failure = failure.or(match received {
                Ok(status) => (status.len > 0).then_some(Error::Aborted { rank: Rank(heard[0]) }),
                Err(error) => Some(error),
            });
        }
        failure.map_or(Ok(()), Err)
    }
}
