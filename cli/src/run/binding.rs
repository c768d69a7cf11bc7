//! Choosing a processor for each rank.

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum BindTo {
    /// A core each if they fit, else a hardware thread each, else anywhere
    #[default]
    Core,
    /// Anywhere that the launcher may
    None,
}

/// The processors of each rank in turn; empty if the ranks are not to be bound.
pub(super) fn plan(bind_to: BindTo, ranks: u32) -> Vec<CpuSet> {
    if bind_to == BindTo::None {
        return Vec::new();
    }
    // This fails only on a host with more processors than a `CpuSet` holds.
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let cpus: Vec<_> = allowed.map(|cpu| (core_of(cpu).unwrap_or(cpu), cpu)).collect();
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    share(cpus, ranks as usize).into_iter().map(to_set).collect()
}

/// Names the core that `cpu` belongs to by its first hardware thread.
fn core_of(cpu: usize) -> io::Result<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = std::fs::read_to_string(path)?;
    siblings.split([',', '-', '\n']).next().unwrap_or_default().parse().map_err(io::Error::other)
}

/// Shares out `(core, cpu)` pairs. Ranks share a core only once every core has one.
fn share(mut cpus: Vec<(usize, usize)>, ranks: usize) -> Vec<Vec<usize>> {
    if ranks > cpus.len() {
        return Vec::new();
    }
    cpus.sort_unstable();
    let cores: Vec<Vec<usize>> = cpus
        .chunk_by(|a, b| a.0 == b.0)
        .map(|core| core.iter().map(|&(_, cpu)| cpu).collect())
        .collect();
    if ranks <= cores.len() {
        return cores.into_iter().take(ranks).collect();
    }
    let nth_threads = |n| cores.iter().filter_map(move |core: &Vec<usize>| core.get(n).copied());
    (0..).flat_map(nth_threads).take(ranks).map(|cpu| vec![cpu]).collect()
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn ranks_get_whole_cores_then_threads_then_no_binding() {
        let two_cores_of_two_threads = vec![(0, 0), (0, 1), (2, 2), (2, 3)];
        let plan = |ranks| share(two_cores_of_two_threads.clone(), ranks);
        assert_eq!(plan(1), [[0, 1]]);
        assert_eq!(plan(2), [[0, 1], [2, 3]]);
        assert_eq!(plan(3), [[0], [2], [1]]);
        assert_eq!(plan(4), [[0], [2], [1], [3]]);
        assert!(plan(5).is_empty());
    }
}
