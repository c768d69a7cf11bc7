//! For valgrind, by `cargo xtask test sm`: bytes that a peer wrote count as initialised.

use std::mem::MaybeUninit;

use btl::{Access, Btl, Event, Identity, Inspect, Outcome, Peer, Region, Rma, Token};
use sm_btl::{Config, SmBtl};
use testkit::{assert_pattern, pattern, watchdog};

#[test]
fn bytes_written_by_a_helper_or_a_put_are_defined() {
    const LEN: usize = 1 << 20;
    let _watchdog = watchdog();
    let mut data = pattern(1, LEN);
    let source = Region::host(data.as_mut_ptr(), LEN);
    for access in [Access::Get, Access::Put] {
        let mut fresh: Box<[MaybeUninit<u8>]> = Box::new_uninit_slice(LEN);
        let target = Region::host(fresh.as_mut_ptr().cast(), LEN);
        let open = |me| SmBtl::open(Identity::new(Peer(me), 2), &Config::default());
        let (mut owner, mut user) = (open(0).unwrap(), open(1).unwrap());
        user.connect(Peer(0), owner.address()).unwrap();
        while !matches!(owner.poll(), Some(Event::Connected { .. })) {}

        let exposed = if access == Access::Get { source } else { target };
        // SAFETY: both buffers outlive the endpoints, and are left alone meanwhile.
        let exposure = unsafe {
            let (exposure, key) = owner.expose(Peer(1), exposed, access).unwrap();
            match access {
                Access::Get => user.get(Peer(0), &key, 0, target, Token(0)).unwrap(),
                Access::Put => user.put(Peer(0), &key, 0, source, Token(0)).unwrap(),
            }
            exposure
        };
        // With the user not polling, the owner soon writes part of a get by itself.
        let helped = |owner: &SmBtl| {
            owner
                .counters()
                .iter()
                .any(|counter| counter.name == "bytes_helped" && counter.value > 0)
        };
        while access == Access::Get && !helped(&owner) {
            owner.poll();
        }
        while user.completed().map(|done| done.result.unwrap()).is_none() {
            owner.poll();
            user.poll();
        }
        assert!(owner.withdraw(exposure, Outcome::Released).is_ready());
        // SAFETY: the transfer has written every byte.
        assert_pattern(1, &unsafe { fresh.assume_init() });
    }
}
