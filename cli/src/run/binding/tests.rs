//! Share-outs on made-up machines.

use std::collections::BTreeSet;

use super::*;

/// A machine with so many packages, nodes in each, L3 caches in each, cores in each and threads in
/// each. As on x86, the first threads of all cores are numbered before the second ones.
fn machine([packages, nodes, caches, cores, threads]: [usize; 5]) -> Vec<Cpu> {
    let total = packages * nodes * caches * cores;
    let cpu = |id| {
        let core = id % total;
        let cache = core / cores;
        Cpu { parts: [cache / caches / nodes, cache / caches, cache, core, core], id }
    };
    (0..total * threads).map(cpu).collect()
}

const EPYC: [usize; 5] = [2, 4, 2, 8, 2];

fn bind(to: BindTo, cores_per_rank: Option<u32>, cpus: &[Cpu], ranks: usize) -> Vec<Vec<Cpu>> {
    Binding { to, cores_per_rank }.share_out(cpus.to_vec(), ranks).unwrap()
}

fn auto(cpus: &[Cpu], ranks: usize) -> Vec<Vec<Cpu>> {
    bind(BindTo::Auto, None, cpus, ranks)
}

fn lists(shares: Vec<Vec<Cpu>>) -> Vec<String> {
    let list = |share: Vec<Cpu>| {
        let mut set = CpuSet::new();
        share.iter().for_each(|cpu| set.set(cpu.id));
        describe(&set)
    };
    shares.into_iter().map(list).collect()
}

fn parts(share: &[Cpu], level: Level) -> usize {
    share.iter().map(|cpu| cpu.part(level)).collect::<BTreeSet<_>>().len()
}

#[test]
fn every_processor_goes_to_one_rank_and_no_share_is_much_below_an_even_one() {
    let holes = |cpu: &Cpu| cpu.id % 7 != 3 && !(20..50).contains(&cpu.id);
    let restricted = machine(EPYC).into_iter().filter(holes).collect();
    let shapes = [EPYC, [1, 1, 1, 13, 1], [2, 1, 3, 3, 2], [2, 1, 1, 5, 8]];
    for cpus in shapes.map(machine).into_iter().chain([restricted]) {
        let cores = parts(&cpus, Level::Core);
        for ranks in 1..=cpus.len() {
            let shares = auto(&cpus, ranks);
            let mut given = shares.concat();
            given.sort_by_key(|cpu| cpu.id);
            assert_eq!((shares.len(), &given), (ranks, &cpus));

            let sizes: Vec<_> = shares.iter().map(|share| parts(share, Level::Core)).collect();
            // Ranks share a core only if they outnumber the cores, and then none has two.
            assert_eq!(sizes.iter().sum::<usize>(), cores.max(ranks));
            // Two such jobs that fit the machine together can keep off each other's cores.
            let least = if 2 * ranks <= cores { 2 } else { 1 };
            let is_fair = |&size: &usize| size >= least && 4 * size >= 3 * (cores / ranks);
            assert!(sizes.iter().all(is_fair), "{ranks} ranks on {cores} cores: {sizes:?}");
        }
        assert!(auto(&cpus, cpus.len() + 1).is_empty());
    }
}

#[test]
fn as_many_ranks_as_parts_get_one_whole_part_each() {
    let cpus = machine(EPYC);
    for level in Level::ALL {
        let shares = auto(&cpus, parts(&cpus, level));
        assert!(shares.iter().all(|share| parts(share, level) == 1), "{level:?}");
    }
    assert_eq!(lists(auto(&cpus, 1)), ["0-255"]);
    assert_eq!(lists(auto(&cpus, 2)), ["0-63,128-191", "64-127,192-255"]);
}

#[test]
fn odd_shares_follow_the_lines_unless_that_is_too_unfair() {
    assert_eq!(lists(auto(&machine([2, 1, 1, 8, 1]), 3)), ["0-3", "4-7", "8-15"]);
    assert_eq!(lists(auto(&machine([1, 1, 8, 4, 1]), 3)), ["0-11", "12-19", "20-31"]);
    assert_eq!(lists(auto(&machine([1, 1, 3, 8, 1]), 2)), ["0-11", "12-23"]);
    assert_eq!(lists(auto(&machine([1, 1, 1, 11, 1]), 3)), ["0-3", "4-6", "7-10"]);
    assert!(auto(&machine(EPYC), 48).iter().all(|share| parts(share, Level::L3) == 1));
    // The launcher may use one core of the first package, and all of the second.
    assert_eq!(lists(auto(&machine([2, 1, 1, 7, 1])[6..], 2)), ["6-9", "10-13"]);
}

#[test]
fn shares_follow_the_machine_and_core_follows_the_numbers() {
    let alternating: Vec<_> =
        (0..8).map(|id| Cpu { parts: [id % 2, id % 2, id % 2, id, id], id }).collect();
    assert_eq!(lists(auto(&alternating, 2)), ["0,2,4,6", "1,3,5,7"]);
    assert_eq!(lists(bind(BindTo::Core, None, &alternating, 3)), ["0", "1", "2"]);
}

#[test]
fn core_gives_whole_cores_then_threads_then_no_binding() {
    let cpus = machine([1, 1, 1, 2, 2]);
    let plan = |ranks| lists(bind(BindTo::Core, None, &cpus, ranks));
    assert_eq!(plan(1), ["0,2"]);
    assert_eq!(plan(2), ["0,2", "1,3"]);
    assert_eq!(plan(3), ["0", "1", "2"]);
    assert_eq!(plan(4), ["0", "1", "2", "3"]);
    assert!(plan(5).is_empty());
    assert_eq!(lists(bind(BindTo::Hwthread, None, &cpus, 2)), ["0", "1"]);
    assert_eq!(lists(auto(&cpus, 3)), ["0", "2", "1,3"]);
}

#[test]
fn a_larger_part_is_shared_by_the_ranks_within_it() {
    let cpus = machine([2, 2, 2, 2, 1]);
    let first_three = |to| lists(bind(to, None, &cpus, 16))[..3].to_vec();
    assert_eq!(first_three(BindTo::L3cache), ["0-1", "0-1", "2-3"]);
    assert_eq!(first_three(BindTo::Numa), ["0-3"; 3]);
    assert_eq!(lists(bind(BindTo::Socket, None, &cpus, 4)), ["0-7", "0-7", "8-15", "8-15"]);
}

#[test]
fn a_number_of_cores_is_spread_if_it_can_be_and_refused_if_it_does_not_fit() {
    let cpus = machine([2, 1, 1, 8, 1]);
    assert_eq!(lists(bind(BindTo::Auto, Some(3), &cpus, 2)), ["0-2", "8-10"]);
    assert_eq!(lists(bind(BindTo::Core, Some(3), &cpus, 2)), ["0-2", "3-5"]);
    assert_eq!(lists(bind(BindTo::Auto, Some(5), &cpus, 3)), ["0-4", "5-9", "10-14"]);
    let too_many = Binding { to: BindTo::Auto, cores_per_rank: Some(6) }.share_out(cpus, 3);
    assert!(too_many.unwrap_err().to_string().contains("may use 16;"));
}
