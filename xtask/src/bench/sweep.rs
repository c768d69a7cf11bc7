//! The sweep: `lat` and `touch` at every size, in search of losses and cliffs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::report::{Participant, RowReport, compare};
use super::row::{Kind, Row};

/// From one size to the next, time may grow this much faster than the size, or fall by this
/// factor, before that counts as a cliff.
const TOLERANCE: f64 = 1.25;

/// The results at one size.
#[derive(Serialize)]
pub(super) struct Step {
    pub(super) size: usize,
    /// Each contestant's geometric mean of `lat` and `touch`, in µs.
    pub(super) times: BTreeMap<&'static str, f64>,
    pub(super) best_peer: Option<&'static str>,
    /// Each of Tagwire's contestants over the best peer.
    pub(super) ratios: BTreeMap<&'static str, f64>,
    /// The judged contestant over that same peer, in `lat` alone.
    pub(super) lat_ratio: Option<f64>,
    pub(super) touch_ratio: Option<f64>,
    pub(super) loses: bool,
    /// The judged contestant's time over that at the size before, if it is out of proportion.
    pub(super) cliff: Option<f64>,
}

/// Both kinds at every power of two up to 64 MiB, and at each of `switches` and the size after.
pub(super) fn rows(switches: &[usize]) -> Vec<Row> {
    let sides = switches.iter().flat_map(|&last| [last, last + 1]).filter(|&size| size > 0);
    let sizes = BTreeSet::from_iter((0..=26).map(|power| 1 << power).chain(sides));
    let pair = |size| [Kind::Lat, Kind::Touch].map(|kind| Row { kind, size });
    sizes.into_iter().flat_map(pair).collect()
}

/// Sums up the reports on [`rows`].
pub(super) fn steps(
    reports: &[RowReport],
    participants: &[Participant],
    judged: &str,
) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut before = None;
    for [lat, touch] in reports.as_chunks().0 {
        let median = |row: &RowReport, name: &str| Some(row.figures.get(name)?.median);
        let time = |name| Some((name, (median(lat, name)? * median(touch, name)?).sqrt()));
        let times = BTreeMap::from_iter(
            participants.iter().filter_map(|participant| time(participant.name)),
        );
        let (best_peer, ratios) = compare(participants, false, |e| times.get(e).copied());
        let alone = |row| Some(median(row, judged)? / median(row, best_peer?)?);

        let size = lat.row.size;
        let here = times.get(judged).map(|&time| (size, time));
        steps.push(Step {
            size,
            best_peer,
            lat_ratio: alone(lat),
            touch_ratio: alone(touch),
            loses: ratios.get(judged).is_some_and(|&ratio| ratio > 1.0),
            cliff: before.zip(here).and_then(|(before, here)| cliff(before, here)),
            times,
            ratios,
        });
        before = here.or(before);
    }
    steps
}

/// The factor between the times at two sizes, unless it is in proportion. A sharp fall counts too:
/// it shows that the shorter message had the worse protocol.
fn cliff((short, before): (usize, f64), (long, after): (usize, f64)) -> Option<f64> {
    let fair = 1.0 / TOLERANCE..=TOLERANCE * long as f64 / short as f64;
    Some(after / before).filter(|factor| !fair.contains(factor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_the_powers_of_two_and_both_sides_of_each_switch() {
        let sizes = Vec::from_iter(rows(&[0, 4, 6]).iter().step_by(2).map(|row| row.size));
        assert_eq!(sizes[..8], [1, 2, 4, 5, 6, 7, 8, 16]);
        assert_eq!(sizes.last(), Some(&(64 << 20)));
    }

    #[test]
    fn a_cliff_is_a_change_out_of_proportion_to_the_size() {
        assert_eq!(cliff((1000, 1.0), (2000, 2.4)), None);
        assert_eq!(cliff((1000, 1.0), (2000, 0.9)), None);
        assert_eq!(cliff((1000, 1.0), (2000, 3.0)), Some(3.0));
        assert_eq!(cliff((1000, 1.0), (1001, 1.5)), Some(1.5));
        assert_eq!(cliff((1000, 1.0), (1001, 0.5)), Some(0.5));
    }
}
