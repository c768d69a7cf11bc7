//! Which processors share a core, a cache or a NUMA node.

use std::fs;
use std::path::Path;

/// The parts of a machine that hold processors, from the largest to the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Package,
    Numa,
    L3,
    L2,
    Core,
}

impl Level {
    pub(super) const ALL: [Self; 5] = [Self::Package, Self::Numa, Self::L3, Self::L2, Self::Core];
}

/// A hardware thread. Sorting brings together those that share a part of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cpu {
    /// The number of the part that holds it, at each level.
    pub(super) parts: [usize; Level::ALL.len()],
    pub(super) id: usize,
}

impl Cpu {
    /// Reads about processor `id` below `root`, which is `/sys/devices/system/cpu`. Where the
    /// kernel does not say, each processor is a core, and all of them share the larger parts.
    pub(super) fn read(root: &Path, id: usize) -> Self {
        let folder = root.join(format!("cpu{id}"));
        // A core or a cache goes by the first number in its list of processors.
        let first = |file: &str| {
            let list = fs::read_to_string(folder.join(file)).ok()?;
            list.split([',', '-', '\n']).next()?.parse().ok()
        };
        let cache = |level| {
            let index =
                (0..8).find(|it| first(&format!("cache/index{it}/level")) == Some(level))?;
            first(&format!("cache/index{index}/shared_cpu_list"))
        };
        let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let node =
            entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        let package = first("topology/physical_package_id");
        let core = first("topology/thread_siblings_list").or(Some(id));
        Self { parts: [package, node, cache(3), cache(2), core].map(|it| it.unwrap_or(0)), id }
    }

    pub(super) fn part(&self, level: Level) -> usize {
        self.parts[level as usize]
    }

    /// Whether the two are in one part at `level`, and at every larger level.
    pub(super) fn shares(&self, other: &Self, level: Level) -> bool {
        self.parts[..=level as usize] == other.parts[..=level as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processors_parts_are_read_from_sysfs_and_a_missing_one_is_a_core_of_its_own() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("topology/physical_package_id", "1"),
            ("topology/thread_siblings_list", "42,106"),
            ("node3/cpulist", "32-47,96-111"),
            ("cache/index0/level", "1"),
            ("cache/index1/level", "2"),
            ("cache/index1/shared_cpu_list", "41-42,105-106"),
            ("cache/index2/level", "3"),
            ("cache/index2/shared_cpu_list", "40-47,104-111"),
        ] {
            let file = root.path().join("cpu106").join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        assert_eq!(Cpu::read(root.path(), 106).parts, [1, 3, 40, 41, 42]);
        assert_eq!(Cpu::read(root.path(), 7).parts, [0, 0, 0, 0, 7]);
    }
}
