//! Telling from cache-line crossing times whether the two cores shared a cache.
//!
//! A hypervisor moves virtual cores between physical ones, which can change every figure
//! threefold. Samples are comparable only within one placement.

use super::row::median;

/// Crossing times that differ by less than this factor are one placement with noise.
const APART: f64 = 2.0;
/// A placement holds the crossing times within this factor of its median.
const SPREAD: f64 = 1.4;
/// A placement seen in fewer than one probe of this many is taken for noise.
const RARE: usize = 25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Placement {
    /// "near" and "far", or "steady" if the run saw just one.
    pub(super) name: &'static str,
    /// The median crossing time in µs.
    pub(super) crossing: f64,
}

impl Placement {
    /// The one or two placements among `crossings`, nearest first.
    pub(super) fn find(mut crossings: Vec<f64>) -> Vec<Placement> {
        crossings.sort_by(f64::total_cmp);
        let rare = crossings.len() / RARE;
        let (Some(&low), Some(&high)) = (crossings.get(rare), crossings.iter().nth_back(rare))
        else {
            return Vec::new();
        };
        let placement =
            |name, times: &mut [f64]| Some(Placement { name, crossing: median(times)? });
        let split = crossings.partition_point(|&time| time < (low * high).sqrt());
        let (near, far) = crossings.split_at_mut(split);
        match (placement("near", near), placement("far", far)) {
            (Some(near), Some(far)) if far.crossing >= APART * near.crossing => vec![near, far],
            _ => Vec::from_iter(placement("steady", &mut crossings)),
        }
    }

    /// Whether a sample between these two probes ran in this placement.
    pub(super) fn holds(self, crossings: [f64; 2]) -> bool {
        crossings.iter().all(|time| (self.crossing / SPREAD..self.crossing * SPREAD).contains(time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Finds the placements among `count` probes within a tenth of each `time`.
    fn find(groups: &[(f64, usize)]) -> Vec<Placement> {
        let noisy = |&(time, count)| (0..count).map(move |i| time * (0.9 + 0.02 * (i % 11) as f64));
        Placement::find(groups.iter().flat_map(noisy).collect())
    }

    #[test]
    fn two_placements_are_told_apart_and_a_move_belongs_to_neither() {
        let [near, far] = find(&[(0.065, 30), (0.27, 300), (40.0, 3)])[..] else { panic!() };
        assert_eq!((near.name, far.name), ("near", "far"));
        assert!(near.holds([0.06, 0.07]) && far.holds([0.25, 0.3]));
        for moved in [[0.065, 0.27], [0.27, 40.0]] {
            assert!(!near.holds(moved) && !far.holds(moved));
        }
    }

    #[test]
    fn a_steady_machine_has_one_placement_despite_outliers() {
        let [steady] = find(&[(0.05, 300), (9.0, 5)])[..] else { panic!() };
        assert_eq!(steady.name, "steady");
        assert!(steady.holds([0.045, 0.055]));
        assert_eq!(find(&[(0.05, 1)]).len(), 1);
        assert_eq!(find(&[]), []);
    }
}
