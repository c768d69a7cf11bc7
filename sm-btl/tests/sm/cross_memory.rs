//! Gets on two cores, and every way in which they can be denied.

use btl::{Access, Armed, Btl, Outcome, Peer, Rma, Token};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use sm_btl::Stores;
use testkit::{assert_pattern, deny_syscalls, pattern, processes, watchdog};

use crate::node::{KIND, LARGE, Node, config, region};

fn deny_cross_memory() {
    deny_syscalls(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], libc::EPERM);
}

/// Polls until `counter` has moved.
fn step_until(node: &mut Node, counter: &str) {
    let before = node.counter(counter);
    while node.counter(counter) == before {
        node.step();
    }
}

#[test]
fn one_get_can_be_staged_written_and_read_in_bounded_steps() {
    let _watchdog = watchdog();
    let (mut data, mut into) = (pattern(1, LARGE + 5), vec![0; LARGE + 5]);
    let (mut owner, mut getter) = Node::pair_with(Stores::Plain, Stores::Plain);
    let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
    getter.get(0, &key, &mut into).unwrap();
    assert_eq!(owner.btl.arm(), Armed::Ready, "there is a share to take");
    let longest = pattern(2, owner.limits(1).max_message);
    for _ in 0..3 {
        // Each side copies directly once the other has stopped doing its half.
        step_until(&mut owner, "bytes_helped");
        owner.btl.send(Peer(1), KIND, &[], &longest).expect("staging leaves room");
        step_until(&mut getter, "bytes_read");
        assert_eq!(getter.receive(0), longest);
    }
    let (staged, helped) = (owner.counter("bytes_staged"), owner.counter("bytes_helped"));
    assert!(staged > 0 && staged + helped + getter.counter("bytes_read") < LARGE as u64 / 2);
    getter.completion().unwrap();
    assert_eq!(getter.counter("bytes_unstaged"), staged);
    assert_eq!(getter.counter("bytes_read") + staged + helped, into.len() as u64);
    assert_pattern(1, &into);
}

#[test]
fn a_get_that_is_all_staged_is_not_complete_until_it_is_in_place() {
    let _watchdog = watchdog();
    let (mut data, mut into) = (pattern(1, 180_000), vec![0; 180_000]);
    let (mut owner, mut getter) = Node::pair_with(Stores::Plain, Stores::Plain);
    let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
    getter.get(0, &key, &mut into).unwrap();
    while owner.counter("bytes_staged") < data.len() as u64 {
        owner.step();
    }
    getter.completion().unwrap();
    assert_pattern(1, &into);
}

#[test]
fn on_a_mesh_each_side_copies_half_of_a_lone_long_get() {
    let _watchdog = watchdog();
    let (mut owner, mut getter) = Node::pair_with(Stores::Reserving, Stores::Reserving);
    let (mut data, mut into) = (pattern(1, 500_001), vec![0; 500_001]);
    let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
    getter.get(0, &key, &mut into).unwrap();
    (0..64).for_each(|_| _ = owner.step());
    getter.completion().unwrap();
    assert_pattern(1, &into);
    let (read, helped) = (getter.counter("bytes_read"), owner.counter("bytes_helped"));
    assert!(read + helped == 500_001 && read.abs_diff(helped) <= 128, "{read} and {helped}");
}

#[test]
fn a_get_completes_while_its_owner_makes_no_call() {
    processes(2, |me| {
        let mut data = pattern(u64::from(me.rank()), LARGE);
        let mut node = Node::star(me, &config());
        if me.rank() == 0 {
            let (_, key) = node.expose(1, &mut data, Access::Get).unwrap();
            node.send(1, &key);
        } else {
            let key = node.receive(0);
            node.get(0, &key, &mut data).unwrap();
            node.completion().unwrap();
            assert_pattern(0, &data);
        }
        me.barrier();
    });
}

