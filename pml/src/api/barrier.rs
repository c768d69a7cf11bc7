//! A dissemination barrier that fails instead of hanging.

use crate::{Context, Dest, Error, Failed, Pattern, Rank, Result, Sharing, Tag, Worker};

impl<M: Sharing> Worker<M> {
    /// Returns once every rank has called it, after a logarithmic number of messages.
    ///
    /// # Errors
    ///
    /// A rank ended without calling it. Every other rank then gets an error that names one such.
    /// Or this rank could not do its part, which the others see as its failure. Once a barrier has
    /// failed, so does every later one.
    pub fn barrier(&self) -> Result<()> {
        let (me, size) = (self.rank.0, self.size);
        // A failed barrier can leave a message behind, which must not let a later one pass.
        let mut failure =
            self.driver.try_with(|_| self.driver.outside().broken_barrier.get().cloned())?;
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
                if let Err(Failed { error, .. }) = scope.isend(dest, blamed.as_slice()).wait()
                    && self
                        .driver
                        .try_with(|engine| engine.drop_barrier_peer(Rank(next), &error))?
                {
                    return Err(error);
                }
                Ok(receive.wait()?.0)
            });
            failure = failure.or(match received {
                Ok(status) => (status.len > 0).then_some(Error::Aborted { rank: Rank(heard[0]) }),
                Err(error) => Some(error),
            });
        }
        failure.map_or(Ok(()), |error| {
            Err(self.driver.outside().broken_barrier.get_or_init(|| error).clone())
        })
    }
}
