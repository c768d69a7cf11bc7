//! Choosing the processors of each rank.

mod spread;
#[cfg(test)]
mod tests;
mod topology;

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};

use self::spread::{Core, spread};
use self::topology::{Cpu, Level};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum BindTo {
    /// A share each of all the cores, along cache and NUMA lines
    #[default]
    Auto,
    /// A core each if they fit, else a hardware thread each, else anywhere
    Core,
    /// A hardware thread each if they fit, else anywhere
    Hwthread,
    /// All of the L2 caches that the rank's share lies in
    L2cache,
    /// All of the L3 caches that the rank's share lies in
    L3cache,
    /// All of the NUMA nodes that the rank's share lies in
    Numa,
    /// All of the packages that the rank's share lies in
    #[value(alias = "package")]
    Socket,
    /// Anywhere that the launcher may
    None,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub(super) to: BindTo,
    pub(super) cores_per_rank: Option<u32>,
}

impl Binding {
    /// The processors of each rank in turn; empty if the ranks are not to be bound.
    pub(super) fn plan(self, ranks: u32) -> Result<Vec<CpuSet>> {
        if self.to == BindTo::None {
            return Ok(Vec::new());
        }
        // This fails only on a host with more processors than a `CpuSet` holds.
        let Ok(allowed) = sched_getaffinity(None) else { return Ok(Vec::new()) };
        let read = |id| Cpu::read(Path::new("/sys/devices/system/cpu"), id);
        let to_set = |cpus: Vec<Cpu>| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|cpu| set.set(cpu.id));
            set
        };
        let shares = self.share_out(members(&allowed).map(read).collect(), ranks as usize)?;
        Ok(shares.into_iter().map(to_set).collect())
    }

    /// The same for any machine, of which the launcher may use `cpus`.
    fn share_out(self, mut cpus: Vec<Cpu>, ranks: usize) -> Result<Vec<Vec<Cpu>>> {
        cpus.sort_unstable();
        let cores: Vec<Core<'_>> = cpus.chunk_by(|a, b| a.shares(b, Level::Core)).collect();
        if let Some(each) = self.cores_per_rank {
            return self.so_many_cores(&cores, ranks, each as usize);
        }
        if ranks > cpus.len() {
            return Ok(Vec::new());
        }
        let shares = || match ranks <= cores.len() {
            true => spread(&cores, ranks).into_iter().map(<[_]>::concat).collect(),
            false => split_cores(&cores, ranks),
        };
        let widened = |level| shares().iter().map(|share| widen(share, level, &cpus)).collect();
        let mut by_number = cores.clone();
        by_number.sort_by_key(|core| core[0].part(Level::Core));
        Ok(match self.to {
            BindTo::Auto => shares(),
            BindTo::Core if ranks <= cores.len() => {
                by_number[..ranks].iter().map(|core| core.to_vec()).collect()
            }
            BindTo::Core | BindTo::Hwthread => {
                threads_in_turn(&by_number).take(ranks).map(|(_, cpu)| vec![cpu]).collect()
            }
            BindTo::L2cache => widened(Level::L2),
            BindTo::L3cache => widened(Level::L3),
            BindTo::Numa => widened(Level::Numa),
            BindTo::Socket => widened(Level::Package),
            BindTo::None => Vec::new(),
        })
    }

    /// Takes `each` cores from every rank's share. If some share is too small for that, or under
    /// `--bind-to core`, the ranks are packed from the first core on instead.
    fn so_many_cores(self, cores: &[Core<'_>], ranks: usize, each: usize) -> Result<Vec<Vec<Cpu>>> {
        ensure!(
            ranks <= cores.len() / each,
            "the job needs {ranks} x {each} cores, and the launcher may use {}; start fewer ranks, \
             or give each fewer cores",
            cores.len()
        );
        let mut shares = spread(cores, ranks);
        if self.to == BindTo::Core || shares.iter().any(|share| share.len() < each) {
            shares = cores.chunks(each).take(ranks).collect();
        }
        Ok(shares.into_iter().map(|share| share[..each].concat()).collect())
    }
}

/// The first hardware thread of every core, then the second, and so on, each with its core's index.
fn threads_in_turn(cores: &[Core<'_>]) -> impl Iterator<Item = (usize, Cpu)> {
    let most = cores.iter().map(|core| core.len()).max().unwrap_or(0);
    (0..most).flat_map(|thread| {
        cores.iter().enumerate().filter_map(move |(index, core)| Some((index, *core.get(thread)?)))
    })
}

/// Shares out the hardware threads among more ranks than there are cores.
fn split_cores(cores: &[Core<'_>], ranks: usize) -> Vec<Vec<Cpu>> {
    let mut ranks_on = vec![0; cores.len()];
    threads_in_turn(cores).take(ranks).for_each(|(index, _)| ranks_on[index] += 1);
    let split = |(core, ranks): (&Core<'_>, usize)| {
        let start = |rank| rank * core.len() / ranks;
        (0..ranks).map(|rank| core[start(rank)..start(rank + 1)].to_vec()).collect::<Vec<_>>()
    };
    cores.iter().zip(ranks_on).flat_map(split).collect()
}

/// All the `cpus` that are in one part with any of `share`.
fn widen(share: &[Cpu], level: Level, cpus: &[Cpu]) -> Vec<Cpu> {
    let is_near = |cpu: &&Cpu| share.iter().any(|own| own.part(level) == cpu.part(level));
    cpus.iter().filter(is_near).copied().collect()
}

fn members(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu))
}

/// The list as `taskset -c` takes it, such as `0-3,8`.
pub(super) fn describe(set: &CpuSet) -> String {
    let cpus: Vec<_> = members(set).collect();
    let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}
