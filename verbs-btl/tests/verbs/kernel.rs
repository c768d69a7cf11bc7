//! What only a real driver can show. `cargo xtask test rdma` runs these.

use std::ptr;

use btl::{Access, Btl, Identity, Inspect, Peer, Region};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use testkit::{assert_pattern, pattern};
use verbs_model::limit_memlock;

use crate::rig::*;

fn rig() -> Rig {
    Rig::real().expect("TEST_RDMA_DEVICE names the device to test")
}

#[test]
#[ignore = "needs a real driver"]
fn a_buffer_that_is_mapped_anew_delivers_its_new_bytes() {
    const LEN: usize = 1 << 18;
    let map = |at: *mut u8| {
        let flags =
            if at.is_null() { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
        // SAFETY: the range is new, or this test's own and not in use.
        let start =
            unsafe { mmap_anonymous(at.cast(), LEN, ProtFlags::READ | ProtFlags::WRITE, flags) };
        Region::host(start.unwrap().cast(), LEN)
    };
    let rig = rig();
    let (mut nodes, source, target) = (rig.star(2), map(ptr::null_mut()), map(ptr::null_mut()));
    for seed in 0..6 {
        // SAFETY: the range is mapped, and no transfer is under way.
        unsafe { map(source.address).address.copy_from(pattern(seed, LEN).as_ptr(), LEN) };
        map(target.address);
        match seed % 2 {
            0 => transfer(&mut nodes, source, target, Access::Get).unwrap(),
            _ => transfer(&mut nodes, target, source, Access::Put).unwrap(),
        }
        // SAFETY: as above.
        assert_pattern(seed, unsafe { std::slice::from_raw_parts(target.address, LEN) });
    }
    assert!(nodes.iter().all(|node| node.count("cache_invalidations") >= 4));
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_the_routable_address_is_used_though_a_link_local_one_is_listed_first() {
    let rig = rig();
    let name = rig.open(Identity::new(Peer(0), 1)).device();
    let [_, interface, address] = name.split(',').collect::<Vec<_>>()[..] else { panic!("{name}") };
    let listed =
        std::process::Command::new("ip").args(["-4", "-br", "address", "show", interface]).output();
    let listed = String::from_utf8(listed.unwrap().stdout).unwrap();
    let [_, _, first, second] = listed.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{listed}")
    };
    assert!(first.starts_with("169.254."), "{listed}");
    assert_eq!(address, second);
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_each_device_gets_an_endpoint_and_unlike_fabrics_do_not_connect() {
    let mut rig = rig();
    rig.config.filter.include.clear();
    let identity = |index| Identity::new(Peer(index as u32), 2);
    let opened = verbs_btl::open(&rig.config, identity).unwrap();
    let mut names: Vec<_> = opened.endpoints.iter().map(Inspect::device).collect();
    names.sort();
    assert_eq!(names, ["rxe0:1,net-rxe,192.0.2.1/24", "siw0:1,net-siw,198.51.100.1/24"]);
    let mut nodes: Vec<_> = opened.endpoints.into_iter().map(Node::new).collect();
    assert_eq!(nodes[0].affinity(nodes[1].address()), None);
    dial(&mut nodes, 0, 1);
    until(&mut nodes, |nodes| !nodes[0].ends.is_empty());

    // Excluding an address does not leave the port its link-local one.
    rig.config.filter.exclude.push("192.0.2.0/24".parse().unwrap());
    let opened = verbs_btl::open(&rig.config, identity).unwrap();
    assert_eq!(
        (opened.endpoints.len(), opened.unavailable[0].device.as_deref()),
        (1, Some("rxe0:1"))
    );
}

#[test]
#[ignore = "needs a real driver"]
fn under_a_low_memlock_limit_messages_flow_and_large_regions_are_declined() {
    testkit::processes(1, |_| {
        limit_memlock(256 << 10);
        let rig = rig();
        let (mut nodes, mut large) = (rig.star(2), vec![0; 1 << 20]);
        expose(&mut nodes, host(&mut large), Access::Get).unwrap_err();
        assert_eq!(nodes[0].count("declined_memlock"), 1);
        (0..50).for_each(|_| pass(&mut nodes, 0, 1, &[5; 1000]));

        limit_memlock(4 << 10);
        let opened = verbs_btl::open(&rig.config, |_| Identity::new(Peer(0), 1)).unwrap();
        let names_limit = |words: String| words.contains("memlock limit is 4 KiB");
        assert!(
            opened.unavailable.iter().any(|one| names_limit(one.error.to_string())),
            "{opened:?}"
        );
    });
}