#[test]
fn hundreds_of_gets_of_any_length_are_shared_and_each_is_whole_on_completion() {
    processes(2, |me| {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut length =
            || [100, 20_000, 100_000, 600_000].map(|n| rng.usize(1..n))[rng.usize(..4)];
        let lengths: Vec<_> = (0..300).map(|_| length()).collect();
        let mut sources: Vec<_> = (0..).zip(&lengths).map(|(i, &len)| pattern(i, len)).collect();
        let mut targets: Vec<_> = lengths.iter().map(|&len| vec![0; len]).collect();
        let (mut node, peer) = (Node::star(me, &config()), 1 - me.rank());
        for source in &mut sources {
            let (_, key) = node.expose(peer, source, Access::Get).unwrap();
            node.send(peer, &key);
        }
        let keys: Vec<_> = lengths.iter().map(|_| node.receive(peer)).collect();
        // Each side alone, and then both at once.
        for getting in [me.rank() == 0, me.rank() == 1, true] {
            for (token, (key, target)) in
                (0..).zip(keys.iter().zip(&mut targets)).filter(|_| getting)
            {
                target.fill(0);
                // SAFETY: the targets outlive the node, and are left alone until they complete.
                unsafe { node.btl.get(Peer(peer), key, 0, region(target), Token(token)) }.unwrap();
            }
            for _ in (0..lengths.len()).filter(|_| getting) {
                let done = node.wait(|node| node.btl.completed());
                let index = done.token.0 as usize;
                assert!(done.result.is_ok() && targets[index] == sources[index], "get {index}");
            }
            node.send(peer, b"done");
            node.receive(peer);
        }
        let total = 2 * lengths.iter().sum::<usize>() as u64;
        let helped = me.all_gather(&node.counter("bytes_helped").to_ne_bytes());
        let helped = u64::from_ne_bytes(helped[peer as usize][..].try_into().unwrap());
        assert_eq!(node.counter("bytes_read") + node.counter("bytes_unstaged") + helped, total);
    });
}

#[test]
fn halved_gets_are_whole_with_or_without_help_and_a_withdrawn_one_fails_alone() {
    const GETS: usize = 8;
    let _watchdog = watchdog();
    let (mut owner, mut getter) = Node::pair();
    let mut data = pattern(1, 200_000);
    let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
    let (exposure, withdrawn) = owner.expose(1, &mut data, Access::Get).unwrap();
    assert!(owner.btl.withdraw(exposure, Outcome::Released).is_ready());
    let (mut rng, mut round) = (fastrand::Rng::with_seed(5), 0);
    while getter.counter("halved_gets") < 16 * GETS as u64 {
        let (bad, is_helped) = (rng.usize(..2 * GETS), round % 2 == 0);
        let parts = [(); GETS].map(|()| rng.usize(..10_000)..rng.usize(20_000..data.len()));
        let mut targets = parts.clone().map(|part| vec![0; part.len()]);
        for (at, (part, target)) in parts.iter().zip(&mut targets).enumerate() {
            let (key, offset) = (if at == bad { &withdrawn } else { &key }, part.start as u64);
            // SAFETY: the target is left alone until its get has completed.
            unsafe { getter.btl.get(Peer(0), key, offset, region(target), Token(at as u64)) }
                .unwrap();
        }
        for at in 0..GETS {
            let done = getter.wait(|getter| {
                if is_helped {
                    owner.step();
                }
                getter.btl.completed()
            });
            assert_eq!((done.token, done.result.is_ok()), (Token(at as u64), at != bad));
            assert!(at == bad || targets[at] == data[parts[at].clone()], "round {round}, get {at}");
        }
        round += 1;
    }
    assert!(owner.counter("bytes_helped") > 0);
}

#[test]
fn denied_or_off_from_the_start_on_either_side_data_arrives_by_copy() {
    for (restricted, denied) in [(0, true), (1, true), (0, false), (1, false)] {
        processes(2, |me| {
            let mut config = config();
            if me.rank() == restricted && denied {
                deny_cross_memory();
            }
            config.cross_memory = me.rank() != restricted || denied;
            let mut node = Node::star(me, &config);
            if me.rank() == restricted {
                let why = node.btl.cross_memory_status().unwrap_err().to_string();
                assert!(why.contains(if denied { "seccomp" } else { "turned off" }), "{why}");
            }
            if me.rank() == 1 {
                return assert!(!node.receive_large(0, 1));
            }
            node.send_large(1, 1);
            let reason = if restricted == 0 && denied { "declined_denied" } else { "declined_off" };
            assert_eq!(node.counter(reason), 1);
        });
    }
}

#[test]
fn denied_to_the_getter_midway_data_arrives_by_copy_and_is_not_offered_again() {
    processes(2, |me| {
        let mut data = pattern(1, LARGE);
        let mut node = Node::star(me, &config());
        if me.rank() == 0 {
            let (exposure, key) = node.expose(1, &mut data, Access::Get).unwrap();
            node.send(1, &key);
            // Helping now could finish the get before the denial has any effect.
            me.barrier();
            let refusal = node.receive(1);
            assert!(node.btl.withdraw(exposure, Outcome::Refused(&refusal)).is_ready());
            node.send_large(1, 2);
        } else {
            let key = node.receive(0);
            node.get(0, &key, &mut data).unwrap();
            step_until(&mut node, "bytes_read");
            deny_cross_memory();
            let declined = node.completion().unwrap_err();
            me.barrier();
            node.send(0, declined.note());
            assert!(!node.receive_large(0, 2));
        }
        assert_eq!(node.counter("declined_denied"), 1);
    });
}

