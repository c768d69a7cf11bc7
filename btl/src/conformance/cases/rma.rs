//! Remote memory access. Rank 0 owns the exposed memory, and rank 1 gets and puts.

use crate::conformance::Case;
use crate::conformance::rank::{Rank, State, pattern};
use crate::conformance::transfer::{LARGE, TRIES, Transfer, assert_bytes};
use crate::opaque::{self, OpaqueMemory};
use crate::{Access, Exposure, Note, Outcome, Token};

/// The length of most exposed regions.
const SIZE: usize = (1 << 20) + 4099;

/// The seeds of what the exposed and the local block hold at first.
const EXPOSED: u64 = 1;
const LOCAL: u64 = 2;

/// Transfers each `(offset, len)` alone, between fresh blocks, and checks every byte of both.
fn transfer_ranges(rank: &mut Rank<'_>, access: Access) {
    rank.star();
    let small = [(0, 1), (SIZE - 1, 1), (3, 8), (4093, 7), (1, 4097)];
    let large =
        [(0, LARGE), (SIZE - LARGE - 1, LARGE + 1), (4095, 65_537), (7, 300_001), (0, SIZE)];
    let block = rank.block(EXPOSED, SIZE);
    for (round, (offset, len)) in (0..).zip(small.into_iter().chain(large)) {
        // New bytes at the same address, so that stale ones show.
        let (exposed, local) = (EXPOSED + 2 * round, LOCAL + 2 * round);
        if rank.me == 0 {
            block.fill(exposed);
            let exposure = rank.expose_to(1, block, access);
            let went_well = rank.gather(&[], Default::default())[1] == [1];
            rank.withdraw(exposure, Outcome::Released);
            let (found, mut expected) = (block.read(), pattern(exposed, SIZE));
            if access == Access::Put {
                let put = if went_well { &pattern(local, len) } else { &found[offset..][..len] };
                expected[offset..][..len].copy_from_slice(put);
            }
            assert_bytes(&found, &expected, &format!("the region, after {len} bytes at {offset}"));
        } else {
            let (key, mine) = (&rank.receive_key(0), rank.block(local, len));
            let went_well = rank.retry_until_ok(&[Transfer {
                access,
                key,
                offset: offset as u64,
                local: mine.0,
            }]);
            assert!(went_well || len < LARGE, "{len} bytes were declined or failed every time");
            let found = mine.read();
            match access {
                Access::Put => assert_bytes(&found, &pattern(local, len), "the source of a put"),
                Access::Get if went_well => {
                    let what = format!("a get of {len} bytes at {offset}");
                    assert_bytes(&found, &pattern(exposed, SIZE)[offset..][..len], &what);
                }
                Access::Get => {}
            }
            rank.gather(&[went_well.into()], Default::default());
        }
    }
}

pub fn a_get_reads_exactly_its_range() -> Case {
    Case::new(2, |rank| transfer_ranges(rank, Access::Get))
}

pub fn a_put_writes_exactly_its_range() -> Case {
    Case::new(2, |rank| transfer_ranges(rank, Access::Put))
}

pub fn many_transfers_and_messages_can_be_in_flight_both_ways() -> Case {
    Case::new(2, |rank| {
        const PIECE: usize = LARGE + 3;
        const PIECES: usize = 80;
        const LEN: usize = PIECE * PIECES;
        rank.star();
        let peer = rank.other();
        for access in [Access::Get, Access::Put] {
            let seed = |rank: u32, block| u64::from(rank) << 8 | block;
            let exposed = rank.block(seed(rank.me, EXPOSED), LEN);
            let local = rank.block(seed(rank.me, LOCAL), LEN);
            let (exposure, key) = if rank.me == 0 {
                (rank.expose_to(peer, exposed, access), rank.receive_key(peer))
            } else {
                let key = rank.receive_key(peer);
                (rank.expose_to(peer, exposed, access), key)
            };
            let piece = |offset| Transfer {
                access,
                key: &key,
                offset: offset as u64,
                local: local.part(offset, PIECE),
            };
            (0..10).for_each(|_| rank.send(peer, 500));
            rank.carry_out(&(0..LEN).step_by(PIECE).map(piece).collect::<Vec<_>>());
            (0..10).for_each(|_| rank.receive(peer, 500));
            rank.barrier();
            rank.withdraw(exposure, Outcome::Released);
            let (target, source) =
                if access == Access::Get { (local, EXPOSED) } else { (exposed, LOCAL) };
            assert_bytes(&target.read(), &pattern(seed(peer, source), LEN), "the pieces");
        }
    })
}

