//! Putting back the message of a receive that nobody will wait for, so that it is not consumed.
//!
//! The message returns to its place in the unexpected queue at once, as a [`Fetched`] one. If it is
//! still arriving, the old receive goes on to its end, and then hands the bytes to its [`Heir`].
//! They are read back from its buffer, or come from the copy that a receive keeps when its buffer
//! could not give the whole message back.

use super::kept::{Content, Fetched, Kept};
use super::op::{Heir, Id, Stage};
use super::{Engine, State};
use crate::buffer::Buf;
use crate::matching::Entry;
use crate::{Error, Rank, Result};

impl Engine {
    /// Makes a non-blocking receive as if it had never been posted. It must still be seen through,
    /// and its outcome means nothing. Any other operation is left alone.
    pub(crate) fn unpost(&mut self, id: Id) {
        if self.cancel_posted(id) || !self.state.phase.is_open() {
            return;
        }
        let Some(op) = self.state.ops.live(id) else { return };
        let (key, len, arrival) = (op.key, op.len, op.arrival);
        if !std::mem::take(&mut op.returnable) {
            return self.state.repeat_failure(id);
        }
        if self.is_inherited() {
            return;
        }
        let state = &mut self.state;
        let content = match state.ops[id].stage {
            Stage::Done => state.read_back(id).into(),
            Stage::Inheriting => {
                let source = state.ops[id].extra().remote;
                state.fail(id, Error::Cancelled);
                Content::Arriving(source)
            }
            _ => Content::Arriving(id),
        };
        match state.unexpected.insert_unlinked(key, arrival, Kept::default()) {
            Ok(entry) => {
                state.set_fetched(entry, Fetched { len, cost: 0, content });
                self.restore(entry);
            }
            Err(_) => state.starve(Rank(key.rank)),
        }
    }

    /// Offers a message that is in no queue to the posted receives, or else to later ones.
    pub(super) fn restore(&mut self, entry: Entry) {
        let state = &mut self.state;
        let (key, _) = state.unexpected.get(entry);
        state.claimed.remove(&entry);
        match state.posted.take(key) {
            Ok(Some(index)) => self.adopt(self.state.ops.id(index), entry),
            Ok(None) => state.unexpected.restore(entry),
            Err(_) => {
                state.unexpected.restore(entry);
                state.starve(Rank(key.rank));
            }
        }
    }
}

impl State {
    /// Makes `fetched` the message of `entry`, and has the rest of it come there.
    pub(super) fn set_fetched(&mut self, entry: Entry, fetched: Fetched) {
        if let Content::Arriving(source) = fetched.content {
            self.ops[source].extra().heir = Some(Heir::Entry(entry));
        }
        *self.unexpected.payload_mut(entry) = Kept::Fetched(Box::new(fetched));
    }

    /// Gives a fetched message to the receive `id`, now or once it has arrived.
    pub(super) fn inherit(&mut self, id: Id, content: Content) {
        match content {
            Content::Arriving(source) => {
                (self.ops[id].stage, self.ops[id].extra().remote) = (Stage::Inheriting, source);
                self.ops[source].extra().heir = Some(Heir::Receive(id));
            }
            Content::Whole(bytes) => {
                self.ops[id].stage = Stage::Filling;
                self.deliver(id, 0, &bytes);
                self.conclude(id);
            }
            Content::Failed(error) => self.fail(id, error),
        }
    }

    /// Passes on the message of a receive that has just ended, unless `heir` has gone meanwhile.
    #[cold]
    pub(super) fn bequeath(&mut self, id: Id, heir: Heir) {
        let content = self.read_back(id).into();
        match heir {
            Heir::Receive(heir) => {
                if self.ops.live(heir).is_some_and(|op| op.stage == Stage::Inheriting) {
                    self.inherit(heir, content);
                }
            }
            Heir::Entry(entry) => {
                if let Kept::Fetched(fetched) = self.unexpected.payload_mut(entry)
                    && matches!(fetched.content, Content::Arriving(source) if source == id)
                {
                    fetched.content = content;
                }
            }
        }
    }

    /// The whole message of a receive that is over, and whose buffer has not been handed back.
    fn read_back(&mut self, id: Id) -> Result<Vec<u8>> {
        let op = &mut self.ops[id];
        if let Some(copy) = op.extra.as_mut().and_then(|extra| extra.copy.take()) {
            return Ok(copy);
        }
        if let Some(error) = op.error() {
            return Err(error.clone());
        }
        // There was no memory for the copy that this receive needed.
        if !op.buf.can_give_back(op.len) {
            return Err(Error::OutOfMemory);
        }
        let received = Buf { len: op.len, ..op.buf };
        let mut bytes = bytemuck::try_zeroed_vec(op.len).map_err(|()| Error::OutOfMemory)?;
        // SAFETY: a returnable receive has its buffer until it is redeemed, and wrote these bytes.
        unsafe { self.copy_out(received, &mut bytes) }?;
        Ok(bytes)
    }
}
