//! Callers whose threads have little stack.

use std::thread;

use btl::Btl;
use testkit::processes;

use crate::node::{Node, config};

#[test]
fn a_whole_connection_fits_in_half_of_a_32_kib_stack() {
    processes(2, |me| {
        let (rank, config) = (me.rank(), config());
        let mut node = on_a_small_stack(|| Box::new(Node::open(rank, &config)));
        let addresses = me.all_gather(node.btl.address());
        on_a_small_stack(move || {
            if rank == 0 {
                node.send_large(1, 1);
                assert_eq!(node.end(1), Ok(()));
            } else {
                node.dial(0, &addresses[0]);
                node.receive_large(0, 1);
            }
            assert!(node.btl.close().is_ready());
        });
    });
}

/// The other half is for the layers above. A system may round the size up to its own least.
fn on_a_small_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let small = thread::Builder::new().stack_size(16 << 10);
    thread::scope(|scope| small.spawn_scoped(scope, work).unwrap().join().unwrap())
}