/// After one transfer that works, rank 1 tries each that `spoil` makes of it. None may go well or
/// change the region. The connection may break, as it does on RDMA hardware.
fn refuse(rank: &mut Rank<'_>, spoil: fn(&mut Rank<'_>, Transfer<'_>) -> Vec<bool>) {
    const ACCESSES: [Access; 2] = [Access::Get, Access::Put];
    rank.star();
    if rank.me == 0 {
        let blocks = ACCESSES.map(|access| (rank.block(EXPOSED, SIZE), access));
        let lent = blocks.map(|(block, access)| (block, rank.expose_to(1, block, access)));
        rank.barrier();
        for (block, exposure) in lent {
            rank.withdraw(exposure, Outcome::Released);
            assert_bytes(&block.read(), &pattern(EXPOSED, SIZE), "a region, after bad transfers");
        }
        return;
    }
    let keys = ACCESSES.map(|access| (access, rank.receive_key(0)));
    // The valid transfers overwrite bytes with the same values, so any change is a fault.
    let local = rank.block(EXPOSED, LARGE);
    let good = keys.each_ref().map(|(access, key)| Transfer {
        access: *access,
        key,
        offset: 0,
        local: local.0,
    });
    good.into_iter().for_each(|transfer| rank.carry_out(&[transfer]));
    for transfer in good.into_iter().rev() {
        local.fill(LOCAL);
        let went_well = spoil(rank, transfer);
        assert!(!went_well.contains(&true), "a bad transfer went well: {went_well:?}");
        local.read();
    }
    rank.barrier();
}

pub fn a_damaged_key_moves_nothing() -> Case {
    Case::new(2, |rank| {
        refuse(rank, |rank, good| {
            let len = good.key.len();
            let cut = [0, 1, len / 2, len - 1].map(|cut| good.key[..cut.min(len - 1)].to_vec());
            let made_up =
                [vec![0; len], vec![0xff; len], pattern(3, len), pattern(4, Note::CAPACITY + 1)];
            let keys = [cut, made_up].concat();
            rank.batch(&keys.iter().map(|key| Transfer { key, ..good }).collect::<Vec<_>>())
        });
    })
}

pub fn a_range_beyond_the_region_moves_nothing() -> Case {
    Case::new(2, |rank| {
        refuse(rank, |rank, good| {
            let (size, len) = (SIZE as u64, good.local.len as u64);
            // The last ones land inside the region if a sum wraps or loses its top bits.
            let offsets = [size - len + 1, size, size + 1, 1 << 32, len.wrapping_neg(), u64::MAX];
            rank.batch(&offsets.map(|offset| Transfer { offset, ..good }))
        });
    })
}

pub fn a_key_for_gets_allows_no_put() -> Case {
    Case::new(2, |rank| {
        refuse(rank, |rank, good| match good.access {
            Access::Get => rank.batch(&[Transfer { access: Access::Put, ..good }; 4]),
            Access::Put => Vec::new(),
        });
    })
}