#[test]
fn denied_to_the_helper_midway_its_share_goes_back_to_the_getter() {
    processes(1, |_| {
        let (mut data, mut into) = (pattern(1, LARGE), vec![0; LARGE]);
        let (mut owner, mut getter) = Node::pair();
        let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
        getter.get(0, &key, &mut into).unwrap();
        step_until(&mut owner, "bytes_helped");
        deny_syscalls(&[libc::SYS_process_vm_writev], libc::EPERM);
        step_until(&mut owner, "shares_returned");
        assert_ne!(owner.btl.arm(), Armed::Ready, "it cannot help until its ring has room");
        while getter.btl.completed().map(|done| done.result.unwrap()).is_none() {
            owner.step();
            getter.step();
        }
        assert_eq!(owner.counter("shares_returned"), 1, "it does not try again");
        assert_pattern(1, &into);
    });
}

#[test]
fn a_withdrawn_key_or_an_unreadable_page_fails_its_own_get_and_no_other() {
    let _watchdog = watchdog();
    let page = rustix::param::page_size();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and stays. Only the kernel touches its last page, and fails to.
    let half_unreadable = unsafe {
        let base = mm::mmap_anonymous(std::ptr::null_mut(), 2 * page, access, MapFlags::PRIVATE);
        let base = base.unwrap().cast::<u8>();
        mm::mprotect(base.add(page).cast(), page, MprotectFlags::empty()).unwrap();
        btl::Region::host(base.add(page - 50), 100)
    };
    for owner_polls in [false, true] {
        let (mut data, mut targets) = (pattern(1, 100), [(); 5].map(|()| vec![0; 100]));
        let (mut owner, mut getter) = Node::pair();
        let (withdrawn, stale) = owner.expose(1, &mut data, Access::Get).unwrap();
        assert!(owner.btl.withdraw(withdrawn, Outcome::Released).is_ready());
        let (_, good) = owner.expose(1, &mut data, Access::Get).unwrap();
        // SAFETY: see above.
        let (_, faulty) =
            unsafe { owner.btl.expose(Peer(1), half_unreadable, Access::Get) }.unwrap();
        for (key, into) in [&good, &*faulty, &good, &stale, &good].into_iter().zip(&mut targets) {
            getter.get(0, key, into).unwrap();
        }
        if owner_polls {
            // It meets the withdrawn key first, and hands the share back untouched.
            step_until(&mut owner, "shares_returned");
        }
        let outcomes = [(); 5].map(|()| getter.completion().is_ok());
        assert_eq!(outcomes, [true, false, true, false, true]);
        targets.iter().step_by(2).for_each(|target| assert_pattern(1, target));
        assert_eq!((getter.counter("declined_key"), getter.counter("declined_fault")), (1, 1));
    }
}

#[test]
fn a_key_is_good_for_one_peer_only() {
    let _watchdog = watchdog();
    let (mut data, mut into) = (pattern(1, 100), vec![0; 100]);
    let (mut owner, _getter) = Node::pair();
    let mut other = Node::spoke(2, &mut owner);
    let (_, key) = owner.expose(1, &mut data, Access::Get).unwrap();
    assert!(other.get(0, &key, &mut into).is_err());
}

#[test]
fn another_owners_key_gets_no_help() {
    let _watchdog = watchdog();
    let (mut meant, mut other, mut into) = (pattern(1, 100), pattern(2, 100), vec![0; 100]);
    let (mut getter, mut owner) = Node::pair();
    let mut bystander = Node::spoke(2, &mut getter);
    let (_, mut key) = owner.expose(0, &mut meant, Access::Get).unwrap();
    let (_, others) = bystander.expose(0, &mut other, Access::Get).unwrap();
    assert!(getter.get(2, &key, &mut into).is_err());
    // The getter cannot tell whose key it is before the owner's hello has come. Nor can it here.
    key[32..40].copy_from_slice(&others[32..40]);
    getter.get(2, &key, &mut into).unwrap();
    while bystander.counter("bytes_staged") + bystander.counter("shares_returned") == 0 {
        bystander.step();
    }
    assert_eq!(bystander.counter("bytes_staged"), 0, "it sent a region that was not asked for");
}
