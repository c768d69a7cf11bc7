//! Gets and puts allocate nothing once an endpoint's tables have grown.

use btl::{Access, Btl, Outcome, Peer, Rma, Token};
use sm_btl::Stores;
use testkit::{CountingAllocator, pattern, watchdog};

use crate::node::{Node, region};

const LEN: usize = 300_000;

/// Exposes, transfers and withdraws `COUNT` regions at once, polling both sides or only the user.
fn transfer<const COUNT: usize>(
    (owner, user): &mut (Node, Node),
    [owners, users]: &mut [Vec<u8>; 2],
    access: Access,
    owner_polls: bool,
) {
    let exposures: [_; COUNT] = std::array::from_fn(|index| {
        let part = |buffer| region(buffer).part(index * LEN, LEN).unwrap();
        let (exposed, local, token) = (part(owners), part(users), Token(index as u64));
        // SAFETY: nothing else uses these parts until they are withdrawn, after the completions.
        unsafe {
            let (exposure, key) = owner.btl.expose(Peer(1), exposed, access).unwrap();
            match access {
                Access::Get => user.btl.get(Peer(0), &key, 0, local, token).unwrap(),
                Access::Put => user.btl.put(Peer(0), &key, 0, local, token).unwrap(),
            }
            exposure
        }
    });
    for _ in 0..COUNT {
        while user.btl.completed().map(|done| done.result.unwrap()).is_none() {
            if owner_polls {
                owner.btl.poll();
            }
            user.btl.poll();
        }
    }
    for exposure in exposures {
        assert!(owner.btl.withdraw(exposure, Outcome::Released).is_ready());
    }
}

#[test]
fn warm_gets_and_puts_allocate_nothing() {
    const BACKLOG: usize = 8;
    let _watchdog = watchdog();
    for stores in [Stores::Plain, Stores::Reserving, Stores::Streaming] {
        let mut pair = Node::pair_with(stores, stores);
        let mut buffers = [1, 2].map(|seed| pattern(seed, BACKLOG * LEN));
        let mut round = || {
            for (access, owner_polls) in
                [(Access::Get, true), (Access::Get, false), (Access::Put, true)]
            {
                transfer::<1>(&mut pair, &mut buffers, access, owner_polls);
                transfer::<BACKLOG>(&mut pair, &mut buffers, access, owner_polls);
            }
        };
        round();
        let ((), usage) = CountingAllocator::measure(|| (0..20).for_each(|_| round()));
        assert_eq!(usage.allocations, 0, "{stores:?}");
        let (owner, user) = &pair;
        assert!(owner.counter("bytes_helped") > 0 && user.counter("bytes_read") > 0);
        assert!(stores == Stores::Reserving || owner.counter("bytes_staged") > 0);
    }
}