pub fn the_host_never_touches_foreign_memory() -> Case {
    Case::new(2, |rank| {
        const LEN: usize = 4 * LARGE;
        rank.star();
        let memory = OpaqueMemory::new(opaque::Config::default()).expect("address space");
        // Each rank in turn uses foreign memory. A provider may decline it, or go through its
        // `Memory`. The last round has none, and must still work.
        for foreigner in [0, 1, 2] {
            for access in [Access::Get, Access::Put] {
                let seed = if rank.me == 0 { EXPOSED } else { LOCAL };
                let (host, foreign) = (rank.block(seed, LEN), memory.allocate(LEN).expect("room"));
                foreign.upload(0, &pattern(seed, LEN));
                let is_foreign = rank.me == foreigner;
                let region = if is_foreign { foreign.region() } else { host.0 };

                let went_well = if rank.me == 0 {
                    let exposure = rank.try_expose_to(1, region, access);
                    let went_well = rank.gather(&[], Default::default())[1] == [1];
                    exposure.inspect(|&exposure| rank.withdraw(exposure, Outcome::Released));
                    went_well
                } else {
                    let key = &rank.receive_key(0);
                    let transfer = Transfer { access, key, offset: 0, local: region };
                    let went_well = !key.is_empty() && rank.retry_until_ok(&[transfer]);
                    rank.gather(&[went_well.into()], Default::default());
                    went_well
                };
                assert!(went_well || foreigner < 2, "host memory is declined after foreign memory");
                if went_well {
                    let found = if is_foreign { foreign.download() } else { host.read() };
                    let source = if access == Access::Get { EXPOSED } else { LOCAL };
                    assert_bytes(&found, &pattern(source, LEN), "a transfer that went well");
                }
            }
        }
    })
}

pub fn a_withdrawal_takes_any_outcome_and_ignores_what_it_does_not_know() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let block = rank.block(if rank.me == 0 { EXPOSED } else { LOCAL }, LARGE);
        if rank.me == 1 {
            let _unused = [rank.receive_key(0), rank.receive_key(0), rank.receive_key(0)];
            let key = &rank.receive_key(0);
            rank.barrier();
            rank.carry_out(&[Transfer { access: Access::Get, key, offset: 0, local: block.0 }]);
            assert_bytes(&block.read(), &pattern(EXPOSED, LARGE), "a get beside withdrawals");
            return rank.barrier();
        }
        let mut withdrawn = vec![Exposure(u64::MAX)];
        for outcome in [Outcome::Released, Outcome::Refused(&[]), Outcome::Refused(&[0xff; 9])] {
            let exposure = rank.expose_to(1, block, Access::Get);
            rank.withdraw(exposure, outcome);
            withdrawn.push(exposure);
        }
        // This one may have taken the place of the others, and must not go with them.
        let live = rank.expose_to(1, block, Access::Get);
        withdrawn.into_iter().for_each(|stale| rank.withdraw(stale, Outcome::Released));
        rank.barrier();
        rank.barrier();
        rank.withdraw(live, Outcome::Released);
    })
}

/// Rank 1 makes sure that transfers work, and starts a set of them. Then `cut` ends the connection
/// on both ranks, and rank 1 starts more. Each that was accepted must complete, once.
fn interrupt(rank: &mut Rank<'_>, cut: fn(&mut Rank<'_>)) {
    const PIECES: usize = 8;
    rank.star();
    if rank.me == 0 {
        for access in [Access::Get, Access::Put] {
            let block = rank.block(EXPOSED, SIZE);
            rank.expose_to(1, block, access);
        }
        rank.barrier();
        rank.silent_barrier();
        return cut(rank);
    }
    let keys = [(Access::Get, rank.receive_key(0)), (Access::Put, rank.receive_key(0))];
    let local = rank.block(LOCAL, SIZE);
    let transfers: Vec<_> = (0..PIECES)
        .map(|index| {
            let ((access, key), offset) = (&keys[index % 2], index * (SIZE / PIECES));
            let local = local.part(offset, SIZE / PIECES);
            Transfer { access: *access, key, offset: offset as u64, local }
        })
        .collect();
    rank.carry_out(&transfers);
    rank.barrier();

    let started = (0..).map(Token).zip(&transfers);
    let started: Vec<_> =
        started.filter(|&(token, &each)| rank.start(each, token).is_ok()).collect();
    rank.silent_barrier();
    cut(rank);
    started.into_iter().for_each(|(token, _)| _ = rank.finish(token));
    rank.batch(&transfers);
    rank.poll_a_while();
    local.read();
}

pub fn transfers_complete_after_the_owners_death() -> Case {
    Case::new(2, |rank| {
        interrupt(rank, |rank| match rank.me {
            0 => rank.die(),
            _ => rank.silent_barrier(),
        });
    })
}

