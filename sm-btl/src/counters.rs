//! What an endpoint has done, and why it took each slower path.

btl::counters! {
    /// The counters of one endpoint.
    pub(crate) struct Counters {
        /// Messages sent.
        sends: Counter,
        /// Messages received.
        receives: Counter,
        /// Sends refused because the ring was full.
        ring_full: Counter,
        /// 1 if this side, when idle, reserves the cache lines for its next messages.
        reserving: State,
        /// 1 if this side claims the rings' cache lines by writing to them.
        claiming: State,
        /// Messages and pieces of gets that were written past the cache, to a peer that is far.
        streamed_records: Counter,
        /// Messages filled straight in the ring, which is slower, for lack of memory for a draft.
        undrafted: Counter,
        /// Rings made, one for each connection.
        rings_made: Counter,
        /// Rings made smaller than the setting, because many peers had one already.
        small_rings: Counter,
        /// Rings that are looked at in every poll.
        hot_rings: State,
        /// Times that an idle ring was left out of polling.
        parks: Counter,
        /// Sends that had to tell the receiver to look at a parked ring.
        doorbells: Counter,
        /// System calls made to wake a peer.
        wakeups: Counter,
        /// System calls made to look for new, dead and waking peers.
        socket_checks: Counter,
        /// Peers that have no socket of their own, and are probed in turn for their death.
        probed_peers: State,
        /// Times that a peer was probed.
        probes: Counter,
        /// Sends that needed a fence: the ring was new or parked, or membarrier is denied.
        fenced_sends: Counter,
        /// 1 if membarrier is denied to this process, so that every send to or from it is fenced.
        membarrier_denied: State,
        /// Connection attempts put off by a full backlog or too many descriptors in transit.
        connect_retries: Counter,
        /// Connections dropped for a wrong user, key, version or number, or for silence.
        strangers: Counter,
        /// Peers without a pidfd, whose death shows only once their forked children have ended.
        unwatched_peers: Counter,
        /// Peers that died, cut the connection or broke the protocol.
        failed_peers: Counter,
        /// Connections with a new endpoint that has the number of an earlier one.
        restarts: Counter,
        /// Bytes that this side read from peers' memory.
        bytes_read: Counter,
        /// Bytes of this side's gets that came through peers' rings.
        bytes_unstaged: Counter,
        /// Bytes that this side put in its rings, to help with peers' gets.
        bytes_staged: Counter,
        /// Bytes that this side wrote to peers' memory, to help with their gets.
        bytes_helped: Counter,
        /// Bytes that this side wrote to peers' memory for its own puts.
        bytes_put: Counter,
        /// Gets of which this side kept the first half for itself to read.
        halved_gets: Counter,
        /// Shares of a peer's get that this side could not write and handed back.
        shares_returned: Counter,
        /// Transfers declined because cross-memory copies are off on either side.
        declined_off: Counter,
        /// Transfers declined or failed because the kernel denies access to the other process.
        declined_denied: Counter,
        /// Transfers declined because the peer is in a PID namespace that this one cannot see.
        declined_namespace: Counter,
        /// Transfers declined because the memory is not the host's.
        declined_memory: Counter,
        /// Transfers declined or failed for a malformed or withdrawn key, or a range outside it.
        declined_key: Counter,
        /// Transfers that failed on pages that the kernel could not copy.
        declined_fault: Counter,
        /// Transfers declined or failed because the peer is not connected.
        declined_gone: Counter,
        /// Transfers declined because there was no memory to note them in.
        declined_exhausted: Counter,
    }
}
