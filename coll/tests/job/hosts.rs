//! Ranks on hosts of their own. `cargo xtask test net` runs this.

use coll::op::Sum;
use coll::{Group, InPlace};
use pml::{Rank, Worker};
use testkit::{Host, processes};

use crate::join;

const LEN: usize = 3 << 20;

/// The bytes that `collective` makes each host receive over the network, in twelfths of [`LEN`].
fn crossing(
    (world, host): (&mut Group<&Worker>, &mut Group<&Worker>),
    collective: impl FnOnce(&mut Group<&Worker>),
) -> usize {
    let worker = *world.holder();
    let received = || {
        worker.snapshot().unwrap().get("usnic_bytes_received").unwrap().values.iter().sum::<u64>()
    };
    let before = received();
    world.barrier().unwrap();
    collective(world);
    let mut bytes = [received() - before];
    host.all_reduce(InPlace, &mut bytes, Sum).unwrap();
    world.barrier().unwrap();
    (12.0 * bytes[0] as f64 / LEN as f64).round() as usize
}

#[test]
#[ignore = "needs network namespaces"]
fn data_crosses_the_network_once_a_host() {
    // Rank `r` is on host `r % 3`, so no two neighbours in rank share one.
    processes(9, |me| {
        let own = Host::new(me);
        own.switch("eth0", "10.1.0.N/16");
        if me.rank() >= 3 {
            own.move_to(me.rank() % 3);
        }
        let worker = join(me);
        let mut world = Group::world(&worker).unwrap();
        let mut host = world.split_by_host().unwrap();
        assert!(host.members().as_slice().iter().eq(&[0, 3, 6].map(|it| Rank(it + me.rank() % 3))));
        let mut crossing = |collective: &mut dyn FnMut(&mut Group<&Worker>)| {
            crossing((&mut world, &mut host), collective)
        };
        let (mut data, has_root) = (vec![me.rank() as u8; LEN], me.rank() % 3 == 1);

        let broadcast = crossing(&mut |world| world.broadcast(&mut data, Rank(4)).unwrap());
        assert_eq!((broadcast, data == vec![4; LEN]), (if has_root { 0 } else { 12 }, true));
        // The root's host gets one vector from each of the other two.
        let reduce = crossing(&mut |world| world.reduce(InPlace, &mut data, Sum, Rank(4)).unwrap());
        assert_eq!(reduce, if has_root { 24 } else { 0 });
        // Two thirds to reduce-scatter, and two thirds to all-gather.
        let all_reduce = crossing(&mut |world| world.all_reduce(InPlace, &mut data, Sum).unwrap());
        assert_eq!((all_reduce, data == vec![8 * 4 + 9 * 4; LEN]), (16, true));
        // Eight ninths, which rounds to eleven twelfths.
        let whole = &mut data[..LEN / 9 * 9];
        assert_eq!(crossing(&mut |world| world.all_gather(InPlace, &mut *whole).unwrap()), 11);
        worker.barrier().unwrap();
    });
}