pub fn transfers_complete_after_a_disconnect() -> Case {
    Case::new(2, |rank| {
        interrupt(rank, |rank| match rank.me {
            0 => rank.expect_end(1, State::Failed),
            _ => rank.disconnect(0),
        });
    })
}

/// How the owner of a region comes to take it back.
#[derive(Clone, Copy, PartialEq)]
enum Revocation {
    PeerDies,
    OwnerDisconnects,
    OwnerDropsItsEndpoint,
}

/// Rank 1 starts puts and then makes no call, and perhaps dies. Rank 0 must get its region back
/// without a word from it, and nothing may write the region afterwards.
fn abandon(rank: &mut Rank<'_>, revocation: Revocation) {
    const PIECE: usize = SIZE / 4;
    rank.star();
    let block = rank.block(if rank.me == 0 { EXPOSED } else { LOCAL }, SIZE);
    if rank.me == 0 {
        let exposure = rank.expose_to(1, block, Access::Put);
        rank.barrier();
        rank.silent_barrier();
        match revocation {
            Revocation::PeerDies => rank.expect_end(1, State::Failed),
            Revocation::OwnerDisconnects => rank.disconnect(1),
            Revocation::OwnerDropsItsEndpoint => rank.drop_endpoint(),
        }
        let has_endpoint = revocation != Revocation::OwnerDropsItsEndpoint;
        if has_endpoint {
            rank.withdraw(exposure, Outcome::Abandoned);
        }
        block.fill(EXPOSED);
        rank.silent_barrier();
        if has_endpoint {
            rank.barrier();
            rank.poll_a_while();
        } else {
            rank.silent_barrier();
        }
        return assert_bytes(&block.read(), &pattern(EXPOSED, SIZE), "a withdrawn region");
    }
    let key = &rank.receive_key(0);
    let puts = [0, 1, 2, 3].map(|index| {
        let offset = index * PIECE;
        Transfer {
            access: Access::Put,
            key,
            offset: offset as u64,
            local: block.part(offset, PIECE),
        }
    });
    rank.carry_out(&puts);
    rank.barrier();
    let tokens = (0..).map(Token).zip(puts);
    let started: Vec<_> = tokens.filter(|&(token, put)| rank.start(put, token).is_ok()).collect();
    rank.silent_barrier();
    if revocation == Revocation::PeerDies {
        return rank.die();
    }
    rank.silent_barrier();
    // Not having polled, this rank does not know that it is cut off.
    assert!(!rank.batch(&puts).contains(&true), "a put into a withdrawn region went well");
    started.into_iter().for_each(|(token, _)| _ = rank.finish(token));
    rank.barrier();
}

pub fn a_region_comes_back_after_the_peers_death() -> Case {
    Case::new(2, |rank| abandon(rank, Revocation::PeerDies))
}

pub fn a_region_comes_back_from_a_peer_that_is_cut_off() -> Case {
    Case::new(2, |rank| abandon(rank, Revocation::OwnerDisconnects))
}

pub fn a_region_comes_back_when_its_provider_is_dropped() -> Case {
    Case::new(2, |rank| abandon(rank, Revocation::OwnerDropsItsEndpoint))
}

pub fn a_dropped_provider_writes_no_target() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let block = rank.block(if rank.me == 0 { EXPOSED } else { LOCAL }, SIZE);
        if rank.me == 0 {
            let exposure = rank.expose_to(1, block, Access::Get);
            rank.barrier();
            // The owner, which may be the one that copies, polls only once the target is gone.
            rank.silent_barrier();
            rank.expect_end(1, State::Failed);
            rank.poll_a_while();
            rank.withdraw(exposure, Outcome::Abandoned);
            return rank.silent_barrier();
        }
        let key = &rank.receive_key(0);
        let get = Transfer { access: Access::Get, key, offset: 0, local: block.0 };
        rank.carry_out(&[get]);
        rank.barrier();
        assert!((0..TRIES).any(|_| rank.start(get, Token(0)).is_ok()), "every get was declined");
        rank.drop_endpoint();
        block.fill(LOCAL);
        rank.silent_barrier();
        rank.silent_barrier();
        assert_bytes(&block.read(), &pattern(LOCAL, SIZE), "the target of a dropped get");
    })
}
