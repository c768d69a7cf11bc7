//! What the engine counts.

btl::counters! {
    pub(super) struct Counters {
        /// Messages sent without a handshake.
        eager_sends: Counter,
        /// Messages offered with a handshake.
        rendezvous_sends: Counter,
        /// Of those, sends that would have been eager had they not been part of a run.
        bulk_offers: Counter,
        /// Messages that took a handshake only because this rank had no credit at their receiver.
        allowance_stalls: Counter,
        /// Offered messages copied here before their receive, so that their senders could go on.
        early_fetches: Counter,
        /// Requests completed. A send that leaves at once needs none.
        completions: Counter,
        /// Messages that arrived before their receive.
        unexpected_messages: Counter,
        /// Messages read straight from the sender's buffer.
        gets: Counter,
        /// Messages written straight into the receiver's buffer.
        puts: Counter,
        /// Messages sent in pieces after a handshake.
        copies: Counter,
        /// Gets and puts that were declined or failed, and took the next way.
        declined_transfers: Counter,
        /// Pieces copied out of device memory through the host.
        staged_reads: Counter,
        /// Pieces copied into device memory through the host.
        staged_writes: Counter,
        /// Times that a transport had no room.
        busy: Counter,
        /// Connection attempts that found no path.
        unreachable_paths: Counter,
        /// Peers that died or broke the protocol.
        failed_peers: Counter,
        /// Times that the worker got ready to sleep.
        sleeps: Counter,
        /// Times that a handle's background thread could not be started, so futures polled instead.
        thread_failures: Counter,
        /// Most messages waiting for a receive at once.
        most_unexpected: HighWater,
        /// Most bytes of the budget for unexpected messages in use by one sender at once.
        most_unexpected_bytes: HighWater,
        /// Most requests alive at once.
        most_requests: HighWater,
        /// Receives waiting for a message.
        posted: State,
        /// Messages waiting for a receive.
        unexpected: State,
        /// Connections up or being made.
        connections: State,
    }
}
