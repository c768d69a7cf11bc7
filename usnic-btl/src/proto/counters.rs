//! What an endpoint has done.

btl::counters! {
    /// What an [`Endpoint`](super::Endpoint) has done, over all of its peers.
    pub struct Counters {
        /// Messages accepted for sending.
        sends: Counter,
        /// Messages delivered.
        receives: Counter,
        /// Bytes in the messages accepted for sending.
        bytes_sent: Counter,
        /// Bytes in the messages delivered.
        bytes_received: Counter,
        /// Sends turned down because a window was closed.
        busy: Counter,
        /// Datagrams of any type sent.
        datagrams_sent: Counter,
        /// Datagrams received, good or bad.
        datagrams_received: Counter,
        /// Chunks sent for the first time; a short message is one chunk.
        chunks_sent: Counter,
        /// Chunks received for the first time.
        chunks_received: Counter,
        /// Acknowledgements and heartbeats sent in datagrams of their own.
        acks_sent: Counter,
        /// Acknowledgements and heartbeats received in datagrams of their own.
        acks_received: Counter,
        /// Datagrams sent again because later ones were acknowledged.
        fast_retransmits: Counter,
        /// Datagrams sent again because no acknowledgement came in time.
        timeout_retransmits: Counter,
        /// Datagrams dropped because they had been received before.
        duplicates: Counter,
        /// Datagrams dropped because they were too far ahead.
        out_of_window: Counter,
        /// Datagrams dropped because they were too short or their checksum was wrong.
        corrupt_datagrams: Counter,
        /// Datagrams dropped because their fields made no sense.
        malformed_datagrams: Counter,
        /// Datagrams dropped because they came from another job, run or ended connection.
        foreign_datagrams: Counter,
        /// Sends, datagrams and connections turned down or put off because memory ran out.
        out_of_memory: Counter,
        /// Paths that carry shorter datagrams than both of their ends can.
        narrowed_paths: Counter,
        /// Connections that are under way or up.
        connections: State,
        /// Buffers holding messages that wait to be acknowledged.
        send_buffers: State,
        /// Buffers holding messages that are being reassembled or wait to be polled.
        reassembly_buffers: State,
        /// Bytes that the pools for sending have grown to.
        send_pool_bytes: HighWater,
        /// Bytes that the pools for reassembly have grown to.
        reassembly_pool_bytes: HighWater,
        /// The longest datagram that a path has been found to carry, in bytes.
        longest_datagram: HighWater,
        /// The most datagrams that one peer had yet to acknowledge.
        send_window: HighWater,
        /// The widest congestion window, in datagrams.
        congestion_window: HighWater,
        /// The most bytes of one peer's window in use here.
        receive_window: HighWater,
    }
}

/// Lifts a high-water mark to `level`.
#[inline]
pub(super) fn raise(mark: &mut u64, level: usize) {
    *mark = (*mark).max(level as u64);
}
